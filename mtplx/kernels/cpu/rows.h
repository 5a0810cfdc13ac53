// Operations on one row of any width, which stock MLX is slow at, and their gradients.
#pragma once

#include "simd.h"

namespace mtplx {

// Calls body(read, write) for each eight values of a row. Past its end, `read` gives `padding`.
template <class Body>
inline void for_lanes(int width, Body body, float padding = 0) {
  int i = 0;
  for (; i + kLanes <= width; i += kLanes) {
    body([&](const float* x) { return load<Floats>(x + i); }, [&](float* x, Floats v) { store(x + i, v); });
  }
  if (const size_t bytes = (width - i) * sizeof(float)) {
    auto read = [&](const float* x) {
      Floats v = splat(padding);
      std::memcpy(&v, x + i, bytes);
      return v;
    };
    body(read, [&](float* x, Floats v) { std::memcpy(x + i, &v, bytes); });
  }
}

inline float dot(const float* a, const float* b, int width) {
  Floats sums{};
  for_lanes(width, [&](auto read, auto) { sums = fma(read(a), read(b), sums); });
  return sum_lanes(sums);
}

inline void softmax(int width, float* out, const float* x) {
  Floats peaks = splat(-INFINITY), sums{};
  for_lanes(width, [&](auto read, auto) { peaks = max(peaks, read(x)); }, -INFINITY);
  const float peak = max_lanes(peaks);
  auto weigh = [&](auto read, auto write) {
    // Weights this small count for nothing, and would slow every later product as subnormals.
    Floats shifted = read(x) - peak, weights = shifted < -30.f ? Floats{} : exp(shifted);
    write(out, weights), sums += weights;
  };
  for_lanes(width, weigh, -INFINITY);
  const float inverse = 1 / sum_lanes(sums);
  for_lanes(width, [&](auto read, auto write) { write(out, read(out) * inverse); });
}

inline void softmax_gradient(int width, float* out, const float* y, const float* slope) {
  const float mean = dot(y, slope, width);
  for_lanes(width, [&](auto read, auto write) { write(out, read(y) * (read(slope) - mean)); });
}

inline void swiglu(int width, float* out, const float* gate, const float* up) {
  for_lanes(width, [&](auto read, auto write) { write(out, read(gate) * sigmoid(read(gate)) * read(up)); });
}

// With respect to the gate. For `up` it is swiglu(gate, slope).
inline void swiglu_gradient(int width, float* out, const float* gate, const float* up, const float* slope) {
  for_lanes(width, [&](auto read, auto write) {
    const Floats open = sigmoid(read(gate));
    write(out, read(slope) * read(up) * open * (1.f + read(gate) * (1.f - open)));
  });
}

// Of x / rms(x), which has no gain.
inline void norm_gradient(int width, float eps, float* out, const float* x, const float* slope) {
  const float variance = dot(x, x, width) / width + eps, inverse = 1 / std::sqrt(variance);
  const float along = dot(x, slope, width) / width / variance;
  for_lanes(width, [&](auto read, auto write) { write(out, (read(slope) - read(x) * along) * inverse); });
}

}  // namespace mtplx
