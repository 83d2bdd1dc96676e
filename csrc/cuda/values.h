// Values: how often each bfloat16 value occurs in a row. The scan counts them while it waits for memory.
//
// A weight depends on the row's largest logit, so a sum of weights usually takes a second read. But tokens with one
// value have one weight, and the counts give each total, and the value at which each filter's prefix ends, exactly.
//
// Magnitudes are clamped to a range, so the bins at its ends hold many values. Those near zero have to weigh the same,
// and the others must weigh nothing or be dead. `value_counts_hold` checks that, and a row that fails is read again.
#pragma once

#include "collectives.h"
#include "read.h"

namespace rowseed::cuda {

// A prefix of the order: the tokens that have less than `budget` before them, by count or by weight.
struct Prefix {
  uint64_t budget; // at least 1
  bool by_weight;
};

// The bits of the range's ends, 2^-31 and 510. A model's logits are well inside it.
constexpr uint32_t kLeastMagnitude = (127 - 31) * 128, kMostMagnitude = kLeastMagnitude + kMagnitudes - 1;
// Each thread sums a run of neighbouring bins, which all have one sign.
constexpr uint32_t kRun = 2 * kMagnitudes / kThreads;
static_assert(kRun * kThreads == 2 * kMagnitudes && kRun % 4 == 0);

// A team would spend as long on merging its counts as on reading its short slices again.
ROWSEED_DEVICE bool can_count_values(Dtype dtype) { return dtype == kBfloat16 && team_size() == 1; }

ROWSEED_DEVICE void clear_value_counts() {
  ROWSEED_UNROLL
  for (uint32_t base = 0; base < 2 * kMagnitudes; base += 4 * kThreads)
    four_at(shared().value_counts + base + 4 * thread_index()) = {};
}

// Eight logits, two to an instruction. A NaN lands with the largest magnitudes.
ROWSEED_DEVICE void count_values(const uint32_t (&pairs)[4]) {
  constexpr uint32_t kBoth = 0x10001;
  char *counts = reinterpret_cast<char *>(shared().value_counts);
  ROWSEED_UNROLL
  for (const uint32_t pair : pairs) {
    const uint32_t magnitudes = larger_halves<kBfloat16>(
        smaller_bfloat16_halves(pair & 0x7FFF * kBoth, kMostMagnitude * kBoth), kLeastMagnitude * kBoth);
    const uint32_t bytes = (magnitudes - kLeastMagnitude * kBoth + (pair >> 15 & kBoth) * kMagnitudes) * 4;
    shared_add(*reinterpret_cast<uint32_t *>(counts + (bytes & 0xFFFF)), 1);
    shared_add(*reinterpret_cast<uint32_t *>(counts + (bytes >> 16)), 1);
  }
}

ROWSEED_DEVICE void count_values(const Chunk &chunk) {
  uint32_t pairs[4];
  ROWSEED_UNROLL
  for (uint32_t j = 0; j < 4; ++j)
    pairs[j] =
        bit_cast<uint32_t>(chunk.logits[2 * j]) >> 16 | (bit_cast<uint32_t>(chunk.logits[2 * j + 1]) & 0xFFFF0000);
  count_values(pairs);
}

// Whether all values in the two bins around zero have one gap. Gaps are monotone, so a range's ends speak for all
// between them.
ROWSEED_DEVICE bool tiny_values_tie(Softmax softmax) {
  const float tiny = from_bfloat16(kLeastMagnitude);
  return softmax.gap(fminf(tiny, softmax.max_logit)) == softmax.gap(fminf(-tiny, softmax.max_logit));
}

// Whether the counts give the exact weights.
ROWSEED_DEVICE bool value_counts_hold(Softmax softmax) {
  const float huge = from_bfloat16(kMostMagnitude);
  return softmax.max_logit < huge && softmax.gap(fminf(-huge, softmax.max_logit)) == kMaxGap &&
         tiny_values_tie(softmax);
}

// Calls `use(logit, times)` on this thread's share of the values that occur, but for the largest magnitudes. A row's
// values crowd into a few runs of bins, so the threads take the bins in turn.
template <class Use> ROWSEED_DEVICE void for_each_value(Use use) {
  const float max_logit = row_softmax().max_logit;
  ROWSEED_ROLLED
  for (uint32_t bin = thread_index(); bin < 2 * kMagnitudes; bin += kThreads) {
    const bool negative = bin >= kMagnitudes;
    const uint32_t times = shared().value_counts[bin], magnitude = kLeastMagnitude + bin - negative * kMagnitudes;
    if (times && magnitude != kMostMagnitude)
      use(fminf(from_bfloat16(magnitude | uint32_t(negative) << 15), max_logit), times);
  }
}

// Whether the bins of the largest magnitudes have only what the scan reads past the vocabulary.
ROWSEED_DEVICE bool counts_every_token() {
  const Shared &cta = shared();
  const uint32_t left_out = cta.value_counts[kMagnitudes - 1] + cta.value_counts[2 * kMagnitudes - 1];
  const bool has_all = left_out == cta.slice.blocks * kBlock - cta.source.vocab;
  return cta_count(has_all); // the barrier keeps the counts until all have read them
}

ROWSEED_STEP float least_value() {
  float least = kInfinity;
  for_each_value([&](float logit, uint32_t) { least = fminf(least, logit); });
  return logit_at(~reduce_in_cta<Max>(~level_of(least)));
}

// This thread's run of bins. Those of earlier threads come earlier in the order.
struct Run {
  Softmax softmax;
  uint64_t least; // tokens that weigh less are left out
  bool negative = thread_index() >= kThreads / 2;
  uint32_t first_bin = kRun * (negative ? thread_index() : kThreads / 2 - 1 - thread_index());

