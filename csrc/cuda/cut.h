// Cut: where each filter's prefix of the order ends. What a row keeps is decided in stream/filters.h.
//
// A floor on the weight becomes a key here, and a count or a budget in select.h. Often top-p's cut is not needed, only
// whether one token is before it. That is decided from estimates where their whole interval agrees.
#pragma once

#include "score.h"

namespace rowseed::cuda {

// What the caller needs of a draw, and what it already knows.
struct Wants {
  bool token, cut;
  bool values_counted; // whether values.h has exact counts of the row
  uint64_t live_total; // the weight of all live tokens at the row's scale, or 0 if it has not been summed
};

ROWSEED_DEVICE uint64_t total_weight(Key cut, Wants wants) {
  return wants.live_total && cut == kEveryLiveToken ? wants.live_total : weigh_tokens(row_softmax(), cut);
}

// `Softmax::cut_where`, by one warp with a probe in each lane. Its first probes are the floats around the logit of
// about the right `gap`, and most often settle it. Each later round leaves a 32nd of the range.
template <class Test> ROWSEED_DEVICE Key cut_where(Softmax softmax, float gap, Test passes) {
  uint32_t low = level_of(-kLargest);
  if (warp_index() == 0) {
    uint32_t high = level_of(softmax.max_logit), step = 1;
    uint32_t first = greater(level_of(softmax.max_logit - gap / softmax.scale) - kWarp / 2, low);
    for (; low < high; first = low, step = (high - low) / kWarp + 1) {
      const uint32_t failures = count_bits(ballot(!passes(logit_at(lesser(first + lane_index() * step, high)))));
      if (failures > 0)
        low = first + (failures - 1) * step + 1;
      if (failures < kWarp)
        high = lesser(high, first + failures * step);
    }
  }
  return key_of(logit_at(reduce_in_cta<Max>(low)), kLastId);
}

// The same as `Softmax::cut_at`.
ROWSEED_DEVICE Key weight_cut(uint64_t least) {
  if (least == 0)
    return kEveryLiveToken;
  const Softmax softmax = row_softmax();
  const float gap = float(int32_t((depth(least) - (uint64_t(22) << 40)) >> 16));
  return cut_where(softmax, gap, [&](float logit) { return softmax.weight(logit) >= least; });
}

enum Verdict { kKept, kDropped, kUnsure };

// Whether top-p keeps a token, given the cut that keeps those before it. Z is the weight that `total_cut` keeps, and
// `total` is what is known of it so far. Most tokens pass against the part of Z that the maxima show. One that is
// behind every part's maximum has hundreds of blocks before it, and seldom does: then one pass finds both weights.
ROWSEED_DEVICE Verdict check_top_p(Key earlier, Key total_cut, Interval &total) {
  const Settings &settings = shared().settings;
  const Four<float> four = four_parts();
  const float least = fminf(fminf(four.values[0], four.values[1]), fminf(four.values[2], four.values[3]));
  ROWSEED_ROLLED
  for (bool whole = !ballot(least <= logit_of(earlier));; whole = true) {
    const Estimate estimate = estimate_weights(earlier, total_cut, whole);
    const Interval before = around(estimate.kept);
    if (whole && total.high == 0)
      total = around(estimate.total);
    if (estimate.kept == 0 || before.high < top_p_budget(settings, greater(total.low, around(estimate.total).low))) {
      note(total.high ? kPassedOnTotal : kPassedOnMaxima);
      return kKept;
    }
    if (total.high)
      return before.low < top_p_budget(settings, total.high) ? kUnsure : kDropped;
  }
}

} // namespace rowseed::cuda
