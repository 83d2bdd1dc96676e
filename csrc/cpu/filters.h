// A row's kept set and its token. A filter whose cut is costly to find is checked against the race's winner instead.
#pragma once

#include <optional>

#include "estimate.h"
#include "race.h"
#include "select.h"

namespace rowseed::cpu {

class Filters {
public:
  // The row has been scanned, and has a token.
  Filters(Row &row, const Settings &settings, std::vector<Key> &leaders)
      : row_(row), settings_(settings), weigher_{row.top, settings.scale()},
        greedy_(settings.greedy(row.top) || settings.top_k == 1),
        top_k_open_(!greedy_ && settings.top_k > 0 && settings.top_k < row.columns),
        top_p_open_(!greedy_ && settings.top_p < 1) {
    if (greedy_) {
      row.routes |= kGreedy;
      cut_ = Cut::through(first_token(row));
      return;
    }
    cut_ = Cut::through(weigher_.cut_at(settings.min_p_weight()));
    if (settings.filter_order == kMinPFirst)
      in_total_ = cut_;
    const bool total_needs_top_k = top_p_open_ && settings.filter_order != kJoint;
    if (top_k_open_ && settings.top_k <= kFewLeaders) {
      find_leaders(row, settings.top_k, leaders);
      close_top_k(Cut::through(leaders.back()));
      if (total_needs_top_k)
        close_top_p(top_p_among(leaders));
    } else if (top_k_open_ && total_needs_top_k) {
      close_top_k(prefix_of_count(row, settings.top_k));
    }
  }

  Cut kept() {
    if (top_k_open_)
      close_top_k(prefix_of_count(row_, settings_.top_k, cut_.logit));
    if (top_p_open_)
      close_top_p(top_p_of_row());
    return cut_;
  }

  // A winner that the open filters keep has beaten all that they keep. If they refuse it, they refuse all after it.
  Key draw() {
    if (greedy_)
      return key_of(cut_.logit, uint32_t(cut_.last_id));
    for (int tries = 0; tries < kTries; ++tries) {
      const Key winner = Race(row_, settings_, cut_).winner();
      const Cut before = Cut::before(winner);
      if (top_k_keeps_next(before) && top_p_keeps_next(before))
        return winner;
      cut_ = before;
      row_.routes |= kRaceAgain;
    }
    row_.routes |= kOutOfTries;
    return Race(row_, settings_, kept()).winner();
  }

private:
  static constexpr int kFewLeaders = 128, kTries = 6;

  void close_top_k(Cut cut) {
    top_k_open_ = false;
    cut_ = shorter(cut_, cut);
    if (settings_.filter_order != kJoint)
      in_total_ = shorter(in_total_, cut);
  }

  void close_top_p(Cut cut) {
    top_p_open_ = false;
    cut_ = shorter(cut_, cut);
  }

  // Top-p keeps each token with less weight than this before it, the first token included.
  uint64_t budget(uint64_t total) const { return std::max<int64_t>(settings_.top_p_threshold(total), 1); }

  uint64_t total() {
    if (!total_)
      total_ = weight_within(row_, weigher_, in_total_);
    return total_;
  }

  Bounds rough_total() {
    if (!rough_total_)
      rough_total_ = estimate_within(row_, weigher_, in_total_);
    return *rough_total_;
  }

  Cut top_p_among(const std::vector<Key> &leaders) const {
    uint64_t sums[kFewLeaders], sum = 0;
    size_t count = 0;
    for (; count < leaders.size() && in_total_.keeps(logit_of(leaders[count]), id_of(leaders[count])); ++count)
      sums[count] = sum += weigher_(logit_of(leaders[count]));
    return Cut::through(leaders[std::lower_bound(sums, sums + count, budget(sum)) - sums]);
  }

  Cut top_p_of_row() {
    // The last kept token and those after it weigh more than the rest of the total, and none outweighs it.
    const uint64_t allowed = budget(total()), least = (total() - allowed) / row_.columns;
    return prefix_reaching(row_, allowed, std::max(cut_.logit, logit_of(weigher_.cut_at(least))), &weigher_);
  }

  bool top_k_keeps_next(Cut before) {
    if (!top_k_open_)
      return true;
    row_.routes |= kCheckRank;
    return count_within(row_, before) < settings_.top_k;
  }

  bool top_p_keeps_next(Cut before) {
    if (!top_p_open_)
      return true;
    // The budget never falls as the total rises, and the total holds the first token and any block's maximum.
    const Bounds weight = estimate_within(row_, weigher_, before);
    if (!rough_total_ && (weight.high < budget(weigher_(row_.top)) ||
                          weight.high < budget(least_weight_within(row_, weigher_, in_total_)))) {
      row_.routes |= kCheckOnMaxima;
      return true;
    }
    if (const bool kept = weight.high < budget(rough_total().low); kept || weight.low >= budget(rough_total().high)) {
      row_.routes |= kCheckOnEstimate;
      return kept;
    }
    row_.routes |= kCheckOnTotal;
    return weight_within(row_, weigher_, before) < budget(total());
  }

  Row &row_;
  const Settings &settings_;
  const Weigher weigher_;
  const bool greedy_;
  bool top_k_open_, top_p_open_; // on, and not yet part of cut_
  Cut cut_, in_total_;           // the kept set is within cut_
  uint64_t total_ = 0;           // top-p's Z, once it is known
  std::optional<Bounds> rough_total_;
};

} // namespace rowseed::cpu
