// Select: finds where a prefix of the order ends, by narrowing a range of keys with histograms.
//
// Bins are runs of the order and hold exact counts and weights, so the prefix ends in the bin where its budget runs
// out. Once that bin has few enough tokens, they are sorted.
#pragma once

#include "candidates.h"

namespace rowseed::cuda {

struct Range {
  Key low, high;

  ROWSEED_DEVICE Range within(Range other) const { return {greater(low, other.low), lesser(high, other.high)}; }
};

// Splits a range into bins, the earliest tokens first. A float's leading bits separate a model's logits poorly, so
// the first split is even in the logit: 16 bins to a unit, and the last bin for all below. Later ones are even in the
// key.
struct Bins {
  static constexpr float kPerUnit = 16; // a power of two, so that products are exact; the bins then span 32 nats
  Key high;
  uint32_t shift;
  float max_step;
  bool by_logit;

  ROWSEED_DEVICE Bins(Range range, bool first) : high(range.high) {
    shift = greater(64 - leading_zeros((range.high - range.low) / kBins * 2 + 1), 1) - 1;
    max_step = floorf(logit_of(range.high) * kPerUnit);
    by_logit = first && fabsf(max_step) < 0x1p23f; // so that every step is an exact float
  }

  ROWSEED_DEVICE uint32_t of(Key key, float logit) const {
    return by_logit ? uint32_t(fminf(max_step - floorf(logit * kPerUnit), kBins - 1)) : uint32_t((high - key) >> shift);
  }

  ROWSEED_DEVICE Range range(uint32_t bin) const {
    if (by_logit) {
      const auto start = [&](float step) { return key_of(step * (1 / kPerUnit), kLastId); };
      return {bin == kBins - 1 ? 0 : start(max_step - float(bin)), start(max_step - float(bin) + 1) - 1};
    }
    const Key last = high - (Key(bin) << shift);
    return {last - lesser(last, (Key(1) << shift) - 1), last};
  }
};

// A thread's additions to the histogram.
struct Tally {
  Histogram &histogram;
  uint32_t bin = 0;
  uint64_t pending = 0; // the weight of a run of tokens in one bin, so that ties do not queue at one address
  float least = kInfinity, most = -kInfinity;

  ROWSEED_DEVICE void flush() {
    if (pending == 0)
      return;
    const uint32_t low = uint32_t(pending), old = shared_add(histogram.low_words[bin], low);
    if (const uint32_t high = uint32_t(pending >> 32) + (old + low < old))
      shared_add(histogram.high_words[bin], high);
    pending = 0;
  }

  ROWSEED_DEVICE void add_weight(uint32_t to_bin, uint64_t weight) {
    if (to_bin != bin)
      flush();
    bin = to_bin;
    pending += weight;
  }

