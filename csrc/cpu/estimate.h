// Bounds on a sum of weights, for a fifth of the exact sum's work. They settle all but a few of the checks of
// top-p and XTC, and most rows of shortcuts.h.
#pragma once

#include "sums.h"

namespace rowseed::cpu {

struct Bounds {
  uint64_t low, high;
};

// An integer read as a float is a power of two, drawn with straight lines. Two of them, half a bit apart, have errors
// that nearly cancel. weight(gap) is at most kMostPerRough times their sum, and at least kLeastPerRough times it,
// less 1. tests/native/bounds.cpp checks that for every gap.
constexpr double kLeastPerRough = 0.5595, kMostPerRough = 0.5715;

ROWSEED_INLINE Floats rough_weight(Uints gaps) {
  const Uints bits = ((127u + 40u) * kUnitsPerBit - gaps) >> 1;
  return Floats(bits) + Floats(bits - (1u << 22));
}

struct RoughSum {
  const Softmax softmax;
  Floats lanes{};
  int blocks = 0;

  ROWSEED_INLINE void add(const Logits &logits) {
    Floats block = rough_weight(softmax.gap<Uints>(logits.part[0]));
    ROWSEED_UNROLL
    for (int p = 1; p < kParts; ++p)
      block += rough_weight(softmax.gap<Uints>(logits.part[p]));
    lanes += block;
    ++blocks;
  }

  ROWSEED_INLINE Bounds total() const {
    double sum = 0;
    for (int i = 0; i < kLanes; ++i)
      sum += lanes[i];
    // A term goes through at most blocks + kParts additions of positive floats, and each rounds by at most 2^-24 of
    // its result. Twice the sum of those covers their product, and the arithmetic here.
    const double rounding = (blocks + kParts) * 0x1p-23;
    const double low = sum * kLeastPerRough * (1 - rounding) - blocks * kBlock;
    return {uint64_t(std::max(low, 0.0)), uint64_t(sum * kMostPerRough * (1 + rounding))};
  }
};

// Bounds on the weight and on the moment. A token's moment is within 1 of its weight, before that is rounded down,
// times its gap in bits, which is at most 48. So the weight's bounds carry over, with 49 more for each token.
struct RoughSums {
  const Softmax softmax;
  RoughSum weights{softmax}, moments{softmax};

  ROWSEED_INLINE void add(const Logits &logits) {
    Floats weight{}, moment{};
    for (const Floats &part : logits.part) {
      const Uints gaps = softmax.gap<Uints>(part);
      const Floats rough = rough_weight(gaps);
      weight += rough, moment += rough * Lanes<Uints>::to_real(gaps);
    }
    weights.lanes += weight, moments.lanes += moment * (1.0f / kUnitsPerBit);
    ++weights.blocks, ++moments.blocks;
  }

  ROWSEED_INLINE std::pair<Bounds, Bounds> total() const {
    // The factor of two in RoughSum's rounding also covers the conversion and the product here.
    const Bounds moment = moments.total();
    const uint64_t slack = uint64_t(49 * kBlock) * moments.blocks;
    return {weights.total(), {moment.low - std::min(moment.low, slack), moment.high + slack}};
  }
};

// A bound on the weight of all live tokens, moved to where such a weight can be.
inline uint64_t possible_total(uint64_t bound) { return std::clamp(bound, uint64_t(1) << 40, uint64_t(1) << 62); }
inline int64_t log_total_of(uint64_t bound) { return Sums{0, possible_total(bound), 0}.log_total(); }

inline Bounds estimate_within(Row &row, const Softmax &softmax, Cut cut) {
  return sum_within<RoughSum>(row, softmax, cut);
}

// The weight of the blocks' maxima that are above the cut's logit.
inline Bounds weight_of_maxima(Row &row, const Softmax &softmax, Cut cut) {
  RoughSum sum{softmax};
  const Cut without_ties{cut.logit, -1};
  for (int tile = 0; tile < row.tiles; ++tile) {
    row.read_ahead(1);
    sum.add(without_ties.only_kept(row.maxima[tile], 0));
  }
  return sum.total();
}

// At most the prefix's weight, since each block's maximum above the cut's logit is a different token of the prefix. On
// real logits it is most of that weight, for a 32nd of the work.
inline uint64_t least_weight_within(Row &row, const Softmax &softmax, Cut cut) {
  return weight_of_maxima(row, softmax, cut).low;
}

// At least the row's weight, since no token outweighs its block's maximum.
inline uint64_t most_weight(Row &row, const Softmax &softmax) {
  return kBlock * weight_of_maxima(row, softmax, {-kInfinity}).high;
}

} // namespace rowseed::cpu
