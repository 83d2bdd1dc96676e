// The vectors of the instruction set that this file is compiled for. No other file names an instruction.
#pragma once

#include <algorithm>
#include <array>
#include <utility>

#if defined(__SSE2__)
// GCC 12 warns about the undefined vectors inside its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__ARM_NEON)
#include <arm_neon.h>
#endif

#include "../array.h"

#if defined(__AVX512F__)
#define ROWSEED_LANES 16
#define ROWSEED_X86(name) _mm512_##name
#elif defined(__AVX2__)
#define ROWSEED_LANES 8
#define ROWSEED_X86(name) _mm256_##name
#else
#define ROWSEED_LANES 4
#if defined(__SSE2__)
#define ROWSEED_X86(name) _mm_##name
#endif
#endif

#define ROWSEED_LAMBDA __attribute__((always_inline))

namespace rowseed {
namespace cpu {

constexpr int kLanes = ROWSEED_LANES;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Uints = uint32_t __attribute__((vector_size(4 * kLanes)));
using Longs = uint64_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Register = long long __attribute__((vector_size(4 * kLanes))); // what integer intrinsics take

template <class Vector, class Lane, size_t... i> ROWSEED_INLINE Vector by_lane(Lane lane, std::index_sequence<i...>) {
  return Vector{lane(uint32_t(i))...};
}

// The vector whose lane i is lane(i).
template <class Vector, class Lane> ROWSEED_INLINE Vector by_lane(Lane lane) {
  return by_lane<Vector>(lane, std::make_index_sequence<sizeof(Vector) / sizeof(Vector{}[0])>());
}

template <uint32_t (*source)(uint32_t), class Vector, size_t... i>
ROWSEED_INLINE Vector shuffle(Vector a, Vector b, std::index_sequence<i...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, source(i)...);
#else
  return __builtin_shuffle(a, b, Uints{source(i)...});
#endif
}

// Lane i is lane source(i) of a followed by b.
template <uint32_t (*source)(uint32_t), class Vector> ROWSEED_INLINE Vector shuffle(Vector a, Vector b) {
  return shuffle<source>(a, b, std::make_index_sequence<kLanes>());
}

// The products of each lane's low 32 bits.
ROWSEED_INLINE Longs multiply_words(Longs a, Longs b) {
#if defined(ROWSEED_X86)
  return Longs(ROWSEED_X86(mul_epu32)(Register(a), Register(b)));
#elif defined(__ARM_NEON)
  return Longs(vmull_u32(vmovn_u64(uint64x2_t(a)), vmovn_u64(uint64x2_t(b))));
#else
  return (a & 0xFFFFFFFF) * (b & 0xFFFFFFFF);
#endif
}

// In each lane, `count` bytes go from the place `from` to the place `to`, and the other bytes become 0.
template <int from, int count, int to> ROWSEED_INLINE Longs move_bytes(Longs lanes) {
  constexpr uint64_t kMoved = ((uint64_t(1) << 8 * count) - 1) << 8 * to;
#if defined(__AVX2__)
  // A byte's source counts within a pair of lanes, and one with its top bit set gives 0.
  const Longs places =
      by_lane<Longs>([](uint32_t i) { return uint64_t(i % 2 ? 0x0F0E0D0C0B0A0908 : 0x0706050403020100); });
  if constexpr (from != to)
    return Longs(ROWSEED_X86(shuffle_epi8)(Register(lanes), Register(places >> 8 * from << 8 * to | ~kMoved)));
#endif
  return lanes >> 8 * std::max(from - to, 0) << 8 * std::max(to - from, 0) & kMoved;
}

// Comparisons give one bit a lane.
#if defined(__AVX512F__)
ROWSEED_INLINE uint32_t above(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }
ROWSEED_INLINE uint32_t at_least(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ); }
ROWSEED_INLINE uint32_t at_least(Ints a, Ints b) { return _mm512_cmpge_epi32_mask(Register(a), Register(b)); }
ROWSEED_INLINE uint32_t at_least(Uints a, Uints b) { return _mm512_cmpge_epu32_mask(Register(a), Register(b)); }

template <class Vector> ROWSEED_INLINE Vector select(uint32_t bits, Vector set, Vector clear) {
  return Vector(_mm512_mask_blend_ps(__mmask16(bits), Floats(clear), Floats(set)));
}
#else
ROWSEED_INLINE Uints lane_bits() {
  return by_lane<Uints>([](uint32_t i) { return 1u << i; });
}

