// The RMS norm of each head of x [rows, heads, width], times the SiLU of its gate, which is in
// gates [rows, *] from column GATE_START on. One SIMD group takes one head of one row.
const int width = x_shape[2];
const int head = thread_position_in_grid.y;
const int row = thread_position_in_grid.z;
const int start = (row * x_shape[1] + head) * width;
const int gate_start = row * gates_shape[1] + GATE_START + head * width;

float squares = 0.0f;
for (int i = thread_index_in_simdgroup; i < width; i += SIMD_WIDTH) {
  const float value = static_cast<float>(x[start + i]);
  squares += value * value;
}
const float inverse = metal::precise::rsqrt(simd_sum(squares) / width + eps[0]);
for (int i = thread_index_in_simdgroup; i < width; i += SIMD_WIDTH) {
  const T unit = static_cast<T>(static_cast<float>(x[start + i]) * inverse);
  const T normed = static_cast<T>(static_cast<float>(unit) * static_cast<float>(gain[i]));
  const float gate = static_cast<float>(gates[gate_start + i]);
  y[start + i] = static_cast<T>(gate * logistic(gate) * static_cast<float>(normed));
}
