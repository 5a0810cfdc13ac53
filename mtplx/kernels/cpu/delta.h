// The gated-delta rule with its convolution. The reference implementation is ../recurrence.py.
#pragma once

#include <vector>

#include "pool.h"
#include "rows.h"

namespace mtplx {

struct Delta {
  int key_heads, key_dim, value_heads, value_dim, kernel_size;

  int channels() const { return 2 * key_heads * key_dim + value_heads * value_dim; }

  // `history` is [kernel_size - 1 + rows, channels] and `weights` is [kernel_size, channels]. Writes
  // each row's queries, keys and values to `out`, with the queries and keys normalised.
  void convolve(const float* history, const float* weights, int rows, float* out) const {
    const int width = channels();
    for_rows(rows, [&](size_t row) {
      float* qkv = out + row * width;
      for_lanes(width, [&](auto read, auto write) {
        Floats sum{};
        for (int k = 0; k < kernel_size; k++) {
          sum = fma(read(history + (row + k) * width), read(weights + k * width), sum);
        }
        write(qkv, sum * sigmoid(sum));
      });
      for (int head = 0; head < 2 * key_heads; head++) {
        float* v = qkv + head * key_dim;
        const float scale = 1 / std::sqrt((dot(v, v, key_dim) + 1e-6f) * (head < key_heads ? key_dim : 1));
        for_lanes(key_dim, [&](auto read, auto write) { write(v, read(v) * scale); });
      }
    });
  }

  // a and b are [rows, value_heads]; the states are [value_heads, value_dim, key_dim].
  void recur(const float* qkv, const float* a, const float* b, const float* log_rate, const float* a_bias, int rows,
             const float* state, float* next_state, float* out) const {
    pool().run(value_heads, [&](int first, int last) {
      for (int head = first; head < last; head++) {
        const size_t start = size_t(head) * value_dim * key_dim;
        for (size_t row = 0; row < size_t(rows); row++) {
          const float* query = qkv + row * channels() + head / (value_heads / key_heads) * key_dim;
          const float* key = query + key_heads * key_dim;
          const float* value = qkv + row * channels() + 2 * key_heads * key_dim + head * value_dim;
          const float dt = a[row * value_heads + head] + a_bias[head];
          const float softplus = std::max(dt, 0.f) + std::log1p(std::exp(-std::fabs(dt)));
          const float decay = std::exp(-std::exp(log_rate[head]) * softplus);
          const float beta = 1 / (1 + std::exp(-b[row * value_heads + head]));
          for (int d = 0; d < value_dim; d++) {
            float* after = next_state + start + d * key_dim;
            const float* before = row ? after : state + start + d * key_dim;
            const float change = (value[d] - decay * dot(before, key, key_dim)) * beta;
            Floats sums{};
            for_lanes(key_dim, [&](auto read, auto write) {
              const Floats updated = fma(read(key), splat(change), read(before) * decay);
              write(after, updated), sums = fma(updated, read(query), sums);
            });
            out[(row * value_heads + head) * value_dim + d] = sum_lanes(sums);
          }
        }
      }
    });
  }
};

}  // namespace mtplx
