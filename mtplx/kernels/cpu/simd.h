// Eight-lane vectors. Only the four operations at the top differ by instruction set.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

#if !defined(MTPLX_PORTABLE) && defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define MTPLX_AVX2
#include <immintrin.h>
#elif !defined(MTPLX_PORTABLE) && defined(__aarch64__)
#define MTPLX_NEON
#include <arm_neon.h>
#endif

namespace mtplx {

constexpr int kLanes = 8;
using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));
using Words = uint16_t __attribute__((vector_size(32)));
using Half = uint16_t;  // IEEE binary16

template <class Vector>
inline Vector load(const void* from) {
  Vector v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

inline void store(float* to, Floats v) { std::memcpy(to, &v, sizeof v); }
inline Floats splat(float x) { return Floats{x, x, x, x, x, x, x, x}; }
inline Floats to_floats(Ints v) { return __builtin_convertvector(v, Floats); }

inline float from_half(Half h) {
  float magnitude = std::bit_cast<float>(uint32_t(h & 0x7fff) << 13) * 0x1p112f;
  return h & 0x8000 ? -magnitude : magnitude;
}

// Rounds to nearest, and saturates: a cache must never hold an infinity.
inline Half to_half(float x) {
  uint32_t bits = std::bit_cast<uint32_t>(std::min(65504.f, std::fabs(x)) * 0x1p-112f);
  return Half((bits + 0xfff + (bits >> 13 & 1)) >> 13 | (std::signbit(x) ? 0x8000 : 0));
}

// dot_pairs: lane i is w[2i] * pair[0] + w[2i + 1] * pair[1].
#if defined(MTPLX_AVX2)
constexpr const char* kInstructionSet = "avx2";
inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats load_halves(const Half* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
inline Ints dot_pairs(Words w, const int16_t* pair) {
  return Ints(_mm256_madd_epi16(__m256i(w), _mm256_set1_epi32(load<int32_t>(pair))));
}
inline void relax() { _mm_pause(); }
// Keeps a vector in a register. GCC would otherwise reload it at each use, or regroup sums until they spill.
#define MTPLX_IN_REGISTER(v) asm("" : "+x"(v))
#elif defined(MTPLX_NEON)
constexpr const char* kInstructionSet = "neon";
inline Floats fma(Floats a, Floats b, Floats c) {
  auto x = load<float32x4x2_t>(&a), y = load<float32x4x2_t>(&b), z = load<float32x4x2_t>(&c);
  for (int i : {0, 1}) z.val[i] = vfmaq_f32(z.val[i], x.val[i], y.val[i]);
  return load<Floats>(&z);
}
inline Floats load_halves(const Half* from) {
  auto h = load<float16x8_t>(from);
  float32x4x2_t out{{vcvt_f32_f16(vget_low_f16(h)), vcvt_high_f32_f16(h)}};
  return load<Floats>(&out);
}
inline Ints dot_pairs(Words w, const int16_t* pair) {
  auto halves = load<int16x8x2_t>(&w);
  int16x8_t x = vreinterpretq_s16_s32(vdupq_n_s32(load<int32_t>(pair)));
  int32x4x2_t out;
  for (int i : {0, 1}) {
    int16x8_t h = halves.val[i];
    out.val[i] = vpaddq_s32(vmull_s16(vget_low_s16(h), vget_low_s16(x)), vmull_high_s16(h, x));
  }
  return load<Ints>(&out);
}
inline void relax() { asm volatile("yield"); }
#else
constexpr const char* kInstructionSet = "portable";
inline Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
inline Floats load_halves(const Half* from) {
  Floats out{};
  for (int i = 0; i < kLanes; i++) out[i] = from_half(from[i]);
  return out;
}
inline Ints dot_pairs(Words w, const int16_t* pair) {
  Ints both = Ints(w);
  return (both << 16 >> 16) * pair[0] + (both >> 16) * pair[1];
}
inline void relax() {}
#endif

#ifndef MTPLX_IN_REGISTER
#define MTPLX_IN_REGISTER(v)
#endif

inline Floats max(Floats a, Floats b) { return a > b ? a : b; }

inline float sum_lanes(Floats v) {
  return ((v[0] + v[4]) + (v[1] + v[5])) + ((v[2] + v[6]) + (v[3] + v[7]));
}

inline float max_lanes(Floats v) {
  float best = v[0];
  for (int i = 1; i < kLanes; i++) best = std::max(best, v[i]);
  return best;
}

// Adding this leaves the nearest integer in a float's low bits.
constexpr float kRounder = 0x1.8p23f;

// e^x as 2^n * e^r, within 3e-7 relative; exactly zero below -87.
inline Floats exp(Floats x) {
  Floats clamped = -max(-max(x, splat(-87.f)), splat(-88.f));
  Floats shifted = fma(clamped, splat(1.44269504f), splat(kRounder));
  Floats n = shifted - kRounder;
  Floats r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), clamped));
  Floats series = splat(1.f / 720);
  for (float term : {1.f / 120, 1.f / 24, 1.f / 6, .5f, 1.f, 1.f}) series = fma(series, r, splat(term));
  Floats power = Floats(((Ints(shifted) + 127) & 0xff) << 23);
  return x < -87.f ? Floats{} : series * power;
}

inline Floats sigmoid(Floats x) { return 1.f / (1.f + exp(-x)); }

// Calls body.operator()<count>() so that loops over `count` unroll into registers.
template <int Most, class Body>
inline void with_constant(int count, Body&& body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, body);
  }
  body.template operator()<Most>();
}

inline int ceil_div(int a, int b) { return (a + b - 1) / b; }

}  // namespace mtplx
