// y [rows, outputs] = x [rows, inputs] times an affine-quantized matrix.
//
// A SIMD group dequantizes eight weights of four outputs in each lane, and uses them for up to ROWS
// rows. A row's arithmetic is the same whatever ROWS is.
constexpr int OUTPUTS = 4;
constexpr int STEP = 8;
const int rows = x_shape[0];
const int inputs = x_shape[1];
const int outputs = scales_shape[0];
const int lane = thread_index_in_simdgroup;
const int first_output = thread_position_in_grid.y * OUTPUTS;
const int first_row = thread_position_in_grid.z * ROWS;

float sums[ROWS][OUTPUTS];
for (int r = 0; r < ROWS; r++) {
  for (int o = 0; o < OUTPUTS; o++) {
    sums[r][o] = 0.0f;
  }
}
for (int k = lane * STEP; k < inputs; k += SIMD_WIDTH * STEP) {
  float weights[OUTPUTS][STEP];
  for (int o = 0; o < OUTPUTS; o++) {
    // Past the edge it repeats the last output, or row, and the result is not stored.
    const size_t at = static_cast<size_t>(metal::min(first_output + o, outputs - 1)) * inputs + k;
    const float scale = static_cast<float>(scales[at / GROUP]);
    const float bias = static_cast<float>(biases[at / GROUP]);
    for (int i = 0; i < STEP; i++) {
      const uint word = codes[at / (32 / BITS) + i / (32 / BITS)];
      weights[o][i] = metal::fma(code_at<BITS>(word, i), scale, bias);
    }
  }
  for (int r = 0; r < ROWS; r++) {
    const int start = metal::min(first_row + r, rows - 1) * inputs + k;
    for (int i = 0; i < STEP; i++) {
      const float value = static_cast<float>(x[start + i]);
      for (int o = 0; o < OUTPUTS; o++) {
        sums[r][o] = metal::fma(weights[o][i], value, sums[r][o]);
      }
    }
  }
}
for (int r = 0; r < ROWS; r++) {
  for (int o = 0; o < OUTPUTS; o++) {
    const float total = simd_sum(sums[r][o]);
    if (lane == 0 && first_row + r < rows && first_output + o < outputs) {
      y[(first_row + r) * outputs + first_output + o] = static_cast<T>(total);
    }
  }
}
