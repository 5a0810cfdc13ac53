// The matmul's inner loop: exact integer dot products of one group of a panel with several rows.
#pragma once

#include "matrix.h"

namespace mtplx {

constexpr int kParts = kPanel / wide::kLanes;            // the registers that a panel's outputs take
constexpr int kTileRows = wide::kAccumulators / kParts;  // the most rows that are multiplied at once
constexpr int kCodeBlock = 32;                           // inputs; it divides every group size

#if !defined(MTPLX_BYTE_DOTS)
// Some of a row's activations, as 16-bit integers.
struct alignas(kCacheLine) CodeBlock {
  int16_t codes[kCodeBlock];

  // Stores the low 16 bits of each lane.
  void set(int first, Ints values) {
    using Shorts = int16_t __attribute__((vector_size(2 * kLanes)));
    store(codes + first, __builtin_convertvector(values, Shorts));
  }
};
#else
// ARM's dot products take bytes, so a 16-bit activation is kept as 256 * high + low.
struct alignas(kCacheLine) CodeBlock {
  uint8_t low[kCodeBlock];
  int8_t high[kCodeBlock];

  // Stores the low 16 bits of each lane.
  void set(int first, Ints values) {
    using Bytes = int8_t __attribute__((vector_size(kLanes)));
    store(low + first, __builtin_convertvector(values, Bytes));
    store(high + first, __builtin_convertvector(values >> 8, Bytes));
  }
};
#endif

// A group of activations: `blocks` blocks of its first row, which lie `stride` apart. Each is followed
// by those of the next rows.
struct GroupCodes {
  const CodeBlock* first;
  size_t stride;
  int blocks;
};

// A place in a panel's codes, and the place that is being prefetched. Both are in the first stripe.
struct WeightReader {
  const uint8_t *codes, *ahead;
  size_t stripe_bytes;
  int ahead_step;  // how far `ahead` moves when `codes` moves by a cache line
};

using RowSums = wide::Ints[kParts];

// Adds to a row's sums the products of two of its inputs with their weights.
constexpr auto add_pairs = [](RowSums& sums, const wide::Words (&weights)[kParts], wide::Ints inputs) {
#if defined(MTPLX_TWO_REGISTER_DOTS)
  wide::add_dot_pairs(sums[0], sums[1], weights[0], weights[1], wide::Words(inputs));
#else
  unrolled<kParts>([&](int part) {
    sums[part] = wide::pinned(wide::add_dot_pairs(sums[part], weights[part], wide::Words(inputs)));
  });
#endif
};

// The sums of `Rows` rows for 16 outputs. They stay in registers in a function that is flattened.
template <int Rows>
struct Dots {
  RowSums sums[Rows];

  MTPLX_FLATTEN Dots() {
    for_each([](wide::Ints& sum, int, int) { sum = wide::Ints{}; });
  }

  // Calls visit(sum, row, part).
  MTPLX_FLATTEN void for_each(const auto& visit) {
    unrolled<kParts>([&](int part) { unrolled<Rows>([&](int row) { visit(sums[row][part], row, part); }); });
  }

