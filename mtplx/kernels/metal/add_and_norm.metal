// total = x + update, and its RMS norm. One threadgroup takes one row.
// It rounds where the stock operations do: after the sum, and before the gain.
threadgroup float partial[SIMD_GROUPS];
const Reducer reducer = {partial, simdgroup_index_in_threadgroup, thread_index_in_simdgroup};
const int width = x_shape[1];
const int start = threadgroup_position_in_grid.y * width;

float squares = 0.0f;
for (int i = thread_index_in_threadgroup; i < width; i += GROUP_THREADS) {
  const T sum = static_cast<T>(static_cast<float>(x[start + i]) + static_cast<float>(update[start + i]));
  total[start + i] = sum;
  squares += static_cast<float>(sum) * static_cast<float>(sum);
}
const float inverse = metal::precise::rsqrt(reducer.sum(squares) / width + eps[0]);
// Each thread reads back only what it wrote itself.
for (int i = thread_index_in_threadgroup; i < width; i += GROUP_THREADS) {
  const T unit = static_cast<T>(static_cast<float>(total[start + i]) * inverse);
  normed[start + i] = static_cast<T>(static_cast<float>(unit) * static_cast<float>(gain[i]));
}