  ROWSEED_DEVICE void add(const Prefix &prefix, uint32_t to_bin, float logit) {
    least = fminf(least, logit), most = fmaxf(most, logit);
    shared_add(histogram.counts[to_bin], 1);
    if (prefix.by_weight)
      add_weight(to_bin, row_softmax().weight(logit));
  }
};

ROWSEED_DEVICE void clear_histogram() {
  Histogram &histogram = shared().histogram;
  histogram.counts[thread_index()] = histogram.low_words[thread_index()] = histogram.high_words[thread_index()] = 0;
  cta_barrier();
}

// The sum of `own` and its counterpart in each CTA of the team. With no branch between them, the loads overlap.
ROWSEED_DEVICE uint64_t across_team(const uint32_t &own) {
  if (team_size() == 1)
    return own;
  uint64_t sum = 0;
  ROWSEED_UNROLL
  for (uint32_t rank = 0; rank < kMaxCluster; ++rank)
    sum += peer(own, lesser(rank, team_size() - 1)) * uint32_t(rank < team_size());
  return sum;
}

// The bin of the team's histogram in which `budget` runs out, or one with a count of 0 if it never does.
ROWSEED_STEP Crossing find_crossing(uint64_t budget, bool by_weight) {
  Shared &cta = shared();
  const Histogram &histogram = cta.histogram;
  const uint32_t bin = thread_index();
  team_barrier();
  const uint32_t count = uint32_t(across_team(histogram.counts[bin]));
  uint64_t amount = count;
  if (by_weight)
    amount = (across_team(histogram.high_words[bin]) << 32) + across_team(histogram.low_words[bin]);

  const PrefixSum sum = prefix_sum(amount);
  if (sum.before < budget && budget <= sum.before + amount)
    cta.crossing = {sum.before, bin, count};
  team_barrier(); // a histogram has to outlast the teammates' reads
  return sum.total < budget ? Crossing{} : cta.crossing;
}

struct Narrowed {
  Range range;
  uint64_t budget; // what is left at the start of the range; 0 if the prefix goes on past the range's end
};

// Narrows the keys from `floor` up to a range that holds the prefix's last token among at most `limit`. With kMaxima
// only the blocks' maxima take part, and no logit is read.
template <bool kMaxima> ROWSEED_STEP Narrowed narrow(Prefix prefix, Key floor, uint32_t limit) {
  Shared &cta = shared();
  Range range = {in_view(floor), key_of(row_softmax().max_logit, 0)};
  // Each pass after the first takes at least 8 bits off the range, and no two tokens share a key.
  constexpr uint32_t kMaxPasses = 1 + 64 / 8;
  ROWSEED_ROLLED
  for (uint32_t pass = 0; pass < kMaxPasses; ++pass) {
    clear_histogram();
    const Bins bins(range, pass == 0);
    Tally tally = {cta.histogram};
    const auto add = [&](Key key, float logit) { tally.add(prefix, bins.of(key, logit), logit); };
    if constexpr (kMaxima) {
      ROWSEED_ROLLED
      for (uint32_t block = thread_index(); block < cta.slice.blocks; block += kThreads)
        if (const Key key = cta.slice.sure_key(block); key >= range.low && key <= range.high)
          add(key, logit_of(key));
    } else {
      visit_keys(range.low, range.high, add);
    }
    tally.flush();

    const Crossing crossing = find_crossing(prefix.budget, prefix.by_weight);
    if (crossing.count == 0)
      return {range, 0};
    prefix.budget -= crossing.before;
    range = range.within(bins.range(crossing.bin));
    if (crossing.count <= limit)
      break;
    note(kMaxima ? kRefinedBound : kRefinedSelect);
    // Skipping the keys that no token has takes a row of ties straight to its ids.
    const Key lowest = ~reduce<Max>(~key_of(tally.least, cta.source.vocab + kBlock));
    range = range.within({lowest, reduce<Max>(key_of(tally.most, 0))});
  }
  return {range, prefix.budget};
}

// Another histogram costs more than reading this many blocks too many, or a quarter more than are needed.
constexpr uint32_t kSpareBlocks = 64;

// A cut that keeps at least the prefix, as far as `floor` keeps it. The maxima are some of the tokens, so the budget
// lasts no longer among all tokens than among them.
ROWSEED_DEVICE Key loose_cut(Prefix prefix, Key floor) {
  if (!prefix.by_weight && prefix.budget * kBlock >= shared().source.vocab + kBlock)
    return floor;
  return narrow<true>(prefix, floor, kSpareBlocks + (prefix.by_weight ? 0 : uint32_t(prefix.budget) / 4)).range.low;
}

// The cut that keeps the tokens that both the prefix and `floor` keep.
ROWSEED_STEP Key exact_cut(Prefix prefix, Key floor) {
  note(prefix.by_weight ? kSelectByWeight : kSelectByCount);
  const Narrowed last = narrow<false>(prefix, loose_cut(prefix, floor), kMaxCandidates);
  if (last.budget == 0)
    return last.range.low;
  const uint32_t length = gather(last.range.low, last.range.high);
  return shared().candidates[(prefix.by_weight ? count_within(last.budget, length) : last.budget) - 1];
}

// Up to this count the parts' maxima give a tight cut: the first 64 of 128 parts hold about 89 of the first tokens.
constexpr uint32_t kMaxCountFromParts = kParts / 2;

// A cut that keeps at least `count` tokens, if as many are live: each of the `count` best parts has one that reaches
// the least of their maxima. Four threads count the parts that beat a part.
ROWSEED_DEVICE Key cut_from_parts(uint32_t count) {
  const float own = shared().part_maxima[thread_index() / 4];
  uint32_t better = 0;
  ROWSEED_UNROLL
  for (uint32_t base = 0; base < kParts / 4; base += 4) {
    const Four<float> four = four_parts(base + thread_index() % 4);
    // A difference of floats has the exact one's sign. One of the two is finite, so it is never a NaN.
    ROWSEED_UNROLL
    for (const float other : four.values)
      better += bit_cast<uint32_t>(fmaxf(own, -kLargest) - other) >> 31;
  }
  better += exchange(better, 1);
  better += exchange(better, 2);
  return key_at(~reduce_in_cta<Max>(better < count ? ~level_of(own) : 0), kLastId);
}

// Makes the candidates the first `wanted` tokens of those that `floor` keeps, where the parts' maxima suffice. Returns
// how many there are, or 0 to hand the row over: too many tokens are wanted, tie, or lie in few parts.
ROWSEED_DEVICE uint32_t gather_from_parts(Key floor, uint32_t wanted) {
  if (wanted > kMaxCountFromParts)
    return 0;
  note(kFromParts);
  const uint32_t length = gather(greater(floor, cut_from_parts(wanted)), ~Key(0), kMaxCounted);
  if (length <= kMaxCandidates)
    return lesser(length, wanted);
  note(kHandedOver);
  // So many tokens make a row long enough for `loose_cut`'s histogram, where the team meets before it gathers again.
  static_assert(kMaxCountFromParts * kBlock <= kMaxCandidates && kMaxCandidates <= kMaxCounted * kBlock);
  return 0;
}

// Makes the candidates the next `wanted` tokens of those that `floor` keeps, after the first `done`, the last of which
// has the key `previous`. Returns how many there are.
ROWSEED_STEP uint32_t gather_by_select(Key floor, uint32_t wanted, uint32_t done, Key previous) {
  const Prefix prefix = {done + wanted, false};
  const Key high = previous - 1;
  if (done == 0) {
    if (const uint32_t length = gather(loose_cut(prefix, floor), high); length <= kMaxCandidates)
      return lesser(length, wanted);
  }
  note(done ? kLaterPage : kTooManyCandidates);
  const Key cut = exact_cut(prefix, floor);
  team_barrier(); // exact_cut ends in a gather too
  return gather(cut, high);
}

// The same, by the quickest way.
ROWSEED_DEVICE uint32_t gather_next(Key floor, uint32_t wanted, uint32_t done = 0, Key previous = 0) {
  const uint32_t length = done ? 0 : gather_from_parts(floor, wanted);
  return length ? length : gather_by_select(floor, wanted, done, previous);
}

} // namespace rowseed::cuda
