// Draws under a last narrowing without finding its edge, which takes the exact weight of every token.
//
// Each function here races more tokens than the narrowing keeps, or at both ends of what it may set, and returns the
// winner if estimate.h's bounds show that it is the exact one. Otherwise it returns 0, and the row takes the exact
// route.
#pragma once

#include "narrow.h"

namespace rowseed::cpu {

inline int64_t mean_gap_of(uint64_t total, uint64_t moment) {
  return Sums{0, possible_total(total), 0, moment}.mean_gap();
}

// Epsilon and eta keep the tokens up to some gap, which falls as the total rises, and for eta rises with the mean gap.
// A winner among more tokens than those is their winner too, if it is within the least gap that the bounds allow.
inline Key race_above_floor(Row &row, const Settings &settings, const Softmax &softmax, Narrowing floor) {
  const int64_t surprisal = surprisal_of(floor.value);
  const auto most_gap = [&](uint64_t total, uint64_t moment) {
    const int64_t by_entropy = (surprisal >> 1) + mean_gap_of(total, moment);
    return std::max(surprisal - log_total_of(total), floor.kind == kEta ? by_entropy : 0);
  };
  const auto is_within = [&](Key key, int64_t gap) { return softmax.whole_gap(logit_of(key)) <= gap; };

  Key winner = Race(row, settings, {}).winner();
  if (is_within(winner, most_gap(most_weight(row, softmax), 0))) {
    row.routes |= kFloorByMaxima;
    return winner;
  }
  const auto [total, moment] = floor.kind == kEta ? sum_within<RoughSums>(row, softmax, {})
                                                  : std::pair{estimate_within(row, softmax, {}), Bounds{}};
  if (const int64_t loose = most_gap(total.low, moment.high); !is_within(winner, loose))
    winner = Race(row, settings, cut_at(Passes::within_gap(softmax, loose))).winner();
  const bool sure = is_within(winner, most_gap(total.high, moment.low));
  row.routes |= sure ? kFloorByEstimate : kFloorUnsure;
  return sure ? winner : 0;
}

// Typical keeps a token if those that are nearer to the mean gap weigh less than its budget. They lie between that
// token and its mirror image in the mean. The winner among all tokens passes with a chance of about `mass`.
inline Key race_if_typical(Row &row, const Settings &settings, const Softmax &softmax, float mass) {
  if (mass < 0.3f) // the bounds cost about this share of the exact route
    return 0;
  const Key winner = Race(row, settings, {}).winner();
  const auto [total, moment] = sum_within<RoughSums>(row, softmax, {});
  const auto weight_within = [&](int64_t gap) {
    return estimate_within(row, softmax, cut_at(Passes::within_gap(softmax, gap)));
  };
  const int64_t gap = softmax.whole_gap(logit_of(winner));
  const int64_t before = std::min(gap, 2 * mean_gap_of(total.high, moment.low) - gap);
  const int64_t after = std::max(gap, 2 * mean_gap_of(total.low, moment.high) - gap);
  const bool sure = weight_within(after - 1).high < weight_within(before).low + typical_budget(mass, total.low);
  row.routes |= sure ? kTypicalByEstimate : kTypicalUnsure;
  return sure ? winner : 0;
}

// The entropy's bounds give two temperatures. Top-k and min-p keep no fewer tokens as the temperature rises, and but
// for rounding, one token's lead on another is linear in the scale. So a token that is kept at both, and leads by a
// margin at both, wins at any between them. The row has no top-p.
inline Key race_between_temperatures(Sampler &sampler, float middle, Narrowing dynamic) {
  // Below kMostHeight, and with scales within a factor of two, a height that can win is rounded by under 2^13 at
  // each of them. A lead has two heights, and is rounded both at the ends and between them.
  constexpr float kMostHeight = 0x1p36f;
  constexpr int32_t kMargin = 4 << 13;
  Row &row = sampler.row;
  const auto [total, moment] = sum_within<RoughSums>(row, {row.max_logit, kUnitsPerNat}, {});
  const uint64_t count = Passes(sampler).count();
  const auto settings_for = [&](uint64_t in_logarithm, uint64_t in_mean, uint64_t moment) {
    const int64_t entropy = log_total_of(in_logarithm) + mean_gap_of(in_mean, moment);
    Settings settings = sampler.settings;
    settings.temperature = temperature_for(entropy, count, middle, dynamic.value, dynamic.second);
    return settings;
  };
  const Settings cold = settings_for(total.low, total.high, moment.low);
  const Settings hot = settings_for(total.high, total.low, moment.high);
  if (is_cold(cold) || scale_of(cold) > 2 * scale_of(hot) || fabsf(row.max_logit) * scale_of(cold) > kMostHeight) {
    row.routes |= kTemperatureUnsure;
    return 0;
  }
  const Cut loose = Filters(row, hot, sampler.candidates).kept();
  const Race first(row, hot, loose, kMargin), second(row, cold, loose, kMargin);
  const Key winner = first.winner();
  const bool sure = winner == second.winner() && first.is_won_by_margin() && second.is_won_by_margin() &&
                    Softmax{row.max_logit, scale_of(cold)}.weight(logit_of(winner)) >= weight_floor(cold);
  row.routes |= sure ? kTemperatureByEstimate : kTemperatureUnsure;
  return sure ? winner : 0;
}

} // namespace rowseed::cpu
