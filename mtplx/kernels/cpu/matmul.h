// Multiplies rows of floats by a quantized matrix, reading each weight from memory once for all rows.
//
// Activations are rounded to 16-bit integers, so the sum over a group is exact. Groups are then
// added in one fixed order, which is why a row's result does not depend on the rows beside it.
#pragma once

#include "dots.h"
#include "rows.h"

namespace mtplx {

constexpr int kBlockRows = 66;          // their activations stay in the L2 cache while weights stream by
constexpr int kPrefetchDistance = 512;  // bytes, in each stripe
using PanelResult = Floats[kBlockRows][2];

class Activations {
 public:
  int rows = 0, width = 0;
  std::vector<float> scales;  // [rows]

  void resize(int new_rows, int new_width) {
    rows = new_rows, width = new_width;
    codes_.resize(std::max(codes_.size(), stride() * blocks()));
    sums_.resize(std::max(sums_.size(), rows * sums_width()));
    scales.resize(rows);
  }

  GroupCodes first_group(int row, int group_size) const { return {&codes_[row], stride(), group_size / kCodeBlock}; }

  // The sum of a row's codes in each group. The next row's are `sums_width()` further on.
  const float* sums(int row, int group_size) const { return &sums_[first_sum(row, group_size)]; }
  size_t sums_width() const { return 2 * blocks(); }

  // Quantizes one row, after multiplying it by the matrix's per-input `gains` if there are any.
  void set_row(int row, const float* x, const float* gains) {
    auto at = [&](int i) { return gains ? load<Floats>(x + i) * load<Floats>(gains + i) : load<Floats>(x + i); };
    const int num_blocks = blocks();
    auto codes = [start = &codes_[row], step = stride()](int block) { return start + block * step; };
    Floats peaks{};
    for (int block = 0; block < num_blocks; block++) {
      __builtin_prefetch(codes(block), 1);  // other cores have read this line, so request it early
      for (int i = block * kCodeBlock; i < (block + 1) * kCodeBlock; i += kLanes) peaks = max(peaks, max(at(i), -at(i)));
    }
    float peak = std::max(max_lanes(peaks), 1e-30f), inverse = 32767 / peak;
    scales[row] = peak / 32767 / kScaleLift;
    float* sums = &sums_[first_sum(row, kCodeBlock)];
    for (int block = 0; block < num_blocks; block++) {
      Floats sum{};
      for (int i = 0; i < kCodeBlock; i += kLanes) {
        Floats shifted = at(block * kCodeBlock + i) * inverse + kRounder;
        codes(block)->set(i, Ints(shifted));
        sum += shifted - kRounder;
      }
      sums[block] = sum_lanes(sum);
    }
    for (int size = 2 * kCodeBlock; size <= kMaxGroupSize; size *= 2) {
      float* larger = &sums_[first_sum(row, size)];
      for (int group = 0; group < width / size; group++) larger[group] = sums[2 * group] + sums[2 * group + 1];
      sums = larger;
    }
  }

  void set(const float* x, int new_rows, const Matrix& m) {
    resize(new_rows, m.inputs);
    for_rows(rows, [&](int row) { set_row(row, x + size_t(row) * width, m.gains()); });
  }

 private:
  int blocks() const { return width / kCodeBlock; }
  size_t stride() const { return rows | 1; }  // odd, so that a row's blocks spread over the sets of the CPU's cache
  size_t first_sum(int row, unsigned group_size) const {
    return (row + 1) * sums_width() - (2 * width >> std::countr_zero(group_size));
  }

