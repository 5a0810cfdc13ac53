// The gated-delta rule with its convolution. The reference implementation is ../recurrence.py.
#pragma once

#include <vector>

#include "pool.h"
#include "rows.h"

namespace mtplx {

// One sequence's share of a pass. The `replayed` rows of an earlier pass come first and have no
// output. The next state includes them, and the new `rows` too if the pass `advances`.
struct DeltaPass {
  const float *tail, *state;  // [taps - 1, channels] and [value_heads, value_dim, key_dim]
  float *next_tail, *next_state;
  const float *replay, *inputs;  // rows as recurrence.py describes them
  size_t replay_stride, input_stride;
  int replayed, rows;
  bool advances;
  float* out;  // [rows, value_heads, value_dim]

  int steps() const { return replayed + rows; }
  int kept() const { return advances ? steps() : replayed; }
  const float* row(int step) const {
    return step < replayed ? replay + step * replay_stride : inputs + (step - replayed) * input_stride;
  }
};

struct Delta {
  int key_heads, key_dim, value_heads, value_dim, taps;
  int row_width;                                       // a row of inputs ends with `a` and `b`
  const float* conv_weights = nullptr;                 // [taps, channels]
  const float *log_rate = nullptr, *a_bias = nullptr;  // [value_heads]

  int channels() const { return 2 * key_heads * key_dim + value_heads * value_dim; }
  int values_per_key() const { return value_heads / key_heads; }
  size_t tail_size() const { return size_t(taps - 1) * channels(); }
  size_t state_size() const { return size_t(value_heads) * value_dim * key_dim; }

  bool is_valid() const {
    return key_heads > 0 && value_heads % key_heads == 0 && taps > 0 && row_width >= channels() + 2 * value_heads;
  }

  // Runs one key head and its value heads, which depend on no other head.
  void run(const DeltaPass& pass, int key_head) const {
    static thread_local std::vector<Floats> reused;  // the type gives it a vector's alignment
    const size_t steps = pass.steps();
    reused.resize(ceil_div(kStateRows * key_dim + steps * (2 * key_dim + value_dim + 2), kLanes));
    float *state_rows = reinterpret_cast<float*>(reused.data()), *queries = state_rows + kStateRows * key_dim;
    float *keys = queries + steps * key_dim, *values = keys + steps * key_dim;
    float *decays = values + steps * value_dim, *strengths = decays + steps;
    convolve(pass, key_head * key_dim, key_dim, queries);
    convolve(pass, (key_heads + key_head) * key_dim, key_dim, keys);
    for (size_t step = 0; step < steps; step++) {
      normalise(queries + step * key_dim, key_dim), normalise(keys + step * key_dim, 1);
    }
    const Head head{queries, keys, values, decays, strengths, state_rows};
    for (int index = key_head * values_per_key(); index < (key_head + 1) * values_per_key(); index++) {
      convolve(pass, 2 * key_heads * key_dim + index * value_dim, value_dim, values);
      for (size_t step = 0; step < steps; step++) set_gates(pass.row(step), index, decays[step], strengths[step]);
      int d = 0;
      for (; d + kStateRows <= value_dim; d += kStateRows) recur<kStateRows>(pass, head, index, d);
      for (; d < value_dim; d++) recur<1>(pass, head, index, d);
    }
    finish_streaming();
  }

 private:
  // The rows of a state are independent, so a few at a time go through all steps within the L1 cache.
  static constexpr int kStateRows = 4;

  struct Head {
    const float *queries, *keys, *values, *decays, *strengths;  // one of each for every step
    float* state_rows;                                          // [kStateRows, key_dim], updated at each step
  };

  // Convolves `width` channels from `first` on into out [steps, width], and stores their next tail.
  void convolve(const DeltaPass& pass, int first, int width, float* out) const {
    auto history = [&](int at) { return (at < taps - 1 ? pass.tail + at * channels() : pass.row(at - taps + 1)) + first; };
    for (int step = 0; step < pass.steps(); step++, out += width) {
      std::fill_n(out, width, 0.f);
      for (int k = 0; k < taps; k++) {
        const float *x = history(step + k), *weights = conv_weights + k * channels() + first;
        for_lanes(width, [&](auto read, auto write) { write(out, fma(read(x), read(weights), read(out))); });
      }
      for_lanes(width, [&](auto read, auto write) { write(out, read(out) * sigmoid(read(out))); });
    }
    for (int k = 0; k < taps - 1; k++) std::copy_n(history(pass.kept() + k), width, pass.next_tail + k * channels() + first);
  }

  // Scales a query or a key to the squared length 1 / divisor.
  void normalise(float* v, int divisor) const {
    const float scale = 1 / std::sqrt((dot(v, v, key_dim) + 1e-6f) * divisor);
    for_lanes(key_dim, [&](auto read, auto write) { write(v, read(v) * scale); });
  }

  void set_gates(const float* row, int head, float& decay, float& strength) const {
    const float dt = row[row_width - 2 * value_heads + head] + a_bias[head];
    const float softplus = std::max(dt, 0.f) + std::log1p(std::exp(-std::fabs(dt)));
    decay = std::exp(-std::exp(log_rate[head]) * softplus);
    strength = 1 / (1 + std::exp(-row[row_width - value_heads + head]));
  }

  // Takes `Rows` rows of one value head's state, from row `d` on, through all steps.
  template <int Rows>
  void recur(const DeltaPass& pass, const Head& head, int index, int d) const {
    const size_t width = key_dim, start = (size_t(index) * value_dim + d) * width;
    const float* before = pass.state + start;
    float* const after = head.state_rows;
    for (size_t at = start + Rows * width, end = at + Rows * width; at < end; at += 2 * kLanes) {
      __builtin_prefetch(pass.state + at);
    }
    if (!pass.kept()) copy_streaming(before, Rows * width, pass.next_state + start);
    for (int step = 0; step < pass.steps(); step++) {
      const float *query = head.queries + step * width, *key = head.keys + step * width;
      const float decay = head.decays[step];
      Floats recalled[Rows], changes[Rows], sums[Rows];
      unrolled<Rows>([&](int r) { recalled[r] = sums[r] = Floats{}; });  // GCC makes `= {}` a slow `rep stos`
      for_lanes(width, [&](auto read, auto) {
        for (int r = 0; r < Rows; r++) recalled[r] = fma(read(before + r * width), read(key), recalled[r]);
      });
      for (int r = 0; r < Rows; r++) {
        const float value = head.values[size_t(step) * value_dim + d + r];
        changes[r] = splat((value - decay * sum_lanes(recalled[r])) * head.strengths[step]);
      }
      for_lanes(width, [&](auto read, auto write) {
        const Floats key_lanes = read(key), query_lanes = read(query);
        for (int r = 0; r < Rows; r++) {
          const Floats updated = fma(key_lanes, changes[r], read(before + r * width) * decay);
          write(after + r * width, updated), sums[r] = fma(updated, query_lanes, sums[r]);
        }
      });
      for (int r = 0; step >= pass.replayed && r < Rows; r++) {
        pass.out[(size_t(step - pass.replayed) * value_heads + index) * value_dim + d + r] = sum_lanes(sums[r]);
      }
      if (step == pass.kept() - 1) copy_streaming(after, Rows * width, pass.next_state + start);
      before = after;
    }
  }
};

}  // namespace mtplx
