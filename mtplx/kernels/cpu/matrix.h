// An affine-quantized weight matrix (weight = scale * code + bias), laid out for streaming.
//
// A panel holds 16 outputs, one group of inputs after another. Its codes come in runs of 32 bytes,
// where byte 2c + p serves output c at the p-th input of a pair. At 4 bits a run has two pairs, the
// first in the low nibbles and the second in the high ones.
//
// A core reads several places in memory at once faster than it reads one. So the cache lines of the
// codes are dealt in turn to four stripes. After the stripes comes a header for each group of each
// panel, with 16 scales and 16 biases (Half).
// A 4-bit matrix ends with a gain for each input, by which its weights are multiplied too.
#pragma once

#include <sys/mman.h>

#include <memory>
#include <new>
#include <numeric>
#include <stdexcept>
#include <vector>

#include "pool.h"

namespace mtplx {

constexpr int kPanel = 2 * kLanes;
constexpr int kRunBytes = 2 * kPanel, kStripes = 4;
constexpr int kMaxGroupSize = 128;
constexpr int kHeaderSize = 2 * kPanel;
// Scales and biases are multiplied by this when stored, to keep small ones out of Half's subnormal range.
constexpr float kScaleLift = 256.f;

using Memory = std::shared_ptr<uint8_t>;

// The base of objects that Python passes to a kernel. Without it, nanobind's shared_ptr would hold a
// Python reference, and MLX's thread would need the GIL to drop that. Taking the GIL there stalls
// every pass, and aborts the process at exit.
template <class T>
struct Shared : std::enable_shared_from_this<T> {
  Shared() {}  // public, so that a derived class can be an aggregate
};

// One block of zeroed memory for many matrices, so that it can use huge pages.
class Arena {
 public:
  const size_t size;

  explicit Arena(size_t size) : size(size) {
    void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) throw std::bad_alloc();
    madvise(start, size, MADV_HUGEPAGE);
    memory_ = Memory(static_cast<uint8_t*>(start), [size](uint8_t* start) { munmap(start, size); });
  }

  uint8_t* data() const { return memory_.get(); }

  Memory take(size_t bytes) {
    if (bytes > size - used_) throw std::invalid_argument("the arena is too small");
    used_ += bytes;
    return Memory(memory_, data() + used_ - bytes);
  }

 private:
  Memory memory_;
  size_t used_ = 0;
};

class Matrix : public Shared<Matrix> {
 public:
  const int outputs, inputs, bits, group_size;

  Matrix(int outputs, int inputs, int bits, int group_size)
      : outputs(outputs), inputs(inputs), bits(bits), group_size(group_size) {}

  // Allocates the matrix's memory, in `arena` or else in an arena of its own. Call it first.
  void place(Arena* arena = nullptr) { memory_ = arena ? arena->take(bytes()) : Arena(bytes()).take(bytes()); }

  int panels() const { return ceil_div(outputs, kPanel); }
  int groups() const { return inputs >> std::countr_zero(unsigned(group_size)); }  // each size is a power of two
  size_t bytes() const { return gains_start() + (bits == 4 ? inputs * sizeof(float) : 0); }
  float* gains() const { return bits == 4 ? reinterpret_cast<float*>(memory_.get() + gains_start()) : nullptr; }

  // The bytes that a group, a panel and the whole matrix have in one stripe.
  size_t group_bytes() const { return size_t(kPanel / kStripes) * group_size * bits / 8; }
  size_t panel_bytes() const { return size_t(kPanel / kStripes) * inputs * bits / 8; }
  size_t stripe_bytes() const { return panels() * panel_bytes(); }

  // Where a panel starts in the first stripe, and its first header.
  uint8_t* panel(int index) const { return memory_.get() + index * panel_bytes(); }
  Half* headers(int index) const {
    return reinterpret_cast<Half*>(memory_.get() + kStripes * stripe_bytes()) + size_t(index) * groups() * kHeaderSize;
  }

  // Fills the matrix from MLX's layout: codes [outputs, inputs] packed from the low bits up, and
  // scales and biases [outputs, groups].
  void repack(const uint8_t* codes, const float* scales, const float* biases) {
    if (gains()) std::fill_n(gains(), inputs, 1.f);
    fill([&](int output, int group, uint8_t* out) {
      size_t at = size_t(output) * groups() + group;
      const uint8_t* from = codes + at * group_size * bits / 8;
      for (int i = 0; i < group_size; i++) out[i] = bits == 8 ? from[i] : from[i / 2] >> i % 2 * 4 & 15;
      return Affine{to_half(scales[at] * kScaleLift), to_half(biases[at] * kScaleLift)};
    });
  }