  // One step. `weights_of(part)` is a register of weights, and `inputs_of(row)` points to four bytes of codes.
  MTPLX_FLATTEN void add(const auto& weights_of, const auto& inputs_of, const auto& add_products) {
    decltype(weights_of(0)) weights[kParts];
    unrolled<kParts>([&](int part) { weights[part] = weights_of(part); });
    unrolled<Rows>([&](int row) { add_products(sums[row], weights, wide::splat_four_bytes(inputs_of(row))); });
  }
};

// Reads a group, and calls visit(weights, block, first) for each of its cache lines. `block` points
// to the first row's codes, and `first` is the line's first input among them.
template <int Bits>
MTPLX_FLATTEN inline void for_cache_lines(WeightReader& w, GroupCodes x, const auto& visit) {
  constexpr int kLineInputs = kCacheLine * 8 / Bits / kPanel;
  for (const CodeBlock* block = x.first; block < x.first + x.blocks * x.stride; block += x.stride) {
#pragma GCC unroll 1
    for (int first = 0; first < kCodeBlock; first += kStripes * kLineInputs) {
      unrolled<kStripes>([&](int stripe) __attribute__((flatten)) {
        __builtin_prefetch(w.ahead + stripe * w.stripe_bytes);
        visit(w.codes + stripe * w.stripe_bytes, block, first + stripe * kLineInputs);
      });
      w.codes += kCacheLine, w.ahead += w.ahead_step;
    }
  }
}

#if !defined(MTPLX_BYTE_DOTS)

using StepWeights = wide::Words;
constexpr auto add_step = add_pairs;

template <int Bits, int Rows>
MTPLX_FLATTEN inline void dot_group(WeightReader& reader, GroupCodes x, Dots<Rows>& dots) {
  constexpr int kPairsInRun = 8 / Bits;
  for_cache_lines<Bits>(reader, x, [&](const uint8_t* w, const CodeBlock* block, int first) {
    unrolled<2 * kPairsInRun>([&](int pair) {
      auto weights_of = [&](int part) {
        const wide::Words bytes = wide::load_bytes(w + pair / kPairsInRun * kRunBytes + part * 2 * wide::kLanes);
        return Bits == 8 ? bytes : pair % 2 ? bytes >> 4 : bytes & 15;
      };
      dots.add(weights_of, [&](int row) { return block[row].codes + first + 2 * pair; }, add_pairs);
    });
  });
}

#else

template <bool Signed>
constexpr auto add_quads = [](RowSums& sums, const wide::Bytes (&weights)[kParts], wide::Ints inputs) {
  unrolled<kParts>([&](int part) {
    sums[part] = wide::pinned(wide::add_dot_quads<Signed>(sums[part], weights[part], wide::Bytes(inputs)));
  });
};
using StepWeights = wide::Bytes;
constexpr auto add_step = add_quads<false>;

// Four consecutive inputs for each of a part's outputs, from a cache line.
template <int Bits>
inline wide::Bytes unpack_quad(const uint8_t* w, int quad, int part) {
  const uint8_t* from = w + quad * kRunBytes + part / 2 * sizeof(wide::Bytes);
  const auto bytes = load<wide::Bytes>(from);
  if (Bits == 4) return wide::zip_pairs(bytes & 15, bytes >> 4, part % 2);
  return wide::zip_pairs(bytes, load<wide::Bytes>(from + kRunBytes), part % 2);
}

// Multiplies by the high bytes, shifts the sums, and multiplies by the low bytes. An instruction's
// two sides must agree in sign, so 8-bit weights are lowered by 128 while the high bytes are read.
template <int Bits, int Rows>
MTPLX_FLATTEN inline void dot_group(WeightReader& reader, GroupCodes x, Dots<Rows>& dots) {
  constexpr uint8_t kLowered = Bits == 8 ? 128 : 0;
  auto add_bytes = [&]<bool High>(const uint8_t* w, const CodeBlock* block, int first) {
    unrolled<8 / Bits>([&](int quad) {
      dots.add([&](int part) { return unpack_quad<Bits>(w, quad, part) - uint8_t(High ? kLowered : 0); },
               [&](int row) { return (High ? (const uint8_t*)block[row].high : block[row].low) + first + 4 * quad; },
               add_quads<High>);
    });
  };
  WeightReader first_reading = reader;
  for_cache_lines<Bits>(first_reading, x, [&](auto... line) { add_bytes.template operator()<true>(line...); });
  unrolled<Rows>([&](int row) {
    int high_sum = 0;
    for (int block = 0; block < x.blocks; block++) {
      for (int8_t high : x.first[block * x.stride + row].high) high_sum += high;
    }
    unrolled<kParts>([&](int part) { dots.sums[row][part] = (dots.sums[row][part] + kLowered * high_sum) * 256; });
  });
  for_cache_lines<Bits>(reader, x, [&](auto... line) { add_bytes.template operator()<false>(line...); });
}

#endif

}  // namespace mtplx
