// Activations, the sine and cosine, and norms.
//
// They are computed in float64 from additions, products, quotients and square roots, which IEEE 754 fixes, and rounded
// once to float32. A library's exp or sin would differ between builds, and between a vector's body and its tail.
// The loops are scalar, and the compiler vectorises them.
#pragma once

#include <cmath>

#include "parallel.h"
#include "vectors.h"

namespace rowseed::invariant {

// Adding this rounds to an integer, which is then in the low bits.
constexpr double kRounder = 0x1.8p52;

// The coefficients start with that of the highest power.
template <size_t n> ROWSEED_INLINE double polynomial(double x, const double (&coefficients)[n]) {
  double value = coefficients[0];
  ROWSEED_UNROLL_FULLY
  for (size_t i = 1; i < n; ++i)
    value = value * x + coefficients[i];
  return value;
}

// e^x - less, for `less` of 0 or 1, within 1e-9 of its size. x is clamped to [-700, 700], far past float32's range.
ROWSEED_INLINE double exponential(double x, double less = 0) {
  x = x < -700 ? -700 : x;
  x = x > 700 ? 700 : x;
  const double rounded = x * 1.4426950408889634 + kRounder, rest = x - (rounded - kRounder) * 0.6931471805599453;
  const double power = bit_cast<double>((bit_cast<uint64_t>(rounded) + 1023) << 52);
  constexpr double kTaylor[] = {1. / 40320, 1. / 5040, 1. / 720, 1. / 120, 1. / 24, 1. / 6, 1. / 2, 1};
  return power * (rest * polynomial(rest, kTaylor)) + (power - less);
}

ROWSEED_INLINE double hyperbolic_tangent(double x) {
  const double grown = exponential(2 * x, 1);
  return grown / (grown + 2);
}

// sin(x + shift * pi). Pi is in three parts, whose first two have exact products up to the limit. Past it, NaN.
ROWSEED_INLINE double sine(double x, double shift) {
  const double rounded = (x * 0.3183098861837907 + shift) + kRounder, turns = (rounded - kRounder) - shift;
  const double rest = ((x - turns * 0x1.921fb5p1) - turns * 0x1.110b46p-25) - turns * 0x1.1a62633145c07p-53;
  constexpr double kTaylor[] = {-1. / 1307674368000, 1. / 6227020800, -1. / 39916800, 1. / 362880,
                                -1. / 5040,          1. / 120,        -1. / 6,        1};
  const double value = rest * polynomial(rest * rest, kTaylor);
  const double with_sign = bit_cast<double>(bit_cast<uint64_t>(value) ^ bit_cast<uint64_t>(rounded) << 63);
  return std::fabs(x) <= 0x1p27 ? with_sign : NAN;
}

// The normal distribution function. The polynomial interpolates at Chebyshev's nodes, within 4e-10 for |x| up to 15.
ROWSEED_INLINE double normal_below(double x) {
  constexpr double kFit[] = {-0.007557265611314, 0.03743557092264,  -0.055293724178,  -0.007095246523886,
                             0.0682538747461,    -0.04661371102148, 0.08668269850842, 0.04648139230174,
                             0.08536783008351,   0.09280578940723,  0.0997998140159,  0.09973297728888};
  const double t = 4 / (4 + std::fabs(x)), tail = exponential(-0.5 * x * x) * t * polynomial(t, kFit);
  return x < 0 ? tail : 1 - tail;
}

// Widens each row of x into y, and calls change(row, count) on it there.
template <class Change> void by_rows(int threads, const Tensor &x, float *y, Change change) {
  for_each(threads, x.rows(), 16 * x.columns(), [&](int64_t n) {
    x.widen(x.row(n), 0, x.columns(), y + n * x.columns());
    change(y + n * x.columns(), x.columns());
  });
}

template <double (*function)(double)> void elementwise(int threads, const Tensor &x, float *y) {
  by_rows(threads, x, y, [](float *row, int64_t count) {
    for (int64_t i = 0; i < count; ++i)
      row[i] = float(function(row[i]));
  });
}

namespace function {
ROWSEED_INLINE double sin(double x) { return sine(x, 0); }
ROWSEED_INLINE double cos(double x) { return sine(x, 0.5); }
ROWSEED_INLINE double rsqrt(double x) { return 1 / std::sqrt(x); }
ROWSEED_INLINE double sigmoid(double x) { return 1 / (1 + exponential(-x)); }
ROWSEED_INLINE double silu(double x) { return x / (1 + exponential(-x)); }
ROWSEED_INLINE double gelu(double x) { return x * normal_below(x); }
ROWSEED_INLINE double gelu_tanh(double x) {
  return x / (1 + exponential(-1.5957691216057308 * (x + 0.044715 * x * x * x)));
}
} // namespace function

// The mean of term(i), for i below `count`. Term i joins float64 sum i % 8, and those are added from left to right.
template <class Term> ROWSEED_INLINE double mean_of(int64_t count, Term term) {
  double sums[8] = {}, total = 0;
  int64_t i = 0;
  for (; i + 8 <= count; i += 8)
    for (int lane = 0; lane < 8; ++lane)
      sums[lane] += term(i + lane);
  for (; i < count; ++i)
    sums[i % 8] += term(i);
  for (double sum : sums)
    total += sum;
  return total / double(count);
}

// y has one value for each row.
inline void mean(int threads, const Tensor &x, float *y) {
  for_each(threads, x.rows(), 4 * x.columns(), [&](int64_t n) {
    static thread_local Scratch scratch;
    float *row = scratch.floats(x.columns());
    x.widen(x.row(n), 0, x.columns(), row);
    y[n] = float(mean_of(x.columns(), [&](int64_t i) { return double(row[i]); }));
  });
}

// A layer norm if `centred`, and else an RMS norm. The weight and the bias may be None.
inline void norm(int threads, const Tensor &x, const Tensor &weight, const Tensor &bias, double epsilon, bool centred,
                 float *y) {
  const std::vector<float> weights = weight.widened(x.columns(), 1), biases = bias.widened(x.columns(), 0);
  by_rows(threads, x, y, [&](float *__restrict row, int64_t count) {
    const double centre = centred ? mean_of(count, [&](int64_t i) { return double(row[i]); }) : 0;
    const double variance = mean_of(count, [&](int64_t i) { return (row[i] - centre) * (row[i] - centre); });
    const double scale = function::rsqrt(variance + epsilon);
    const float *gain = weights.data(), *shift = biases.data();
    for (int64_t i = 0; i < count; ++i)
      row[i] = float((row[i] - centre) * scale * gain[i] + shift[i]);
  });
}

} // namespace rowseed::invariant