  ROWSEED_DEVICE uint32_t magnitude(uint32_t j) const {
    return kLeastMagnitude + first_bin - negative * kMagnitudes + j;
  }
  ROWSEED_DEVICE float logit(uint32_t j) const { return from_bfloat16(magnitude(j) | uint32_t(negative) << 15); }
  ROWSEED_DEVICE uint64_t weight(uint32_t j) const { return softmax.weight(fminf(logit(j), softmax.max_logit)); }
  ROWSEED_DEVICE bool is_counted(uint32_t j, uint64_t weight) const {
    return weight >= least && magnitude(j) != kMostMagnitude;
  }

  ROWSEED_DEVICE Sums sums() const {
    Sums sums = {};
    ROWSEED_ROLLED
    for (uint32_t base = 0; base < kRun; base += 4) {
      const Four<uint32_t> counts = four_at(shared().value_counts + first_bin + base);
      if (!(counts.values[0] | counts.values[1] | counts.values[2] | counts.values[3]))
        continue;
      ROWSEED_UNROLL
      for (uint32_t j = 0; j < 4; ++j)
        if (const uint64_t each = weight(base + j); is_counted(base + j, each))
          sums.count += counts.values[j], sums.weight += counts.values[j] * each;
    }
    return sums;
  }

  // What a prefix keeps that ends in this run, given the tokens before the run.
  ROWSEED_DEVICE Kept find_end(Prefix prefix, uint64_t count, uint64_t total) const {
    ROWSEED_ROLLED
    for (uint32_t j = negative ? 0 : kRun - 1;; j += negative ? 1 : -1) {
      const uint32_t ties = magnitude(j) == kMostMagnitude ? 0 : shared().value_counts[first_bin + j];
      const uint64_t each = weight(j), left = prefix.budget - (prefix.by_weight ? total : count);
      if (ties * (prefix.by_weight ? each : 1) < left) {
        count += ties, total += ties * each;
        continue;
      }
      const uint64_t taken = prefix.by_weight ? (left - 1) / each + 1 : left;
      // The two bins around zero are no runs of the order by themselves, but together they are.
      const bool near_zero = magnitude(j) == kLeastMagnitude;
      const float low = near_zero ? -fabsf(logit(j)) : logit(j), high = near_zero ? -low : low;
      const Key cut = key_of(low, kLastId);
      return {cut, taken == ties && !near_zero ? cut : key_of(high, 0) + 1, count + taken, total + taken * each};
    }
  }
};

// The weight of all live tokens.
ROWSEED_STEP uint64_t total_from_values(Softmax softmax) {
  note(kTotalFromValues);
  return reduce_in_cta<Sum>(Run{softmax, 0}.sums().weight);
}

// What top-k and top-p keep, for a row with at least one of them.
ROWSEED_STEP Kept kept_from_values() {
  note(kCutFromValues);
  Shared &cta = shared();
  const Settings &settings = cta.settings;
  const Run run = {row_softmax(), total_follows_floor(settings) ? weight_floor(settings) : 0};
  const Sums own = run.sums();
  const PrefixSum counts = prefix_sum(own.count), weights = prefix_sum(own.weight);
  // A top-k that goes on past the counted tokens ends among those that no bin tells apart.
  Kept kept = {kEveryLiveToken, key_of(-from_bfloat16(kMostMagnitude), 0) + 1, ~uint64_t(0), weights.total};
  ROWSEED_ROLLED
  for (uint32_t by_weight = 0; by_weight < 2; ++by_weight) {
    if (by_weight ? !has_top_p(settings) : !has_top_k(settings, cta.source.vocab))
      continue;
    const uint64_t total = total_follows_top_k(settings) ? kept.weight : weights.total;
    const Prefix prefix = {by_weight ? top_p_budget(settings, total) : settings.top_k, bool(by_weight)};
    if (!by_weight && prefix.budget > counts.total) {
      kept.count = prefix.budget;
      continue;
    }
    const uint64_t before = by_weight ? weights.before : counts.before;
    if (before < prefix.budget && prefix.budget <= before + (by_weight ? own.weight : own.count))
      cta.kept[by_weight] = run.find_end(prefix, counts.before, weights.before);
    cta_barrier();
    if (cta.kept[by_weight].count < kept.count)
      kept = cta.kept[by_weight];
  }
  return kept;
}

} // namespace rowseed::cuda
