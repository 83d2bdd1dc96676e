// The arithmetic of one row: its scale, heights, weights, filter thresholds and log-probabilities.
#pragma once

#include "fixed_point.h"
#include "order.h"

namespace rowseed {

enum FilterOrder : int64_t { kTopKFirst, kMinPFirst, kJoint };
enum Mode : int { kRaw, kScaled, kFiltered };

constexpr float kUnitsPerNat = 24204406.0f;
constexpr float kHeightLimit = 0x1p62f;

ROWSEED_INLINE int64_t height(float logit, float scale) {
  return int64_t(lesser(greater(logit * scale, -kHeightLimit), kHeightLimit));
}

struct Settings {
  uint64_t seed, offset;
  int64_t top_k, filter_order;
  float temperature, top_p, min_p;

  ROWSEED_INLINE bool valid() const {
    return temperature >= 0 && top_p >= 0 && min_p >= 0 && min_p <= 1 && filter_order >= 0 && filter_order <= kJoint;
  }
  ROWSEED_INLINE bool cold() const { return temperature < 1e-5f; }
  ROWSEED_INLINE float scale() const { return cold() ? kUnitsPerNat : kUnitsPerNat / lesser(temperature, 0x1p24f); }
  ROWSEED_INLINE float scale(Mode mode) const { return mode == kRaw ? kUnitsPerNat : scale(); }

  // `top` is the row's largest live logit.
  ROWSEED_INLINE bool greedy(float top) const {
    const float product = top * scale();
    return cold() || product >= kHeightLimit || product <= -kHeightLimit;
  }

  // The least weight that min-p keeps.
  ROWSEED_INLINE uint64_t min_p_weight() const {
    const uint64_t least = uint64_t(min_p * 0x1p40f);
    return least - (least >> 20);
  }

  // Top-p keeps the first token, and each one with less weight than this before it. Only for top_p < 1.
  ROWSEED_INLINE int64_t top_p_threshold(uint64_t total) const {
    return int64_t(total >> 20) * (int64_t(top_p * 0x1p20f) - 1);
  }
};

// Turns a row's logits into weights. A dead token weighs nothing.
struct Weigher {
  float top, scale;

  template <class Word = uint32_t> ROWSEED_INLINE Word gap(typename Lanes<Word>::Real logit) const {
    using Real = typename Lanes<Word>::Real;
    return Lanes<Word>::truncate(lesser((top - logit) * scale, every<Real>(float(kMaxGap))));
  }

  ROWSEED_INLINE uint64_t operator()(float logit) const { return weight(gap(logit)); }

  // The cut that keeps the tokens of at least this weight, which is at most 2^40. Weights never fall as logits rise.
  ROWSEED_INLINE Key cut_at(uint64_t least) const {
    if (least == 0)
      return kEveryLiveToken;
    uint32_t low = level_of(-kLargest), high = level_of(top);
    while (low < high) {
      const uint32_t middle = low + (high - low) / 2;
      if ((*this)(logit_at(middle)) >= least)
        high = middle;
      else
        low = middle + 1;
    }
    return key_of(logit_at(low), kLastId);
  }

  // Of a token that is part of `total`, the stream's Z.
  ROWSEED_INLINE float logprob(float logit, uint64_t total) const {
    const int64_t units = int64_t(lesser((top - logit) * scale, kHeightLimit));
    return float(-(units + int64_t(((uint64_t(22) << 40) - depth(total)) >> 16))) * 0x1.62e43p-25f;
  }
};

} // namespace rowseed