ROWSEED_INLINE uint32_t bits_of(Ints flags) {
#if defined(ROWSEED_X86)
  return ROWSEED_X86(movemask_ps)(Floats(flags));
#else
  const Uints bits = Uints(flags) & lane_bits();
  return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

ROWSEED_INLINE uint32_t above(Floats a, Floats b) { return bits_of(a > b); }
template <class Vector> ROWSEED_INLINE uint32_t at_least(Vector a, Vector b) { return bits_of(a >= b); }

template <class Vector> ROWSEED_INLINE Vector select(uint32_t bits, Vector set, Vector clear) {
  return (lane_bits() & bits) == lane_bits() ? set : clear;
}
#endif

// The lanes whose bits are set, in their order, and then anything.
ROWSEED_INLINE Floats to_front(uint32_t bits, Floats values) {
#if defined(__AVX512F__)
  return _mm512_maskz_compress_ps(__mmask16(bits), values);
#elif defined(__AVX2__)
  static constexpr auto kSources = [] { // four bits for each lane
    std::array<uint32_t, 1 << kLanes> sources{};
    for (uint32_t set = 1; set < sources.size(); ++set)
      sources[set] = sources[set & (set - 1)] << 4 | __builtin_ctz(set);
    return sources;
  }();
  const Uints sources = every<Uints>(kSources[bits]) >> by_lane<Uints>([](uint32_t i) { return 4 * i; });
  return _mm256_permutevar8x32_ps(values, Register(sources));
#else
  Floats front = values;
  for (int i = 0, count = 0; i < kLanes; count += bits >> i++ & 1)
    front[count] = values[i];
  return front;
#endif
}

ROWSEED_INLINE Uints widen(Halves halves) {
#if defined(__AVX512F__)
  return Uints(_mm512_cvtepu16_epi32(__m256i(halves)));
#elif defined(__AVX2__)
  return Uints(_mm256_cvtepu16_epi32(__m128i(halves)));
#else
  return __builtin_convertvector(halves, Uints);
#endif
}

} // namespace cpu

#if defined(ROWSEED_X86)
template <> ROWSEED_INLINE cpu::Floats lesser(cpu::Floats a, cpu::Floats b) { return ROWSEED_X86(min_ps)(a, b); }
template <> ROWSEED_INLINE cpu::Floats greater(cpu::Floats a, cpu::Floats b) { return ROWSEED_X86(max_ps)(a, b); }
#endif

// Words in the low halves of 64-bit lanes, where a product needs no shuffle. The high halves may hold anything.
template <> struct Lanes<cpu::Longs> {
  using Longs = cpu::Longs;
  static ROWSEED_INLINE Longs multiply_low(Longs a, Longs b) { return cpu::multiply_words(a, b); }
  static ROWSEED_INLINE Longs multiply_high(Longs a, Longs b) { return cpu::multiply_words(a, b) >> 32; }

  // `a` is below 2^32.
  static ROWSEED_INLINE Longs add_high(Longs sum, Longs a, Longs b) {
#if defined(__AVX512IFMA__) && defined(__AVX512F__)
    return Longs(_mm512_madd52hi_epu64(cpu::Register(sum), cpu::Register(a), cpu::Register(b << 20)));
#else
    return sum + multiply_high(a, b);
#endif
  }
};

template <> struct Lanes<cpu::Uints> {
  using Real = cpu::Floats;
  using Uints = cpu::Uints;
  using Longs = cpu::Longs;

  static ROWSEED_INLINE Uints add_high(Uints sum, Uints a, Uints b) {
    const Longs even = cpu::multiply_words(Longs(a), Longs(b));
    const Longs odd = cpu::multiply_words(Longs(a) >> 32, Longs(b) >> 32);
    return sum + Uints(even >> 32 | (odd & 0xFFFFFFFF00000000));
  }
  static ROWSEED_INLINE Real to_real(Uints value) { return __builtin_convertvector(cpu::Ints(value), Real); }
  static ROWSEED_INLINE Uints truncate(Real value) { return Uints(__builtin_convertvector(value, cpu::Ints)); }
};

namespace cpu {

ROWSEED_INLINE Floats widen_float16(Halves halves) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(__m256i(halves));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(__m128i(halves));
#elif defined(__aarch64__)
  return Floats(vcvt_f32_f16(float16x4_t(halves)));
#else
  return from_float16(widen(halves));
#endif
}

// These two round to nearest even.
ROWSEED_INLINE Halves narrow_float16(Floats values) {
#if defined(__AVX2__)
  return Halves(ROWSEED_X86(cvtps_ph)(values, _MM_FROUND_TO_NEAREST_INT));
#else
  const Uints size = Uints(values) & 0x7FFFFFFFu;
  const Uints subnormal = Uints(Floats(size) + 0.5f) - 0x3F000000u; // the sum's last bit is worth 2^-24
  const Uints normal = lesser((size - (112u << 23) + 0xFFFu + (size >> 13 & 1u)) >> 13, every<Uints>(0x7C00u));
  const Uints bits = size > 0x7F800000u ? every<Uints>(0x7E00u) : size < (113u << 23) ? subnormal : normal;
  return __builtin_convertvector(bits | (Uints(values) >> 16 & 0x8000u), Halves);
#endif
}

ROWSEED_INLINE Halves narrow_bfloat16(Floats values) {
  const Uints rounded = (Uints(values) + 0x7FFFu + (Uints(values) >> 16 & 1u)) >> 16;
  return __builtin_convertvector(values == values ? rounded : every<Uints>(0x7FC0u), Halves);
}

} // namespace cpu
} // namespace rowseed
