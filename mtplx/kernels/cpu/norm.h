// RMS norms, and the normalised input that a block's projections share.
#pragma once

#include <span>

#include "matmul.h"

namespace mtplx {

using Weights = std::shared_ptr<Matrix>;

inline void rms_norm(const float* x, std::span<const float> gain, float eps, float* out) {
  const int width = gain.size();
  Floats squares{};
  for (int i = 0; i < width; i += kLanes) squares = fma(load<Floats>(x + i), load<Floats>(x + i), squares);
  float inverse = 1 / std::sqrt(sum_lanes(squares) / width + eps);
  for (int i = 0; i < width; i += kLanes) store(out + i, load<Floats>(x + i) * inverse * load<Floats>(&gain[i]));
}

// Grows a reused buffer to at least `size` values.
inline float* reserve(std::vector<float>& buffer, size_t size) {
  if (buffer.size() < size) buffer.resize(size);
  return buffer.data();
}

// out = residual + x times the matrix. With a gain, the product is normalised first, as in Gemma.
inline void add_projection(const Matrix& m, const Activations& x, std::span<const float> gain, float eps,
                           const float* residual, float* out) {
  if (gain.empty()) return matmul(m, x, out, residual);
  static thread_local std::vector<float> reused;
  const size_t width = m.outputs;
  float* product = reserve(reused, x.rows * width);
  matmul(m, x, product);
  for_rows(x.rows, [&](size_t row) {
    rms_norm(product + row * width, gain, eps, product + row * width);
    for (size_t i = row * width; i < (row + 1) * width; i++) out[i] = residual[i] + product[i];
  });
}

// Rows after an RMS norm, rounded for the matrices that read them.
class NormedInput {
 public:
  // x is [rows, width], where the width is the gain's.
  void set(const float* x, int rows, std::span<const float> gain, float eps,
           const std::vector<const Matrix*>& readers) {
    const size_t width = gain.size();
    float* normed = reserve(floats_, rows * width);
    readers_ = readers;
    if (own_.size() < readers.size()) own_.resize(readers.size());
    shared_.resize(rows, width);
    for (size_t i = 0; i < readers_.size(); i++) {
      if (readers_[i]->gains()) own_[i].resize(rows, width);
    }
    for_rows(rows, [&](size_t row) {
      rms_norm(x + row * width, gain, eps, normed + row * width);
      shared_.set_row(row, normed + row * width, nullptr);
      for (size_t i = 0; i < readers_.size(); i++) {
        if (const float* gains = readers_[i]->gains()) own_[i].set_row(row, normed + row * width, gains);
      }
    });
  }

  // The input of the reader at this index.
  const Activations& of(int reader) const { return readers_[reader]->gains() ? own_[reader] : shared_; }

  // Multiplies by all readers as one job, in which each has a stretch of the panels. Calls
  // write(reader, panel, row, count, result) for each panel and block of rows.
  template <class Write>
  void project(const Write& write) const {
    int panels = 0;
    for (const Matrix* m : readers_) panels += m->panels();
    for_panels(panels, shared_.rows, [&](int panel, int row, int count) {
      int reader = 0;
      while (panel >= readers_[reader]->panels()) panel -= readers_[reader++]->panels();
      PanelResult result;
      multiply_panel(*readers_[reader], panel, of(reader), row, count, result);
      write(reader, panel, row, count, result);
    });
  }

  const float* floats() const { return floats_.data(); }

 private:
  std::vector<const Matrix*> readers_;
  std::vector<float> floats_;
  Activations shared_;
  std::vector<Activations> own_;  // a matrix with gains needs the rows multiplied by them
};

}  // namespace mtplx
