// Causal attention over a half-precision KV cache, which is read once for a whole tile of queries.
#pragma once

#include <vector>

#include "simd.h"

namespace mtplx {

constexpr int kPage = 2 * kLanes;  // positions
constexpr int kTileQueries = 6;
constexpr int kRunPages = 4;  // keys and values are prefetched, and values are summed, in runs of this many pages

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

// Prefetches the keys or the values of a run of pages. Like the matmul, it reads several places at once.
struct RunPrefetcher {
  static constexpr int kLineHalves = kCacheLine / sizeof(Half);
  const Half* next;
  size_t page_stride;

  // Fetches the next cache line of each page.
  MTPLX_FLATTEN void advance() {
    for (int page = 0; page < kRunPages; page++) __builtin_prefetch(next + page * page_stride);
    next += kLineHalves;
  }
};

// The running sums of `Count` queries, which stay in registers. A slice is 16 consecutive numbers
// of the KV cache: one dimension of a page's keys, or 16 dimensions of one position's value.
template <int Count>
struct SliceSums {
  // With few queries, several slices are processed at once to hide the latency of the multiply-adds.
  static constexpr int kSlices = Count == 1 ? 4 : Count <= 3 ? 2 : 1;
  Floats sums[Count][kSlices][2];

  // Calls visit(sum, query, slice, first lane).
  MTPLX_FLATTEN void for_each(const auto& visit) {
    unrolled<Count>([&](int q) {
      unrolled<2 * kSlices>([&](int part) { visit(sums[q][part / 2][part % 2], q, part / 2, part % 2 * kLanes); });
    });
  }

  // At each step, multiplies the slices at offset `step * stride` by factor(query, step), and adds them
  // to the sums. `steps` must be a multiple of 16. It prefetches as many bytes as it reads.
  MTPLX_FLATTEN void add(const Half* const (&slices)[kSlices], size_t stride, size_t steps, const auto& factor,
                         RunPrefetcher& ahead) {
    constexpr size_t kStepsPerPrefetch = kRunPages * RunPrefetcher::kLineHalves / (kSlices * kPage);
    for (size_t first = 0; first < steps; first += kStepsPerPrefetch) {
      ahead.advance();
#pragma GCC unroll 8
      for (size_t later = 0; later < kStepsPerPrefetch; later++) add_step(slices, stride, first + later, factor);
    }
  }

 private:
  MTPLX_FLATTEN void add_step(const Half* const (&slices)[kSlices], size_t stride, size_t step, const auto& factor) {
    unrolled<kSlices>([&](int slice) {
      const Half* from = slices[slice] + step * stride;
      const Floats low = load_halves(from), high = load_halves(from + kLanes);
      unrolled<Count>([&](int q) {
        const Floats scalar = splat(factor(q, step));
        sums[q][slice][0] = fma(low, scalar, sums[q][slice][0]);
        sums[q][slice][1] = fma(high, scalar, sums[q][slice][1]);
      });
    });
  }
};

// Multiplies the queries by the keys of `pages` pages. `scores` is [Count, pages * kPage].
template <int Count>
[[gnu::flatten]] void score_keys(const HeadCache cache, int pages, const Query* queries, float* scores) {
  constexpr int kSlices = SliceSums<Count>::kSlices;
  const float* vectors[Count];
  unrolled<Count>([&](int q) { vectors[q] = queries[q].vector; });
  for (int run = 0; run < pages; run += kRunPages) {
    const int end = std::min(pages, run + kRunPages);
    RunPrefetcher ahead{end < pages ? cache.keys(end) : cache.values(0), cache.page_stride};
    for (int first = run; first < end; first += kSlices) {
      // Slices past the end repeat the last page, and store the same scores again.
      auto page_of = [&](int slice) { return std::min(first + slice, end - 1); };
      const Half* slices[kSlices];
      unrolled<kSlices>([&](int slice) { slices[slice] = cache.keys(page_of(slice)); });
      SliceSums<Count> sums;
      sums.for_each([](Floats& sum, int, int, int) { sum = Floats{}; });
      sums.add(slices, kPage, cache.head_dim, [&](int q, size_t d) { return vectors[q][d]; }, ahead);
      sums.for_each([&](Floats sum, int q, int slice, int lane) {
        store(scores + (size_t(q) * pages + page_of(slice)) * kPage + lane, sum);
      });
    }
  }
}

// Adds the values of `pages` pages, times `weights` [Count, pages * kPage], to `totals` [Count, head_dim].
// It reads whole pages. Unused slots have a weight of zero, and a cache holds only finite numbers.
template <int Count>
[[gnu::flatten]] void sum_values(const HeadCache cache, int pages, const float* weights, float* totals) {
  constexpr int kSlices = SliceSums<Count>::kSlices;
  const int head_dim = cache.head_dim;
  const size_t padded = pages * kPage;
  for (int run = 0; run < pages; run += kRunPages) {
    const int end = std::min(pages, run + kRunPages);
    RunPrefetcher ahead{cache.values(end < pages ? end : run), cache.page_stride};
    for (int first = 0; first < head_dim; first += kSlices * kPage) {
      // Slices past the end repeat the last 16 dimensions, and store the same totals again.
      auto start_of = [&](int slice) { return std::min(first + slice * kPage, head_dim - kPage); };
      auto total_of = [&](int q, int slice) { return totals + q * head_dim + start_of(slice); };
      SliceSums<Count> sums;
      sums.for_each([&](Floats& sum, int q, int slice, int lane) { sum = load<Floats>(total_of(q, slice) + lane); });
      for (int page = run; page < end; page++) {
        const Half* slices[kSlices];
        unrolled<kSlices>([&](int slice) { slices[slice] = cache.values(page) + start_of(slice); });
        const float* own = weights + page * kPage;
        sums.add(slices, head_dim, kPage, [&](int q, size_t slot) { return own[q * padded + slot]; }, ahead);
      }
      sums.for_each([&](Floats sum, int q, int slice, int lane) { store(total_of(q, slice) + lane, sum); });
    }
  }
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

  score_keys<Count>(cache, pages, queries, weights);
  float sums[Count];
  for (int q = 0; q < Count; q++) {
    sums[q] = exponentiate(weights + q * padded, queries[q].first - skipped, queries[q].visible - skipped, padded);
  }

  std::fill_n(totals, Count * head_dim, 0.f);
  sum_values<Count>(cache, pages, weights, totals);
  for (int q = 0; q < Count; q++) {
    for (int d = 0; d < head_dim; d++) queries[q].out[d] = totals[q * head_dim + d] / sums[q];
  }
}

}  // namespace mtplx
