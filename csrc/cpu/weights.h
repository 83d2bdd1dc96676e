// The exact weights of several vectors of logits.
#pragma once

#include <array>

#include "../stream/softmax.h"
#include "block.h"

namespace rowseed::cpu {

// It is stream/fixed_point.h's arithmetic in fewer instructions, which tests/native/bounds.cpp checks for every gap.
// Lane i of part p has its weight in lane i / 2 of the vector 2 * p + i % 2. With `moments`, as many vectors follow
// that hold those. The vectors take each step together, as a processor overlaps only chains that are near.
template <int parts, bool moments = false>
ROWSEED_INLINE auto weights_of(const Softmax &softmax, const Floats *logits) {
  constexpr uint32_t kTerms[] = {ROWSEED_POWER_COEFFICIENTS};
  // The last product has the mantissa in its high word. Moved to this byte, that takes one shift to become the weight,
  // and the same shift serves the moment. Without moments it stays put, and gaps end where a shift would pass 63.
  constexpr int kByte = moments ? 3 : 4;
  constexpr uint32_t kMoreShift = 8 * kByte - 10, kMostGap = std::min(kMaxGap, (63 - kMoreShift) * kUnitsPerBit);
  static_assert(kMostGap > 40 * kUnitsPerBit && (!moments || (kMoreShift == kMomentShift && kMostGap == kMaxGap)));

  Uints rises[parts]; // minus the gaps: their low three bytes are power_fraction's
  std::array<Longs, (moments ? 4 : 2) * parts> values{};
  ROWSEED_UNROLL
  for (int p = 0; p < parts; ++p)
    rises[p] = Lanes<Uints>::truncate(
        greater((logits[p] - softmax.max_logit) * softmax.scale, every<Floats>(-float(kMostGap))));
  const auto fractions = [&](int i) ROWSEED_LAMBDA {
    return i % 2 ? move_bytes<4, 3, 1>(Longs(rises[i / 2])) : move_bytes<0, 3, 1>(Longs(rises[i / 2]));
  };
  ROWSEED_UNROLL
  for (int term = std::size(kTerms) - 1; term > 0; --term) {
    ROWSEED_UNROLL
    for (int i = 0; i < 2 * parts; ++i) {
      const Longs sum = every<Longs>(kTerms[term]);
      values[i] = term + 1 == std::size(kTerms) ? sum : Lanes<Longs>::add_high(sum, values[i], fractions(i));
    }
  }
  ROWSEED_UNROLL
  for (int i = 0; i < 2 * parts; ++i) {
    const Longs product = multiply_words(values[i], fractions(i)) + (uint64_t(kTerms[0]) << 32);
    const Longs rounded_up = Longs((kMoreShift + 1) * kUnitsPerBit - 1 - rises[i / 2]);
    const Longs shifts = i % 2 ? move_bytes<7, 1, 0>(rounded_up) : move_bytes<3, 1, 0>(rounded_up);
    values[i] = move_bytes<4, 4, kByte>(product) >> shifts;
    if constexpr (moments)
      values[2 * parts + i] = multiply_words(product >> 32, Longs(0u - rises[i / 2]) >> i % 2 * 32) >> shifts;
  }
  return values;
}

// Of a block's logits, by their places.
struct BlockWeights {
  Block<std::array<Longs, 2>> parts;

  ROWSEED_INLINE BlockWeights(const Softmax &softmax, const Logits &logits)
      : parts(by_part([&](int p) ROWSEED_LAMBDA { return weights_of<1>(softmax, logits.part + p); })) {}

  ROWSEED_INLINE uint64_t operator[](unsigned i) const { return parts.part[i / kLanes][i % 2][i % kLanes / 2]; }
};

} // namespace rowseed::cpu
