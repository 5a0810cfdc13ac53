// The head's input: a token's embedding and the state before it, each normed, side by side.
// One threadgroup makes one half of one row of joined [rows, 2 * width].
threadgroup float partial[SIMD_GROUPS];
const Reducer reducer = {partial, simdgroup_index_in_threadgroup, thread_index_in_simdgroup};
const int width = states_shape[1];
const bool embeds = threadgroup_position_in_grid.y == 0;
const int row = threadgroup_position_in_grid.z;
const size_t token_start = static_cast<size_t>(tokens[row]) * width;

float inverse = 0.0f;
for (int pass = 0; pass < 2; pass++) {
  float squares = 0.0f;
  for (int i = thread_index_in_threadgroup; i < width; i += GROUP_THREADS) {
    float value = static_cast<float>(states[row * width + i]);
    if (embeds) {
      const size_t at = token_start + i;
      value = code_at<BITS>(codes[at / (32 / BITS)], i) * static_cast<float>(scales[at / GROUP]) +
          static_cast<float>(biases[at / GROUP]);
    }
    squares += value * value;
    if (pass == 1) {
      const float gain = embeds ? static_cast<float>(token_gain[i]) : static_cast<float>(state_gain[i]);
      joined[(2 * row + (embeds ? 0 : 1)) * width + i] = static_cast<T>(value * inverse * gain);
    }
  }
  inverse = metal::precise::rsqrt(reducer.sum(squares) / width + eps[0]);
}
