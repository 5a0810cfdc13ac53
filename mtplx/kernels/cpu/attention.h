// Causal attention over a half-precision KV cache, which is read once for a whole tile of queries.
#pragma once

#include <vector>

#include "simd.h"

namespace mtplx {

constexpr int kPage = 2 * kLanes;  // positions
constexpr int kTileQueries = 6;
constexpr int kRunPages = 4;  // the weighted sums stay in registers over this many pages of values

// One key-value head within a cache of shape [pages, kv_heads, 2, kPage * head_dim]. A page holds
// keys as [head_dim, kPage], so that scores need no sums across lanes, then values as [kPage, head_dim].
struct HeadCache {
  Half* start;
  size_t page_stride;
  int head_dim;

  HeadCache(Half* cache, int head, int kv_heads, int head_dim)
      : start(cache + size_t(head) * 2 * kPage * head_dim),
        page_stride(size_t(kv_heads) * 2 * kPage * head_dim), head_dim(head_dim) {}

  Half* keys(int page) const { return start + page * page_stride; }
  Half* values(int page) const { return keys(page) + kPage * head_dim; }

  void write(int position, const float* key, const float* value) const {
    const int page = position / kPage, slot = position % kPage;
    Half *key_column = keys(page) + slot, *value_row = values(page) + slot * head_dim;
    for (int d = 0; d < head_dim; d += kLanes) {
      const Halves key_lanes = to_halves(load<Floats>(key + d));
      for (int lane = 0; lane < kLanes; lane++) key_column[(d + lane) * kPage] = key_lanes[lane];
      store(value_row + d, to_halves(load<Floats>(value + d)));
    }
  }
};

struct Query {
  const float* vector;  // already scaled
  float* out;
  int visible;    // it attends to the positions before this one
  int first = 0;  // and from this one on
};

// Turns scores into unnormalised weights, zero outside [first, visible), and returns their sum.
inline float exponentiate(float* scores, int first, int visible, int padded) {
  std::fill_n(scores, first, -INFINITY);
  std::fill(scores + visible, scores + padded, -INFINITY);
  Floats peaks = splat(-INFINITY), sums{};
  for (int i = 0; i < padded; i += kPage) {
    peaks = max(peaks, max(load<Floats>(scores + i), load<Floats>(scores + i + kLanes)));
  }
  float peak = max_lanes(peaks);
  for (int i = 0; i < padded; i += kPage) {
    Floats low = exp(load<Floats>(scores + i) - peak), high = exp(load<Floats>(scores + i + kLanes) - peak);
    store(scores + i, low), store(scores + i + kLanes, high);
    sums = sums + low + high;
  }
  return sum_lanes(sums);
}

// Attention for a tile of queries. A query gives exactly zero weight to positions that it cannot see,
// so its result does not depend on the rest of the tile.
template <int Count>
void attend(HeadCache cache, const Query* queries) {
  int skipped = queries[0].first, visible = 0;
  for (int q = 0; q < Count; q++) {
    skipped = std::min(skipped, queries[q].first), visible = std::max(visible, queries[q].visible);
  }
  // Only whole pages are skipped, so that a position's lane in the sums is always the same.
  skipped -= skipped % kPage, visible -= skipped;
  cache.start = cache.keys(skipped / kPage);
  const int pages = ceil_div(visible, kPage), padded = pages * kPage;
  const int head_dim = cache.head_dim;
  static thread_local std::vector<float> scratch;
  scratch.resize(size_t(Count) * (padded + head_dim));
  float* weights = scratch.data();              // [Count, padded]
  float* totals = weights + Count * padded;     // [Count, head_dim]

  for (int page = 0; page < pages; page++) {
    Floats scores[Count][2] = {};
    const Half* keys = cache.keys(page);
#pragma GCC unroll 2
    for (int d = 0; d < head_dim; d++, keys += kPage) {
      __builtin_prefetch(keys + cache.page_stride);
      Floats low = load_halves(keys), high = load_halves(keys + kLanes);
#pragma GCC unroll 8
      for (int q = 0; q < Count; q++) {
        scores[q][0] = fma(low, splat(queries[q].vector[d]), scores[q][0]);
        scores[q][1] = fma(high, splat(queries[q].vector[d]), scores[q][1]);
      }
    }
#pragma GCC unroll 8
    for (int q = 0; q < Count; q++) {
      store(weights + q * padded + page * kPage, scores[q][0]);
      store(weights + q * padded + page * kPage + kLanes, scores[q][1]);
    }
  }
  float sums[Count];
  for (int q = 0; q < Count; q++) {
    sums[q] = exponentiate(weights + q * padded, queries[q].first - skipped, queries[q].visible - skipped, padded);
  }

  std::fill_n(totals, Count * head_dim, 0.f);
  for (int first = 0; first < pages; first += kRunPages) {
    for (int d = 0; d < head_dim; d += 2 * kLanes) {
      Floats weighted[Count][2];
#pragma GCC unroll 8
      for (int q = 0; q < Count; q++) {
        weighted[q][0] = load<Floats>(totals + q * head_dim + d);
        weighted[q][1] = load<Floats>(totals + q * head_dim + d + kLanes);
      }
      for (int page = first; page < std::min(pages, first + kRunPages); page++) {
        const int slots = std::min(kPage, visible - page * kPage);
        const Half* values = cache.values(page) + d;
#pragma GCC unroll 2
        for (int slot = 0; slot < slots; slot++, values += head_dim) {
          __builtin_prefetch(values + kRunPages * cache.page_stride);
          Floats low = load_halves(values), high = load_halves(values + kLanes);
#pragma GCC unroll 8
          for (int q = 0; q < Count; q++) {
            Floats weight = splat(weights[q * padded + page * kPage + slot]);
            weighted[q][0] = fma(low, weight, weighted[q][0]);
            weighted[q][1] = fma(high, weight, weighted[q][1]);
          }
        }
      }
#pragma GCC unroll 8
      for (int q = 0; q < Count; q++) {
        store(totals + q * head_dim + d, weighted[q][0]);
        store(totals + q * head_dim + d + kLanes, weighted[q][1]);
      }
    }
  }
  for (int q = 0; q < Count; q++) {
    for (int d = 0; d < head_dim; d++) queries[q].out[d] = totals[q * head_dim + d] / sums[q];
  }
}

}  // namespace mtplx
