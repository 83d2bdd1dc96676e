// Narrow: the passes over a row that the filters of stream/narrowings.h ask for.
#pragma once

#include "../stream/narrowings.h"
#include "run.h"

namespace rowseed::cpu {

inline Cut cut_at(Key key) { return key > key_of(kLargest, 0) ? kNoTokens : Cut::through(key); }

// The prefix that a band leaves out.
inline Cut dropped_by(KeptBand band) { return band.high == kNoKeys ? kNoTokens : cut_at(band.high + 1); }

// These two are for sum_within. The first gives the live tokens' lowest logit, and their number.
struct Extent {
  const Softmax softmax;
  Floats lows = every<Floats>(kLargest);
  Ints counts{};

  ROWSEED_INLINE void add(const Logits &logits) {
    Floats least = every<Floats>(kLargest);
    for (const Floats &part : logits.part) {
      least = lesser(Floats(Ints(part) | (part == -kInfinity)), least); // -inf becomes NaN, which is dropped
      counts -= part > -kInfinity;
    }
    lows = lesser(least, lows);
  }

  std::pair<float, int64_t> total() const {
    std::pair<float, int64_t> all{kLargest, 0};
    for (int i = 0; i < kLanes; ++i)
      all = {std::min(all.first, lows[i]), all.second + counts[i]};
    return all;
  }
};

// It takes in the dead tokens of the blocks that it is given, each with the gap kSigmaSpan.
struct GapSum {
  const Softmax softmax;
  uint64_t count = 0;
  Longs sums{}, squares{};

  ROWSEED_INLINE void add(const Logits &logits) {
    Uints block{};
    for (const Floats &part : logits.part) {
      const Floats gap = lesser((softmax.max_logit - part) * softmax.scale, every<Floats>(float(kSigmaSpan)));
      const Uints gaps = Lanes<Uints>::truncate(gap);
      const Longs odd = Longs(gaps) >> 32;
      block += gaps;
      squares += multiply_words(Longs(gaps), Longs(gaps)) + multiply_words(odd, odd);
    }
    sums += (Longs(block) & 0xFFFFFFFF) + (Longs(block) >> 32);
    count += kBlock;
  }

  GapSums total() const {
    GapSums all{count, 0, 0};
    for (int i = 0; i < kLanes / 2; ++i)
      all.sum += sums[i], all.squares += squares[i];
    return all;
  }
};

// The `Row` of stream/narrowings.h, for an open row that has a token.
class Passes {
public:
  explicit Passes(Sampler &sampler) : sampler_(sampler), row_(sampler.row) {}

  float max_logit() const { return row_.max_logit; }
  Key first_token() { return cpu::first_token(row_); }
  uint64_t count() { return extent({}).second; }
  Sums sums(const Softmax &softmax) { return sums_within<true>(row_, softmax, {}); }

  float lowest_logit() {
    const auto [lowest, count] = extent({});
    return live_ = count, lowest;
  }

  // Its ruler comes from lowest_logit(), which has counted the live tokens on the way.
  GapSums gap_sums(const Softmax &ruler) {
    const GapSums all = sum_within<GapSum>(row_, ruler, {});
    const uint64_t of_dead = (all.count - live_) * kSigmaSpan;
    return {live_, all.sum - of_dead, all.squares - of_dead * kSigmaSpan};
  }

  Key last_token(Key key) {
    const auto [lowest, count] = extent(cut_at(key));
    return count ? nth_tie(row_, lowest, count - count_within(row_, {lowest, -1})) : kNoKeys;
  }

  static Key within_gap(const Softmax &softmax, int64_t most) {
    return most < 0 ? kNoKeys : softmax.cut_where([&](float logit) { return softmax.whole_gap(logit) <= most; });
  }

  // log_total never falls as the total rises. So if no token lies between the cuts of its two bounds, either will do.
  Key within_surprisal(const Softmax &softmax, int64_t most) {
    const auto cut_for = [&](uint64_t total) { return within_gap(softmax, most - log_total_of(total)); };
    const Bounds total = estimate_within(row_, softmax, {});
    const Key loose = cut_for(total.low), tight = cut_for(total.high);
    if (count_within(row_, cut_at(loose)) == count_within(row_, cut_at(tight))) {
      row_.routes |= kEdgeByEstimate;
      return tight;
    }
    row_.routes |= kEdgeByTotal;
    return cut_for(sums_within(row_, softmax, {}).weight);
  }

