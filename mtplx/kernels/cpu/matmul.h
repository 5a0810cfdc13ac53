// Multiplies rows of floats by a quantized matrix, reading each weight from memory once for all rows.
//
// Activations are rounded to 16-bit integers, so the sum over a group is exact. Groups are then
// added in one fixed order, which is why a row's result does not depend on the rows beside it.
#pragma once

#include "matrix.h"

namespace mtplx {

class Activations {
 public:
  static constexpr int kBlock = 32;  // divides every group size
  int rows = 0, width = 0;
  std::vector<int16_t> codes;  // [rows, width]
  std::vector<uint32_t> sums;  // [rows, blocks + 1]: prefix sums of the codes, which may wrap around
  std::vector<float> scales;   // [rows]

  size_t sums_width() const { return width / kBlock + 1; }

  void resize(int new_rows, int new_width) {
    rows = new_rows, width = new_width;
    size_t size = size_t(rows) * width;
    if (codes.size() < size) codes.resize(size);
    sums.resize(std::max(sums.size(), rows * sums_width()));
    scales.resize(rows);
  }

  // Quantizes one row, after multiplying it by the matrix's per-input `gains` if there are any.
  void set_row(int row, const float* x, const float* gains) {
    using Shorts = int16_t __attribute__((vector_size(16)));
    auto at = [&](int i) { return gains ? load<Floats>(x + i) * load<Floats>(gains + i) : load<Floats>(x + i); };
    Floats peaks{};
    for (int i = 0; i < width; i += kLanes) peaks = max(peaks, max(at(i), -at(i)));
    float peak = std::max(max_lanes(peaks), 1e-30f), inverse = 32767 / peak;
    scales[row] = peak / 32767 / kScaleLift;
    uint32_t* running = &sums[row * sums_width()];
    running[0] = 0;
    for (int block = 0; block < width; block += kBlock, running++) {
      Floats sum{};
      for (int i = block; i < block + kBlock; i += kLanes) {
        Floats shifted = at(i) * inverse + kRounder;
        Shorts rounded = __builtin_convertvector(Ints(shifted), Shorts);
        std::memcpy(&codes[size_t(row) * width + i], &rounded, sizeof rounded);
        sum += shifted - kRounder;
      }
      running[1] = running[0] + int(sum_lanes(sum));
    }
  }

  void set(const float* x, int new_rows, const Matrix& m) {
    resize(new_rows, m.inputs);
    for_rows(rows, [&](int row) { set_row(row, x + size_t(row) * width, m.gains()); });
  }
};

constexpr int kTileRows = 5;    // two accumulators a row must fit in AVX2's 16 registers
constexpr int kBlockRows = 60;  // their activations stay in the L2 cache while weights stream by
using PanelResult = Floats[kBlockRows][2];

template <int Bits, int Rows>
inline void multiply_tile(const Matrix& m, const uint8_t* w, size_t ahead, const Activations& x, int row,
                          Floats (*out)[2]) {
  constexpr int kLine = 64, kPerVector = 16 / Bits, kPerLine = 2 * kPerVector;  // bytes, then inputs
  constexpr uint16_t kMask = (1 << Bits) - 1;
  const size_t width = x.width, sums_width = x.sums_width();
  const int group_size = m.group_size, blocks = group_size / x.kBlock;
  const int16_t* codes = &x.codes[row * width];
  const uint32_t* sums = &x.sums[row * sums_width];
  for (int r = 0; r < Rows; r++) out[r][0] = out[r][1] = Floats{};
  for (const int16_t* last = codes + width; codes < last; sums += blocks) {
    const Half* header = reinterpret_cast<const Half*>(w);
    __builtin_prefetch(w + ahead);
    w += kGroupHeader;
    Ints dots[Rows][2] = {};
    for (const int16_t* end = codes + group_size; codes < end; codes += kPerLine, w += kLine) {
      __builtin_prefetch(w + ahead);
#pragma GCC unroll 4
      for (int input = 0; input < kPerLine; input += 2) {
        const Words words = load<Words>(w + input / kPerVector * sizeof(Words));
        const int shift = input % kPerVector * Bits;
        Words low = words >> shift & kMask, high = words >> (shift + Bits);
        if (shift + 2 * Bits < 16) high &= kMask;
#pragma GCC unroll 8
        for (int r = 0; r < Rows; r++) {
          dots[r][0] += dot_pairs(low, codes + r * width + input);
          dots[r][1] += dot_pairs(high, codes + r * width + input);
          MTPLX_IN_REGISTER(dots[r][0]);
          MTPLX_IN_REGISTER(dots[r][1]);
        }
      }
    }
#pragma GCC unroll 8
    for (int r = 0; r < Rows; r++) {
      const Floats sum = splat(int32_t(sums[r * sums_width + blocks] - sums[r * sums_width]));
      for (int side : {0, 1}) {
        Floats scale = load_halves(header + side * kLanes), bias = load_halves(header + kPanel + side * kLanes);
        out[r][side] = fma(to_floats(dots[r][side]), scale, fma(bias, sum, out[r][side]));
      }
    }
  }
  for (int r = 0; r < Rows; r++) out[r][0] *= x.scales[row + r], out[r][1] *= x.scales[row + r];
}

// One panel of outputs for `count` (at most kBlockRows) rows from `row` on.
inline void multiply_panel(const Matrix& m, int panel, const Activations& x, int row, int count, PanelResult out) {
  for (int done = 0, tiles = ceil_div(count, kTileRows); done < count; tiles--) {
    int rows = ceil_div(count - done, tiles);
    // After the first tile this panel is in the CPU's cache, so later tiles prefetch the next panel.
    size_t ahead = done ? m.panel_bytes() : 2048;
    with_constant<kTileRows>(rows, [&]<int Rows>() {
      auto tile = m.bits == 8 ? multiply_tile<8, Rows> : multiply_tile<4, Rows>;
      tile(m, m.panel(panel), ahead, x, row + done, out + done);
    });
    done += rows;
  }
}

// Runs body(panel, row, count) over all panels and blocks of rows, in parallel.
template <class Body>
void for_panels(int panels, int rows, const Body& body) {
  pool().run(panels * ceil_div(rows, kBlockRows), [&](int first, int last) {
    for (int task = first; task < last; task++) {
      int row = task / panels * kBlockRows;
      body(task % panels, row, std::min(kBlockRows, rows - row));
    }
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
    auto write = [&](size_t bytes) {
      for (int r = 0; r < count; r++) {
        Floats sums[2] = {};
        if (residual) std::memcpy(sums, residual + at(r), bytes);
        for (int side : {0, 1}) sums[side] += result[r][side];
        std::memcpy(out + at(r), sums, bytes);
      }
    };
    columns == kPanel ? write(sizeof result[0]) : write(columns * sizeof(float));  // a constant size is inlined
  });
}

}  // namespace mtplx
