// Vectors of floats, and tensors that are read into them. No other file here names an instruction.
//
// A vector's width changes no result: a lane does the IEEE operations of a scalar, and the kernels fix their order.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#if defined(__AVX2__)
// GCC 12 warns about the undefined vectors inside its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "../array.h"

#if defined(__AVX512F__)
#define ROWSEED_WIDTH 16
#define ROWSEED_AVX(name) _mm512_##name
#elif defined(__AVX2__)
#define ROWSEED_WIDTH 8
#define ROWSEED_AVX(name) _mm256_##name
#elif !defined(ROWSEED_WIDTH) // a test gives the portable build the width of a processor that it lacks
#define ROWSEED_WIDTH 4
#endif

#define ROWSEED_UNROLL_FULLY _Pragma("GCC unroll 32")

namespace rowseed::invariant {

constexpr int kWidth = ROWSEED_WIDTH;
using Floats = float __attribute__((vector_size(4 * kWidth)));
using Words = uint32_t __attribute__((vector_size(4 * kWidth)));

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int bytes_of(Dtype dtype) { return dtype == kFloat32 ? 4 : 2; }

// a * b + c, rounded once.
ROWSEED_INLINE Floats fused(Floats a, Floats b, Floats c) {
#if defined(ROWSEED_AVX)
  return ROWSEED_AVX(fmadd_ps)(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  for (int lane = 0; lane < kWidth; ++lane)
    c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  return c;
#endif
}

template <Dtype dtype> ROWSEED_INLINE float load_one(const char *at) {
  if constexpr (dtype == kFloat32)
    return Array::load<float>(at);
  const uint32_t bits = Array::load<uint16_t>(at);
  return dtype == kBfloat16 ? from_bfloat16(bits) : from_float16(bits);
}

template <Dtype dtype> ROWSEED_INLINE Floats load(const char *at) {
  Floats values;
  if constexpr (dtype == kFloat32) {
    memcpy(&values, at, sizeof values);
  } else {
#if defined(ROWSEED_AVX)
    long long __attribute__((vector_size(2 * kWidth))) halves;
    memcpy(&halves, at, sizeof halves);
    values =
        dtype == kFloat16 ? ROWSEED_AVX(cvtph_ps)(halves) : Floats(Words(ROWSEED_AVX(cvtepu16_epi32)(halves)) << 16);
#else
    for (int lane = 0; lane < kWidth; ++lane)
      values[lane] = load_one<dtype>(at + 2 * lane);
#endif
  }
  return values;
}

// Calls visit(dtype) with the dtype as a constant.
template <class Visit> ROWSEED_INLINE void with_dtype(Dtype dtype, Visit visit) {
  if (dtype == kFloat32)
    visit(std::integral_constant<Dtype, kFloat32>());
  else if (dtype == kBfloat16)
    visit(std::integral_constant<Dtype, kBfloat16>());
  else
    visit(std::integral_constant<Dtype, kFloat16>());
}

// A tensor of float32, bfloat16 or float16, or a boolean mask. One of fewer than four axes has leading ones of size 1.
struct Tensor {
  char *data = nullptr; // null for None
  Dtype dtype = kFloat32;
  int64_t size[4] = {1, 1, 1, 1}, stride[4] = {}; // strides are in bytes

  int64_t rows() const { return size[0] * size[1] * size[2]; }
  int64_t columns() const { return size[3]; }
  const char *row(int64_t i, int64_t j, int64_t k) const {
    return data + i * stride[0] + j * stride[1] + k * stride[2];
  }
  const char *row(int64_t n) const {
    return n < size[2] ? row(0, 0, n) : row(n / size[2] / size[1], n / size[2] % size[1], n % size[2]);
  }

  // Writes `count` columns of a row, from `first` on, as floats.
  [[gnu::noinline]] void widen(const char *row, int64_t first, int64_t count, float *to) const {
    const int64_t step = stride[3];
    with_dtype(dtype, [=](auto type) {
      int64_t i = 0;
      for (; step == bytes_of(type) && i + kWidth <= count; i += kWidth) {
        const Floats values = load<type>(row + (first + i) * bytes_of(type));
        memcpy(to + i, &values, sizeof values);
      }
      for (; i < count; ++i)
        to[i] = load_one<type>(row + (first + i) * step);
    });
  }

  // The first row, as `count` floats. For None, each is `otherwise`.
  [[gnu::noinline]] std::vector<float> widened(int64_t count, float otherwise) const {
    std::vector<float> values(count, otherwise);
    if (data)
      widen(data, 0, count, values.data());
    return values;
  }
};

// Aligned memory that only grows, and whose contents do not last.
class Scratch {
public:
  [[gnu::noinline]] Floats *vectors(int64_t count) {
    if (count > int64_t(lines_.size()) * kPerLine)
      lines_.resize(ceil_div(count, kPerLine));
    return reinterpret_cast<Floats *>(lines_.data());
  }
  float *floats(int64_t count) { return reinterpret_cast<float *>(vectors(ceil_div(count, kWidth))); }

private:
  static constexpr int kPerLine = 64 / sizeof(Floats);
  struct alignas(64) Line {
    Floats vectors[kPerLine];
  };
  std::vector<Line> lines_;
};

} // namespace rowseed::invariant
