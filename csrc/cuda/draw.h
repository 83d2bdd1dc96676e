// Draw: takes a scanned row through its filters and the race to its token.
//
// A token's score does not depend on the other tokens. So the winner of a race among more tokens than are kept is also
// the kept tokens' winner, if it is kept itself. That lets most rows skip the search for a cut.
#pragma once

#include "cut.h"
#include "race.h"

namespace rowseed::cuda {

// A top-k up to the first is always sorted as candidates. One up to the second is sorted where its cut is needed:
// otherwise, checking the winner's rank is less work than a long sort.
constexpr uint32_t kShortTopK = 200, kSortedTopK = kMaxCandidates / 2;
// A try leaves a uniform share of the weight, so at this top-p 94% of rows pass within kMaxTries. Below it, and after
// that many tries, finding the cut is quicker.
constexpr float kLeastTriedTopP = 1.0f / 64;
constexpr uint32_t kMaxTries = 8;

struct Drawn {
  uint32_t token;
  Key cut;
};

ROWSEED_DEVICE bool has_top_k_up_to(const Settings &settings, uint32_t limit) {
  return settings.top_k > 0 && settings.top_k <= limit;
}

// Whether the row may come to `race`. These two are asked before the scan, which prepares for them.
ROWSEED_DEVICE bool may_race(const Settings &settings) {
  // A dynamic temperature can warm a cold row.
  return (!is_cold(settings) || has_stages()) && !has_top_k_up_to(settings, kShortTopK);
}

// Whether top-p needs the weights of more than a few tokens.
ROWSEED_DEVICE bool may_weigh_row(const Settings &settings) {
  return !is_cold(settings) && has_top_p(settings) && (may_race(settings) || !total_follows_top_k(settings));
}

// The kept tokens are a prefix of the sorted top-k. While the first warps sum its weights, others score its tokens.
ROWSEED_DEVICE Drawn draw_from_candidates(Wants wants) {
  note(kFromCandidates);
  Shared &cta = shared();
  const Settings &settings = cta.settings;
  const bool joint = has_top_p(settings) && !total_follows_top_k(settings);
  const uint64_t live_total = !joint                 ? 0
                              : wants.values_counted ? total_from_values(row_softmax())
                                                     : total_weight(kEveryLiveToken, wants);
  const uint32_t length = gather_next(kEveryLiveToken, uint32_t(settings.top_k));
  Key *entries = cta.found;
  ROWSEED_ROLLED
  for (uint32_t i = kThreads - 1 - thread_index(); i < length && wants.token; i += kThreads)
    entries[i] = entry_of_token(cta.candidates[i]);

  // A thread has two neighbours in the order.
  static_assert(kSortedTopK <= 2 * kThreads);
  const uint32_t own = 2 * thread_index();
  uint64_t weights[2] = {};
  bool kept[2] = {};
  if (own < length) {
    const uint64_t least = weight_floor(settings);
    ROWSEED_UNROLL
    for (uint32_t j = 0; j < 2; ++j) {
      const uint64_t weight = row_softmax().weight(logit_of(cta.candidates[lesser(own + j, length - 1)]));
      kept[j] = own + j < length && weight >= least;
      weights[j] = (total_follows_floor(settings) ? kept[j] : own + j < length) ? weight : 0;
    }
  }
  const PrefixSum sum = prefix_sum(weights[0] + weights[1], (length + 1) / 2);
  Key best = 0;
  if (own < length) {
    const uint64_t budget = has_top_p(settings) ? top_p_budget(settings, joint ? live_total : sum.total) : ~uint64_t(0);
    ROWSEED_UNROLL
    for (uint32_t j = 0; j < 2; ++j) {
      kept[j] = kept[j] && sum.before + j * weights[0] < budget;
      if (kept[j] && wants.token)
        best = greater(best, entries[own + j]);
    }
  }
  const Key cut = wants.cut ? cta.candidates[reduce_in_cta<Sum>(uint32_t(kept[0] + kept[1])) - 1] : 0;
  return {id_of(reduce_in_cta<Max>(best)), cut};
}

// The filters whose cuts have not been found.
struct Pending {
  uint64_t top_k; // 0 for none
  Key sure_cut;   // keeps only tokens that are in the top-k
  bool top_p;
  Key total_cut; // keeps the tokens of top-p's total
};

// Applies the pending filters without finding their cuts: races, and checks what comes before the winner. If that is
// too much, only earlier tokens can be kept, and they race again. Returns kLastId if that settles nothing.
ROWSEED_DEVICE uint32_t race_and_check(Key cut, const Pending &pending, Wants wants) {
  Interval total = {};
  if (pending.total_cut == kEveryLiveToken)
    total = {wants.live_total, wants.live_total};
  ROWSEED_ROLLED
  for (uint32_t tries = 0; tries < kMaxTries; ++tries) {
    const uint32_t winner = race(cut);
    cut = key_of(logit_in_view(winner), winner) + 1;
    const bool check_rank = pending.top_k && cut <= pending.sure_cut;
    Verdict verdict = check_rank && count_tokens(cut) >= pending.top_k ? kDropped : kKept;
    if (verdict == kKept && pending.top_p)
      verdict = check_top_p(cut, pending.total_cut, total);
    if (verdict == kKept) {
      note(kPassedOnRank, check_rank);
      return winner;
    }
    if (verdict == kUnsure) {
      note(kInsideMargin);
      return kLastId;
    }
    note(kRetried);
  }
  note(kOutOfTries);
  return kLastId;
}

ROWSEED_STEP Drawn draw_by_cuts(Wants wants) {
  const Settings &settings = shared().settings;
  Key cut = weight_cut(weight_floor(settings));
  Pending pending = {has_top_k(settings, shared().source.vocab) ? uint64_t(settings.top_k) : 0, ~Key(0),
                     has_top_p(settings), total_follows_floor(settings) ? cut : kEveryLiveToken};
  if (wants.values_counted && (pending.top_k || pending.top_p)) {
    // Both filters come down to one top-k, which is open only where it parts a tie.
    const Kept kept = kept_from_values();
    cut = greater(cut, kept.cut);
    pending = {cut < kept.sure_cut ? kept.count : 0, kept.sure_cut, false, 0};
  } else if (pending.top_k && pending.top_p && total_follows_top_k(settings)) {
    pending.total_cut = exact_cut({pending.top_k, false}, pending.total_cut);
    cut = greater(cut, pending.total_cut);
    pending.top_k = 0;
  }

  if ((pending.top_k || pending.top_p) && !wants.cut && (settings.top_p >= kLeastTriedTopP || !pending.top_p))
    if (const uint32_t token = race_and_check(cut, pending, wants); token != kLastId)
      return {token, 0};
  if (pending.top_k)
    cut = exact_cut({pending.top_k, false}, cut);
  if (pending.top_p)
    cut = exact_cut({top_p_budget(settings, total_weight(pending.total_cut, wants)), true}, cut);
  return {wants.token ? race(cut) : 0, cut};
}

// Only what is wanted of the result has a meaning.
ROWSEED_DEVICE Drawn draw(Softmax softmax, Wants wants) {
  const Settings &settings = shared().settings;
  if (keeps_only_first(settings, softmax.max_logit)) {
    note(kGreedy);
    const uint32_t token = first_token();
    return {token, key_of(softmax.max_logit, token)};
  }
  const bool needs_cut = wants.cut || (has_top_p(settings) && !wants.values_counted);
  return has_top_k_up_to(settings, needs_cut ? kSortedTopK : kShortTopK) ? draw_from_candidates(wants)
                                                                         : draw_by_cuts(wants);
}

} // namespace rowseed::cuda
