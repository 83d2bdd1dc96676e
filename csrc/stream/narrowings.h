// The policy of the filters beyond top-k, top-p and min-p: "More filters" in docs/stream.md. The CPU and CUDA kernels
// ask here what a row keeps, and differ only in how they pass over it.
//
// Each filter keeps a band of the order: a prefix, less a shorter one. Its ends follow from integer sums over the live
// tokens, so they do not depend on the order in which the row is read. A `Row` has a token, and gives these:
//
//   float max_logit()
//   float lowest_logit()
//   Key first_token()
//   Key last_token(Key cut)                      the last that `cut` keeps, or kNoKeys
//   uint64_t count()                             of the live tokens
//   Sums sums(Softmax)                           their weight and moment
//   GapSums gap_sums(Softmax)                    of their gaps, each at most kSigmaSpan
//   Key within_gap(Softmax, int64_t most)        the cut that keeps the whole gaps up to `most`; kNoKeys below 0
//   Key within_surprisal(Softmax, int64_t most)  the same for `most` less log_total, which a bound can often settle
//   Key top_h(Softmax, float share)              with top_h_term and top_h_limit, over kTopHTokens
//   uint32_t typical_distance(Softmax, uint32_t mean, uint64_t budget)
//                                                the least distance from the gap `mean` within which they weigh
//                                                `budget`
#pragma once

#include <math.h>

#include "filters.h"
#include "noise.h"
#include "request.h"

namespace rowseed {

constexpr Key kNoKeys = ~Key(0);         // a cut that keeps nothing
constexpr uint32_t kSigmaSpan = 1 << 20; // top-n-sigma's units from the largest logit to the lowest
constexpr uint32_t kTopHTokens = 100;

// The tokens with a key from `low` to `high`.
struct KeptBand {
  Key low = kEveryLiveToken, high = kNoKeys;
};

struct GapSums {
  uint64_t count, sum, squares;

  ROWSEED_INLINE uint64_t variance() const {
    const uint64_t mean = sum / count;
    return (squares - mean * (2 * sum - count * mean)) / count;
  }
};

// -log2(probability) in a gap's units, leaning so that a token of just that probability is within it.
ROWSEED_INLINE int64_t surprisal_of(float probability) {
  return int64_t(depth(greater<uint64_t>(uint64_t(probability * 0x1p62f), 1)) >> 16) + 32;
}

// Top-h keeps the first token, and the longest prefix whose terms add up to at most the limit.
ROWSEED_INLINE uint64_t top_h_term(uint32_t gap, int64_t log_total) {
  return moment(gap) + ((weight(gap) >> 8) * log_total >> 16);
}
ROWSEED_INLINE uint64_t top_h_limit(uint64_t all_terms, float share) {
  return share >= 1 ? all_terms : uint64_t(float(all_terms) * share);
}

// Whether a narrowing has to look at the row. XTC does only when its coin says so, or the row is greedy.
ROWSEED_INLINE bool coin_allows(const Settings &settings, Narrowing narrowing) {
  return narrowing.kind != kXtc ||
         word(settings.seed, settings.offset, kCoinLane, 0) < uint64_t(narrowing.value * 0x1p32f);
}

template <class Row> ROWSEED_INLINE KeptBand top_n_sigma(Row &row, float n) {
  const float span = row.max_logit() - row.lowest_logit();
  const Softmax ruler{row.max_logit(), kSigmaSpan / lesser(greater(span, 0x1p-100f), kLargest)};
  const float limit = lesser(n * n, 0x1p41f) * float(row.gap_sums(ruler).variance());
  if (limit >= 0x1p40f)
    return {};
  int64_t root = 0;
  for (int64_t bit = kSigmaSpan / 2; bit; bit >>= 1)
    root += (root + bit) * (root + bit) <= int64_t(limit) ? bit : 0;
  return {row.within_gap(ruler, root)};
}

ROWSEED_INLINE uint64_t typical_budget(float mass, uint64_t total) {
  Settings as_top_p{};
  as_top_p.top_p = mass;
  return top_p_budget(as_top_p, total);
}

template <class Row> ROWSEED_INLINE KeptBand typical(Row &row, const Softmax &softmax, float mass) {
  const Sums sums = row.sums(softmax);
  const int64_t mean = sums.mean_gap();
  const int64_t distance = row.typical_distance(softmax, uint32_t(mean), typical_budget(mass, sums.weight));
  return {row.within_gap(softmax, mean + distance), row.within_gap(softmax, mean - distance - 1) - 1};
}

template <class Row> ROWSEED_INLINE KeptBand eta(Row &row, const Softmax &softmax, float cutoff) {
  const Sums sums = row.sums(softmax);
  const int64_t surprisal = surprisal_of(cutoff);
  return {row.within_gap(softmax, greater(surprisal - sums.log_total(), (surprisal >> 1) + sums.mean_gap()))};
}

// What a narrowing other than the dynamic temperature keeps.
template <class Row> ROWSEED_INLINE KeptBand narrowed(Row &row, const Settings &settings, Narrowing narrowing) {
  if (is_greedy(settings, row.max_logit()))
    return {row.first_token()};
  if (!coin_allows(settings, narrowing))
    return {};
  const Softmax softmax{row.max_logit(), scale_of(settings)};
  switch (narrowing.kind) {
  case kTypical: return typical(row, softmax, narrowing.value);
  case kEpsilon: {
    const Key cut = row.within_surprisal(softmax, surprisal_of(narrowing.value));
    return {cut == kNoKeys ? row.within_gap(softmax, 0) : cut};
  }
  case kEta: return eta(row, softmax, narrowing.value);
  case kTopH: return {row.top_h(softmax, narrowing.value)};
  case kTopNSigma: return top_n_sigma(row, narrowing.value);
  case kXtc: return {kEveryLiveToken, row.last_token(row.within_surprisal(softmax, surprisal_of(narrowing.second)))};
  default: return {};
  }
}

// Of `count` tokens with this entropy at temperature 1. It never falls as the entropy rises.
ROWSEED_INLINE float temperature_for(int64_t entropy, uint64_t count, float middle, float range, float exponent) {
  const int64_t most = int64_t(((uint64_t(62) << 40) - depth(count)) >> 16);
  const int64_t below = int64_t(depth(greater<int64_t>(entropy, 1))) - int64_t(depth(greater<int64_t>(most, 1)));
  const float bits = float(greater<int64_t>(below, 0) >> 16);
  const float share = float(weight(uint32_t(lesser(bits * exponent, float(kMaxGap))))) * 0x1p-40f;
  const float low = lesser(greater(middle - range, 0.0f), 0x1p24f), high = lesser(middle + range, 0x1p24f);
  return low + (high - low) * share;
}

template <class Row> ROWSEED_INLINE float dynamic_temperature(Row &row, float middle, float range, float exponent) {
  const int64_t entropy = row.sums(Softmax{row.max_logit(), kUnitsPerNat}).entropy();
  return temperature_for(entropy, row.count(), middle, range, exponent);
}

} // namespace rowseed