  std::vector<CodeBlock> codes_;  // [blocks, stride]
  std::vector<float> sums_;       // [rows, groups of 32, then of 64, then of 128]
};

// One panel of outputs for `Rows` rows, whose sums all stay in registers.
template <int Bits, int Rows>
[[gnu::flatten]] void multiply_tile(const Matrix& m, int panel, const uint8_t* ahead, int ahead_step,
                                    const Activations& x, int row, Floats (*out)[2]) {
  WeightReader reader{m.panel(panel), ahead, m.stripe_bytes(), ahead_step};
  const Half* header = m.headers(panel);
  const size_t sums_width = x.sums_width();
  GroupCodes codes = x.first_group(row, m.group_size);
  const float* sums = x.sums(row, m.group_size);
  Floats totals[Rows][2];
  unrolled<Rows>([&](int r) { totals[r][0] = totals[r][1] = Floats{}; });
  for (const float* last = sums + m.groups(); sums < last; sums++, header += kHeaderSize) {
    __builtin_prefetch(header + kPrefetchDistance / sizeof(Half));
    Dots<Rows> dots;
    dot_group<Bits>(reader, codes, dots);
    codes.first += codes.blocks * codes.stride;
    unrolled<kParts>([&](int part) {
      const wide::Floats scale = wide::load_halves(header + part * wide::kLanes);
      const wide::Floats bias = wide::load_halves(header + kPanel + part * wide::kLanes);
      unrolled<Rows>([&](int r) {
        float* total = reinterpret_cast<float*>(totals[r]) + part * wide::kLanes;
        const wide::Floats offset = wide::fma(bias, wide::splat(sums[r * sums_width]), load<wide::Floats>(total));
        store(total, wide::fma(wide::to_floats(dots.sums[r][part]), scale, offset));
      });
    });
  }
  const float* scales = &x.scales[row];
  unrolled<Rows>([&](int r) { out[r][0] = totals[r][0] * scales[r], out[r][1] = totals[r][1] * scales[r]; });
}

// One panel of outputs for `count` (at most kBlockRows) rows from `row` on.
inline void multiply_panel(const Matrix& m, int panel, const Activations& x, int row, int count, PanelResult out) {
  auto run_tile = [&](int first, int rows, const uint8_t* ahead, int ahead_step) {
    with_constant<kTileRows>(rows, [&]<int Rows>() {
      auto multiply = m.bits == 8 ? multiply_tile<8, Rows> : multiply_tile<4, Rows>;
      multiply(m, panel, ahead, ahead_step, x, row + first, out + first);
    });
  };
  if (count <= kTileRows) return run_tile(0, count, m.panel(panel) + kPrefetchDistance, kCacheLine);
  // Several tiles share the prefetching of the next panel, so that memory is read evenly while they compute.
  const int tiles = ceil_div(count, kTileRows), share = int(m.panel_bytes()) / tiles, step = ceil_div(kCacheLine, tiles);
  for (int tile = 0, done = 0; tile < tiles; tile++) {
    const int rows = ceil_div(count - done, tiles - tile);
    run_tile(done, rows, m.panel(panel + 1) + tile * share, step);
    done += rows;
  }
}

// Runs body(first panel, last panel, row, count) over all panels and blocks of rows, in parallel.
template <class Body>
void for_panel_ranges(int panels, int rows, const Body& body) {
  for_ranges(ceil_div(rows, kBlockRows), panels, [&](int block, int first, int last) {
    body(first, last, block * kBlockRows, std::min(kBlockRows, rows - block * kBlockRows));
  });
}

// The same for body(panel, row, count).
template <class Body>
void for_panels(int panels, int rows, const Body& body) {
  for_panel_ranges(panels, rows, [&](int first, int last, int row, int count) {
    for (int panel = first; panel < last; panel++) body(panel, row, count);
  });
}

// out [rows, outputs] = x times the matrix, plus `residual` (which may be `out`) when given.
inline void matmul(const Matrix& m, const Activations& x, float* out, const float* residual = nullptr) {
  for_panels(m.panels(), x.rows, [&](int panel, int row, int count) {
    PanelResult result;
    const int columns = std::min(kPanel, m.outputs - panel * kPanel);
    auto at = [&](int r) { return size_t(row + r) * m.outputs + panel * kPanel; };
    // Another core may hold these cache lines, so fetch them while the panel is being multiplied.
    for (int r = 0; r < count; r++) __builtin_prefetch((residual ? residual : out) + at(r) + columns - 1, 1);
    multiply_panel(m, panel, x, row, count, result);
    // This copies whole vectors. memcpy may use narrower stores, which defeat store forwarding.
    for (int r = 0; r < count; r++) {
      const float* product = reinterpret_cast<const float*>(result[r]);
      for_lanes(columns, [&](auto read, auto write) {
        write(out + at(r), (residual ? read(residual + at(r)) : Floats{}) + read(product));
      });
    }
  });
}

}  // namespace mtplx