  Key top_h(const Softmax &softmax, float share) {
    std::vector<Key> &keys = sampler_.candidates;
    find_candidates(row_, kTopHTokens, keys);
    Sums sums{};
    for (const Key key : keys)
      sums.weight += softmax.weight(logit_of(key));
    uint64_t running[kTopHTokens], sum = 0;
    for (size_t place = 0; place < keys.size(); ++place)
      running[place] = sum += top_h_term(softmax.gap(logit_of(keys[place])), sums.log_total());
    return keys[std::upper_bound(running + 1, running + keys.size(), top_h_limit(sum, share)) - running - 1];
  }

  // A radix select, as in select.h. The first digit takes the distances in shells of 8 bits, since the budget is
  // usually met before the long tail. A shell's tokens are few but lie in most blocks, so they are packed first.
  uint32_t typical_distance(const Softmax &softmax, uint32_t mean, uint64_t budget) {
    constexpr uint32_t kBins = 1 << kDigitBits;
    constexpr int kShellShift = 27 - kDigitBits;
    const std::vector<float> &packed = sampler_.packed;
    uint32_t low = 0;
    size_t count = 0;
    for (int shift = kShellShift;;) {
      uint64_t sums[kBins] = {};
      const Uints widest = every<Uints>((kBins << shift) - 1);
      if (shift == kShellShift)
        count = pack(cut_at(within_gap(softmax, int64_t(mean) + low + widest[0])));
      for (size_t first = 0; first < count; first += kBlock) {
        row_.read_ahead(2);
        const Logits logits = load_block(reinterpret_cast<const char *>(&packed[first]), kFloat32);
        const auto rises = by_part([&](int p) ROWSEED_LAMBDA {
          const Uints gaps = softmax.gap<Uints>(logits.part[p]);
          return greater(gaps, every<Uints>(mean)) - lesser(gaps, every<Uints>(mean)) - low;
        });
        if (const uint32_t bits = bits_by_part([&](int p) ROWSEED_LAMBDA { return at_least(widest, rises.part[p]); })) {
          const auto bins = by_part([&](int p) ROWSEED_LAMBDA { return rises.part[p] >> shift; });
          const BlockWeights weights(softmax, logits);
          for_many_bits(bits, [&](int i) ROWSEED_LAMBDA { sums[bins[i]] += weights[i]; });
        }
      }
      uint32_t bin = 0;
      for (; bin < kBins && sums[bin] < budget; ++bin)
        budget -= sums[bin];
      low += bin << shift;
      if (bin < kBins && shift == 0)
        return low;
      if (bin < kBins)
        shift = std::max(shift - kDigitBits, 0);
    }
  }

private:
  std::pair<float, int64_t> extent(Cut cut) { return sum_within<Extent, false>(row_, {}, cut); }

  // Puts the logits that reach the cut's side by side, with -inf up to a whole block, and returns their number.
  size_t pack(Cut cut) {
    std::vector<float> &packed = sampler_.packed;
    size_t count = 0;
    row_.visit_blocks(cut, [&](int block) ROWSEED_LAMBDA {
      if (packed.size() < count + 2 * kBlock)
        packed.resize(2 * count + 2 * kBlock);
      for (const Floats &part : row_.load(block).part) {
        const uint32_t bits = at_least(part, every<Floats>(cut.logit));
        const Floats front = to_front(bits, part);
        memcpy(&packed[count], &front, sizeof front);
        count += __builtin_popcount(bits);
      }
      return true;
    });
    std::fill_n(&packed[count], kBlock, -kInfinity);
    return count;
  }

  Sampler &sampler_;
  Row &row_;
  uint64_t live_ = 0;
};

// One filter on its own, as a mask.
inline uint32_t narrow(int threads, const Batch &batch, const Array &stages, const Array &mask,
                       const Array &temperatures) {
  return for_each_row(threads, batch, batch.positions, [&](Sampler &sampler, int64_t b, int64_t t) {
    const int64_t number = batch.number(b, t);
    const float kind = stages.real(b, 0), value = stages.real(b, 1), second = stages.real(b, 2);
    KeptBand band{kNoKeys};
    float temperature = 0;
    if (Passes passes(sampler); kind >= 0 && sampler.open(b, t)) {
      if (Stage(kind) == kDynamicTemperature)
        band = {}, temperature = dynamic_temperature(passes, sampler.settings.temperature, value, second);
      else
        band = narrowed(passes, sampler.settings, {Stage(kind), value, second});
    }
    write_band(sampler.row, cut_at(band.low), dropped_by(band),
               [&](int block, uint32_t bits) { mask.store(bits, number, block); });
    temperatures.store(temperature, number);
  });
}

} // namespace rowseed::cpu
