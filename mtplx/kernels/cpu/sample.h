// Samples a token without sorting the vocabulary. The reference implementation is ../sampling.py.
#pragma once

#include <functional>
#include <tuple>
#include <vector>

#include "simd.h"

namespace mtplx {

// temperature, top_k, top_p, min_p, noise key
using SamplingParams = std::tuple<float, int, float, float, uint64_t>;

inline uint32_t scramble(uint32_t x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

inline float uniform(uint64_t key, uint32_t token) {
  return ((scramble(scramble(token ^ uint32_t(key)) + uint32_t(key >> 32)) >> 9) + .5f) * 0x1p-23f;
}

// Calls visit(i) for each logit of at least `threshold`. `visit` may raise the threshold.
template <class Visit>
inline void for_each_at_least(const float* logits, int size, const float& threshold, const Visit& visit) {
  constexpr int kStride = 4 * kLanes;
  for (int start = 0; start < size; start += kStride) {
    if (start + kStride <= size) {
      auto at = [&](int i) { return load<Floats>(logits + start + i * kLanes); };
      if (max_lanes(max(max(at(0), at(1)), max(at(2), at(3)))) < threshold) continue;
    }
    for (int i = start; i < std::min(start + kStride, size); i++) {
      if (logits[i] >= threshold) visit(i);
    }
  }
}

// The largest `count` logits, in descending order.
inline std::vector<float> largest(const float* logits, int size, int count) {
  std::vector<float> best(std::min(count, size), -INFINITY);
  float threshold = -INFINITY;
  for_each_at_least(logits, size, threshold, [&](int i) {
    std::pop_heap(best.begin(), best.end(), std::greater());
    best.back() = logits[i];
    std::push_heap(best.begin(), best.end(), std::greater());
    threshold = best.front();
  });
  std::sort_heap(best.begin(), best.end(), std::greater());
  return best;
}

// The sum of exp((logit - peak) / temperature) over logits of at least `threshold`.
inline float exp_sum(const float* logits, int size, float peak, float temperature, float threshold) {
  Floats sums{};
  int i = 0;
  for (; i + kLanes <= size; i += kLanes) {
    Floats v = load<Floats>(logits + i);
    sums += v >= threshold ? exp((v - peak) / temperature) : Floats{};
  }
  float sum = sum_lanes(sums);
  for (; i < size; i++) sum += logits[i] >= threshold ? std::exp((logits[i] - peak) / temperature) : 0;
  return sum;
}

// The smallest logit that is kept by top-k, then top-p, then min-p.
inline float min_kept_logit(const float* logits, int size, float peak, const SamplingParams& params) {
  const auto [temperature, top_k, top_p, min_p, key] = params;
  if (temperature == 0) return peak;
  float threshold = top_k > 0 && top_k < size ? largest(logits, size, top_k).back() : -INFINITY;
  if (top_p < 1) {
    const float wanted = top_p * exp_sum(logits, size, peak, temperature, threshold);
    // The nucleus is usually a few tokens, so look at more only when those fall short.
    for (int count = 32;; count *= 8) {
      float sum = 0, last = peak;
      for (float logit : largest(logits, size, count)) {
        last = logit;
        if ((sum += std::exp((logit - peak) / temperature)) >= wanted) break;
      }
      if (sum < wanted && count < size) continue;
      threshold = std::max(threshold, last);
      break;
    }
  }
  return min_p > 0 ? std::max(threshold, peak + temperature * std::log(min_p)) : threshold;
}

// `ids` gives the token of each logit. If it is null, a logit's index is its token.
inline void sample(const float* logits, int size, const int32_t* ids, const SamplingParams& params, int32_t& token,
                   float& confidence) {
  const std::vector<float> top = largest(logits, size, 10);
  const float peak = top[0], temperature = std::get<0>(params);
  confidence = 1 / exp_sum(top.data(), top.size(), peak, 1, -INFINITY);
  // Noise lies within (-2.82, 16.64), so a token 20 below the peak cannot win.
  const float threshold = std::max(min_kept_logit(logits, size, peak, params), peak - 20 * temperature);
  float best = -INFINITY;
  token = 0;
  for_each_at_least(logits, size, threshold, [&](int i) {
    const int32_t id = ids ? ids[i] : i;
    float score = 0;
    if (temperature > 0) {
      const float u = uniform(std::get<4>(params), id);
      score = (logits[i] - peak) / temperature;
      if (score + 16.7f < best || (u < .98f && score + 4 < best)) return;  // cannot win, so skip the logs
      score -= std::log(-std::log(u));
    }
    if (score > best) best = score, token = id;
  });
}

// The distribution that `sample` draws from.
inline void distribution(const float* logits, int size, const SamplingParams& params, float* out) {
  const float peak = largest(logits, size, 1)[0], threshold = min_kept_logit(logits, size, peak, params);
  const float temperature = std::get<0>(params) > 0 ? std::get<0>(params) : 1;
  const float total = exp_sum(logits, size, peak, temperature, threshold);
  std::fill_n(out, size, 0.f);
  for_each_at_least(logits, size, threshold, [&](int i) {
    out[i] = std::exp((logits[i] - peak) / temperature) / total;
  });
}

}  // namespace mtplx