  // Fills the matrix from floats [outputs, inputs]. Codes are chosen after the scale is rounded.
  void quantize(const float* weights) {
    const float max_code = (1 << bits) - 1;
    if (gains()) balance(weights);
    fill([&](int output, int group, uint8_t* out) {
      const float* w = weights + size_t(output) * inputs + group * group_size;
      float balanced[kMaxGroupSize];
      if (const float* gain = gains()) {
        for (int i = 0; i < group_size; i++) balanced[i] = w[i] / gain[group * group_size + i];
        w = balanced;
      }
      Floats high = load<Floats>(w), negated_low = -high;
      for (int i = kLanes; i < group_size; i += kLanes) {
        high = max(high, load<Floats>(w + i));
        negated_low = max(negated_low, -load<Floats>(w + i));
      }
      float low = -max_lanes(negated_low), step = (max_lanes(high) - low) / max_code;
      if (bits == 4 && step > 0) {
        // Make zero and the largest weight exactly representable. A least-squares fit has less
        // error in the weights, but more in the model's output.
        const float edge = max_lanes(high) > -low ? max_lanes(high) : low;
        step = std::fabs(edge) / std::round(std::fabs(edge) / step);
        low = edge > 0 ? edge - max_code * step : edge;
      }
      Affine affine{to_half(step * kScaleLift), to_half(low * kScaleLift)};
      float inverse = affine.scale ? kScaleLift / from_half(affine.scale) : 0;
      float bias = from_half(affine.bias) / kScaleLift;
      for (int i = 0; i < group_size; i++) out[i] = int(std::clamp((w[i] - bias) * inverse + .5f, 0.f, max_code));
      return affine;
    });
  }

  // Fills the matrix from the given rows of another.
  void gather(const Matrix& source, const int* rows) {
    if (gains()) std::copy_n(source.gains(), inputs, gains());
    fill([&](int output, int group, uint8_t* out) { return source.read(rows[output], group, out); });
  }

  void dequantize(int output, float* out) const {
    uint8_t codes[kMaxGroupSize];
    for (int group = 0; group < groups(); group++) {
      Affine affine = read(output, group, codes);
      float scale = from_half(affine.scale) / kScaleLift, bias = from_half(affine.bias) / kScaleLift;
      for (int i = 0; i < group_size; i++) out[group * group_size + i] = scale * codes[i] + bias;
    }
    for (int i = 0; gains() && i < inputs; i++) out[i] *= gains()[i];
  }

 private:
  struct Affine {
    Half scale, bias;
  };

  // Sets each input's gain to the relative size of its weights, so that all inputs use the 16 levels
  // equally well.
  void balance(const float* weights) {
    std::vector<double> squares(inputs);
    for (const float* w = weights; w < weights + size_t(outputs) * inputs; w += inputs) {
      for (int i = 0; i < inputs; i++) squares[i] += w[i] * w[i];
    }
    const double mean = std::reduce(squares.begin(), squares.end()) / inputs;
    for (int i = 0; i < inputs; i++) gains()[i] = mean > 0 ? std::sqrt(std::max(squares[i] / mean, 1e-4)) : 1;
  }

  size_t gains_start() const {
    return kStripes * stripe_bytes() + size_t(panels()) * groups() * kHeaderSize * sizeof(Half);
  }

  // An output's scale in a group. Its bias is kPanel further on.
  Half* scale_of(int output, int group) const { return headers(output / kPanel) + group * kHeaderSize + output % kPanel; }

  // Calls visit(byte, shift, input) for each of an output's codes in a group.
  void for_codes(int output, int group, const auto& visit) const {
    uint8_t* start = panel(output / kPanel) + group * group_bytes() + 2 * (output % kPanel);
    const size_t stripe = stripe_bytes();
    for (int run = 0, input = 0; input < group_size; run++) {
      const int line = run / 2;
      uint8_t* pair = start + line % kStripes * stripe + line / kStripes * kCacheLine + run % 2 * kRunBytes;
      for (int shift = 0; shift < 8; shift += bits, input += 2) {
        visit(pair[0], shift, input);
        visit(pair[1], shift, input + 1);
      }
    }
  }

  Affine read(int output, int group, uint8_t* codes) const {
    const int mask = (1 << bits) - 1;
    for_codes(output, group, [&](uint8_t byte, int shift, int input) { codes[input] = byte >> shift & mask; });
    const Half* scale = scale_of(output, group);
    return {scale[0], scale[kPanel]};
  }

  template <class Source>
  void fill(const Source& source) {
    pool().run(panels(), [&](int first, int last) {
      uint8_t codes[kMaxGroupSize];
      for (int output = first * kPanel; output < std::min(last * kPanel, outputs); output++) {
        for (int group = 0; group < groups(); group++) {
          const Affine affine = source(output, group, codes);
          Half* scale = scale_of(output, group);
          scale[0] = affine.scale, scale[kPanel] = affine.bias;
          for_codes(output, group, [&](uint8_t& byte, int shift, int input) { byte |= codes[input] << shift; });
        }
      }
    });
  }

  Memory memory_;
};

}  // namespace mtplx
