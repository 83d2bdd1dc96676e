// What differs between the host's compiler and nvcc. Build with float contraction off, and without fast-math.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define ROWSEED_INLINE __host__ __device__ __forceinline__
#else
#define ROWSEED_INLINE inline __attribute__((always_inline))
#endif

#ifdef __CUDA_ARCH__
#define ROWSEED_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__)
#define ROWSEED_UNROLL
#else
#define ROWSEED_UNROLL _Pragma("GCC unroll 16")
#endif

namespace rowseed {

template <class To, class From> ROWSEED_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

ROWSEED_INLINE int leading_zeros(uint64_t value) {
#ifdef __CUDA_ARCH__
  return __clzll(value);
#else
  return __builtin_clzll(value);
#endif
}

// The stream's 32-bit arithmetic is written for any `Word`: a uint32_t, or a vector of them that specialises this.
template <class Word> struct Lanes;

template <> struct Lanes<uint32_t> {
  using Real = float;
  static ROWSEED_INLINE uint32_t multiply_high(uint32_t a, uint32_t b) {
#ifdef __CUDA_ARCH__
    return __umulhi(a, b);
#else
    return uint32_t(uint64_t(a) * b >> 32);
#endif
  }
  static ROWSEED_INLINE uint32_t add_high(uint32_t sum, uint32_t a, uint32_t b) { return sum + multiply_high(a, b); }
  static ROWSEED_INLINE uint32_t multiply_low(uint32_t a, uint32_t b) { return a * b; }
  // These two are for values in [0, 2^31).
  static ROWSEED_INLINE float to_real(uint32_t value) { return float(int32_t(value)); }
  static ROWSEED_INLINE uint32_t truncate(float value) { return uint32_t(int32_t(value)); }
};

// With a NaN in `a`, both give `b`.
template <class T> ROWSEED_INLINE T lesser(T a, T b) { return a < b ? a : b; }
template <class T> ROWSEED_INLINE T greater(T a, T b) { return a > b ? a : b; }

// A scalar as itself, or in every lane of a vector.
template <class T, class Scalar> ROWSEED_INLINE T every(Scalar value) { return value - T{}; }

} // namespace rowseed
