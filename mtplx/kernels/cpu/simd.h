// Vector operations, and the only file that depends on the instruction set.
//
// Most code uses vectors of eight lanes on every machine, so that it adds floats in the same order.
// Integer dot products are exact in any order, so they use the widest instructions that there are.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>

#if !defined(MTPLX_PORTABLE) && defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define MTPLX_AVX2
#include <immintrin.h>
#if defined(__AVX512F__) && defined(__AVX512BW__)
#define MTPLX_AVX512
#endif
#elif !defined(MTPLX_PORTABLE) && defined(__aarch64__)
#define MTPLX_NEON
#include <arm_neon.h>
#if defined(__ARM_FEATURE_DOTPROD)
#define MTPLX_BYTE_DOTS
#endif
#endif

namespace mtplx {

constexpr int kLanes = 8;
constexpr int kCacheLine = 64;  // bytes
using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));
using Half = uint16_t;  // IEEE binary16
using Halves = Half __attribute__((vector_size(16)));

template <class Vector>
inline Vector load(const void* from) {
  Vector v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class Vector>
inline void store(void* to, Vector v) {
  std::memcpy(to, &v, sizeof v);
}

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

// The same for each lane.
inline Halves to_halves(Floats x) {
  const Floats magnitude = Floats(Ints(x) & 0x7fffffff);
  const Ints bits = Ints((magnitude < 65504.f ? magnitude : splat(65504.f)) * 0x1p-112f);
  return __builtin_convertvector((bits + 0xfff + (bits >> 13 & 1)) >> 13 | (Ints(x) >> 16 & 0x8000), Halves);
}

#if defined(MTPLX_AVX2)
constexpr const char* kInstructionSet = "avx2";
inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats load_halves(const Half* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
inline void relax() { _mm_pause(); }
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
inline void relax() { asm volatile("yield"); }
#else
constexpr const char* kInstructionSet = "portable";
inline Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
inline Floats load_halves(const Half* from) {
  Floats out{};
  for (int i = 0; i < kLanes; i++) out[i] = from_half(from[i]);
  return out;
}
inline void relax() {}
#endif

// A streaming copy writes to memory without first reading what it overwrites. A thread must call
// finish_streaming before another may read the copy.
#if defined(MTPLX_AVX2)
inline void copy_streaming(const float* from, size_t count, float* to) {
  auto copy_one = [&](size_t i) { _mm_stream_si32(reinterpret_cast<int*>(to + i), load<int>(from + i)); };
  size_t i = 0;
  for (; i < count && reinterpret_cast<uintptr_t>(to + i) % sizeof(Floats); i++) copy_one(i);
  for (; i + kLanes <= count; i += kLanes) _mm256_stream_ps(to + i, load<Floats>(from + i));
  for (; i < count; i++) copy_one(i);
}
inline void finish_streaming() { _mm_sfence(); }
#else
inline void copy_streaming(const float* from, size_t count, float* to) { std::copy_n(from, count, to); }
inline void finish_streaming() {}
#endif

// Vectors as wide as the machine's registers, for dot products and the scaling of their sums.
namespace wide {

// kAccumulators is the number of sums that a loop can keep in registers beside its operands.
#if defined(MTPLX_AVX512)
constexpr int kLanes = 16, kAccumulators = 17;
#elif defined(MTPLX_NEON)
constexpr int kLanes = 4, kAccumulators = 24;
#else
constexpr int kLanes = 8, kAccumulators = 12;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = int16_t __attribute__((vector_size(4 * kLanes)));

inline Floats to_floats(Ints v) { return __builtin_convertvector(v, Floats); }
inline Floats splat(float x) { return x - Floats{}; }
inline Ints splat_four_bytes(const void* from) { return load<int32_t>(from) - Ints{}; }

// Has `v` computed here, in a register. A compiler would otherwise regroup sums, or move loads ahead,
// until they no longer fit in the registers.
inline Ints pinned(Ints v) {
#if defined(MTPLX_NEON)
  asm volatile("" : "+w"(v));
#elif defined(MTPLX_AVX2) && !defined(MTPLX_EMULATED)
  asm volatile("" : "+v"(v));
#endif
  return v;
}

// load_bytes widens unsigned bytes to words.
// add_dot_pairs adds a[2i] * b[2i] + a[2i + 1] * b[2i + 1] to lane i.
#if defined(MTPLX_AVX512)
inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Floats load_halves(const Half* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
inline Words load_bytes(const uint8_t* from) { return Words(_mm512_cvtepu8_epi16(load<__m256i>(from))); }
#if defined(__AVX512VNNI__)
constexpr const char* kDotProducts = "avx512-vnni";
inline Ints add_dot_pairs(Ints sums, Words a, Words b) {
  return Ints(_mm512_dpwssd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
}
#else
constexpr const char* kDotProducts = "avx512";
inline Ints add_dot_pairs(Ints sums, Words a, Words b) {
  return sums + Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
}
#endif

#elif defined(MTPLX_AVX2)
using mtplx::fma, mtplx::load_halves;
inline Words load_bytes(const uint8_t* from) { return Words(_mm256_cvtepu8_epi16(load<__m128i>(from))); }
#if defined(__AVXVNNI__)
constexpr const char* kDotProducts = "avx-vnni";
inline Ints add_dot_pairs(Ints sums, Words a, Words b) {
  return Ints(_mm256_dpwssd_avx_epi32(__m256i(sums), __m256i(a), __m256i(b)));
}
#else
constexpr const char* kDotProducts = "avx2";
#define MTPLX_TWO_REGISTER_DOTS
// This form takes two registers at once, because Zen 3 is about 7% faster when both products come before
// both additions. With intrinsics, GCC would also copy each sum to another register.
inline void add_dot_pairs(Ints& sums0, Ints& sums1, Words a0, Words a1, Words b) {
  Ints new0 = sums0, new1 = sums1, products;  // without these copies, GCC keeps the caller's sums in memory
  asm volatile("vpmaddwd %3, %4, %2; vpmaddwd %3, %5, %3; vpaddd %2, %0, %0; vpaddd %3, %1, %1"
               : "+x"(new0), "+x"(new1), "=&x"(products), "+&x"(b)
               : "x"(a0), "x"(a1));
  sums0 = new0, sums1 = new1;
}
#endif

#elif defined(MTPLX_NEON)
inline Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline Floats load_halves(const Half* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
inline Words load_bytes(const uint8_t* from) { return Words(vmovl_u8(vld1_u8(from))); }
inline Ints add_dot_pairs(Ints sums, Words a, Words b) {
  return sums + vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
}
#if defined(MTPLX_BYTE_DOTS)
constexpr const char* kDotProducts = "neon-dotprod";
using Bytes = uint8x16_t;
// Alternates the pairs of bytes of `a` and `b`, from the first or the second half of each.
inline Bytes zip_pairs(Bytes a, Bytes b, int half) {
  return Bytes(half ? vzip2q_s16(Words(a), Words(b)) : vzip1q_s16(Words(a), Words(b)));
}
// Adds the products of bytes 4i to 4i + 3 to lane i.
template <bool Signed>
inline Ints add_dot_quads(Ints sums, Bytes a, Bytes b) {
  if (Signed) return vdotq_s32(sums, int8x16_t(a), int8x16_t(b));
  return Ints(vdotq_u32(uint32x4_t(sums), a, b));
}
#else
constexpr const char* kDotProducts = "neon";
#endif

#else
constexpr const char* kDotProducts = "portable";
using mtplx::fma, mtplx::load_halves;
inline Words load_bytes(const uint8_t* from) {
  using Bytes = uint8_t __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(load<Bytes>(from), Words);
}
inline Ints add_dot_pairs(Ints sums, Words a, Words b) {
  return sums + (Ints(a) << 16 >> 16) * (Ints(b) << 16 >> 16) + (Ints(a) >> 16) * (Ints(b) >> 16);
}
#endif

}  // namespace wide

inline Floats max(Floats a, Floats b) { return a > b ? a : b; }

inline float sum_lanes(Floats v) {
  using Quad = float __attribute__((vector_size(16)));
  const Quad folded = Quad{v[0], v[1], v[2], v[3]} + Quad{v[4], v[5], v[6], v[7]};
  const Quad pairs = folded + Quad{folded[1], folded[0], folded[3], folded[2]};
  return pairs[0] + pairs[2];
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

// Inlines a function and what it calls. Clang flattens only one level, so each level of a loop needs this.
#define MTPLX_FLATTEN [[gnu::always_inline, gnu::flatten]]

// Calls body(0) to body(Count - 1) with no loop, so that the arrays that it indexes can be registers.
template <int Count, class Body>
MTPLX_FLATTEN inline void unrolled(Body&& body) {
  if constexpr (Count > 1) unrolled<Count - 1>(body);
  body(Count - 1);
}

inline int ceil_div(int a, int b) { return (a + b - 1) / b; }

}  // namespace mtplx
