// Narrow: the passes that the filters of stream/narrowings.h ask for.
//
// While the scan's counts of the row's values stand, every sum comes from them, and no logit is read again. They stand
// until a block is queued, which overwrites them, or the view changes.
#pragma once

#include "cut.h"

namespace rowseed::cuda {

// Calls `use(logit, times)` on this thread's share of the live tokens that `cut` keeps. If `counted`, it may also get
// tokens after the cut, and the values are those of `for_each_value`.
template <class Use> ROWSEED_DEVICE void for_each_live(bool counted, Key cut, Use use) {
  if (counted)
    return for_each_value(use);
  visit_all(cut, [&](const Chunk &chunk) {
    ROWSEED_ROLLED
    for (uint32_t left = chunk.where([](float logit) { return logit > -kInfinity; }); left; left &= left - 1)
      use(chunk.at(lowest_bit(left)), 1);
  });
}

ROWSEED_STEP Sums weights_and_moments(bool counted, Softmax softmax) {
  uint64_t total = 0, moments = 0;
  const auto add = [&](float logit, uint32_t times) {
    const uint32_t gap = softmax.gap(logit);
    total += times * weight(gap), moments += times * moment(gap);
  };
  if (counted)
    for_each_value(add);
  else
    visit_or_sweep(
        kEveryLiveToken, [](const Four<float> &, uint32_t reached) { return reached; },
        [&](const Chunk &chunk) {
          ROWSEED_UNROLL
          for (const float logit : chunk.logits)
            add(logit, 1);
        });
  return {0, reduce<Sum>(total), 0, reduce<Sum>(moments)};
}

ROWSEED_STEP GapSums sum_gaps(bool counted, Softmax ruler) {
  GapSums sums = {};
  for_each_live(counted, kEveryLiveToken, [&](float logit, uint32_t times) {
    const uint64_t gap = lesser(ruler.gap(logit), kSigmaSpan);
    sums.count += times, sums.sum += times * gap, sums.squares += times * gap * gap;
  });
  return {reduce<Sum>(sums.count), reduce<Sum>(sums.sum), reduce<Sum>(sums.squares)};
}

ROWSEED_STEP Key find_last_token(Key cut) {
  Key not_last = 0;
  visit_keys(cut, kNoKeys, [&](Key key, float) { not_last = greater(not_last, ~key); });
  return ~reduce<Max>(not_last);
}

ROWSEED_STEP Key gap_cut(Softmax softmax, int64_t most) {
  if (most < 0)
    return kNoKeys;
  return cut_where(softmax, float(most), [&](float logit) { return softmax.whole_gap(logit) <= most; });
}

// The least distance from the gap `mean` within which the tokens weigh `budget`. Each histogram gives 9 of its bits.
ROWSEED_STEP uint32_t find_distance(bool counted, Softmax softmax, uint32_t mean, uint64_t budget) {
  static_assert(kBins == 1 << 9 && kMaxGap < 1 << 30);
  uint32_t least = 0;
  ROWSEED_ROLLED
  for (uint32_t bits = 30; bits > 0;) {
    const uint32_t range = 1 << bits;
    bits -= lesser(bits, 9u);
    const Key cut = counted ? kEveryLiveToken : gap_cut(softmax, lesser(mean + least + range, kMaxGap));
    clear_histogram();
    Tally tally = {shared().histogram};
    for_each_live(counted, cut, [&](float logit, uint32_t times) {
      const uint32_t gap = softmax.gap(logit), beyond = greater(gap, mean) - lesser(gap, mean) - least;
      if (beyond < range)
        tally.add_weight(beyond >> bits, times * weight(gap));
    });
    tally.flush();
    const Crossing crossing = find_crossing(budget, true);
    budget -= crossing.before, least += crossing.bin << bits;
  }
  return least;
}

ROWSEED_STEP Key top_h_cut(Softmax softmax, float share) {
  const uint32_t length = gather_next(kEveryLiveToken, kTopHTokens);
  const bool takes_part = thread_index() < length;
  const uint32_t gap = takes_part ? softmax.gap(logit_of(shared().candidates[thread_index()])) : kMaxGap;
  const uint64_t term = top_h_term(gap, Sums{0, reduce_in_cta<Sum>(weight(gap)), 0}.log_total());
  const PrefixSum sum = prefix_sum(term, length);
  const uint32_t count = cta_count(takes_part && sum.before + term <= top_h_limit(sum.total, share));
  return shared().candidates[greater(count, 1u) - 1];
}

// The `Row` of stream/narrowings.h, for the tokens in view.
struct ViewedRow {
  bool counted; // whether the counts of values stand

  // A pass that does not use the counts overwrites them.
  ROWSEED_DEVICE bool use_counts_if(bool are_exact) {
    counted = counted && are_exact;
    note(kNarrowedFromValues, counted);
    return counted;
  }
  // The bins of the largest magnitudes mix live tokens with dead ones. Most rows have neither there.
  ROWSEED_DEVICE bool use_counts_if_all_are_live() { return use_counts_if(counted && counts_every_token()); }

  ROWSEED_DEVICE float max_logit() const { return row_softmax().max_logit; }
  ROWSEED_DEVICE Key first_token() { return counted = false, key_of(max_logit(), cuda::first_token()); }
  ROWSEED_DEVICE Key last_token(Key cut) { return counted = false, cut == kNoKeys ? kNoKeys : find_last_token(cut); }
  ROWSEED_DEVICE float lowest_logit() {
    if (use_counts_if_all_are_live())
      if (const float least = least_value(); fabsf(least) > from_bfloat16(kLeastMagnitude))
        return least;
    return logit_of(last_token(kEveryLiveToken));
  }
  ROWSEED_DEVICE uint64_t count() {
    return use_counts_if_all_are_live() ? shared().source.vocab : count_tokens(kEveryLiveToken);
  }
  ROWSEED_DEVICE Sums sums(Softmax softmax) {
    return weights_and_moments(use_counts_if(value_counts_hold(softmax)), softmax);
  }
  // It follows `lowest_logit`, which has seen that all are live.
  ROWSEED_DEVICE GapSums gap_sums(Softmax ruler) { return sum_gaps(use_counts_if(tiny_values_tie(ruler)), ruler); }
  ROWSEED_DEVICE Key within_gap(Softmax softmax, int64_t most) const { return gap_cut(softmax, most); }
  ROWSEED_DEVICE Key within_surprisal(Softmax softmax, int64_t most) {
    const uint64_t total =
        use_counts_if(value_counts_hold(softmax)) ? total_from_values(softmax) : weigh_tokens(softmax, kEveryLiveToken);
    return gap_cut(softmax, most - Sums{0, total, 0}.log_total());
  }
  ROWSEED_DEVICE Key top_h(Softmax softmax, float share) { return counted = false, top_h_cut(softmax, share); }
  ROWSEED_DEVICE uint32_t typical_distance(Softmax softmax, uint32_t mean, uint64_t budget) {
    return find_distance(use_counts_if(value_counts_hold(softmax)), softmax, mean, budget);
  }
};

} // namespace rowseed::cuda
