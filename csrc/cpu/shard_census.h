// The distinct values of a bfloat16 slice, and how often each comes. A slice has a few thousand, so one pass finds all
// that a search's histograms need, and its later rounds read no logit. Equal logits have equal weights, so the sums are
// of the same integers as if each token had been added.
#pragma once

#include "select.h"

namespace rowseed::cpu::shard {

// It lies in words that the caller keeps from round to round.
class Census {
public:
  static int64_t words_for(const Batch &batch) { return kHeader + 2 * room_for(batch); }

  Census(char *words, const Batch &batch)
      : header_(*reinterpret_cast<Header *>(words)), room_(room_for(batch)),
        logits_(reinterpret_cast<float *>(words) + kHeader), counts_(reinterpret_cast<uint32_t *>(logits_ + room_)) {}

  void start() { header_ = {kInfinity, 0, room_ > 0}; }

  bool can_be_taken() const { return header_.fits; }
  bool is_taken() const { return header_.least < kInfinity; }
  bool covers(float logit) const { return header_.least <= logit; }

  // Of the tokens from `least` up. The row has no +inf, since that makes it greedy. `tally` comes and stays zeroed.
  void take(Row &row, float least, std::vector<uint32_t> &tally) {
    tally.resize(kCodes);
    count(row, least, tally.data());
    int64_t size = 0;
    for (uint32_t first = 0; first < kCodes; first += kBlock) {
      Block<Uints> counts;
      memcpy(&counts, &tally[first], sizeof counts);
      for_each_bit(at_least(counts, 1u), [&](int i) ROWSEED_LAMBDA {
        const float logit = bit_cast<float>((first + i) << 16);
        if (logit >= least && size++ < room_)
          logits_[size - 1] = logit, counts_[size - 1] = counts[i];
        tally[first + i] = 0;
      });
    }
    for (; size < room_ && size % kBlock; ++size)
      logits_[size] = -kInfinity;
    header_ = size <= room_ ? Header{least, int32_t(size), true} : Header{kInfinity, 0, false};
  }

  // Calls add(level, amount) for each value of the band: its tokens' count, or with a softmax their weight.
  template <class Add> void visit(Band band, const Softmax *softmax, Add add) const {
    for (int first = 0; first < header_.size; first += kBlock) {
      const Logits logits = load_block(reinterpret_cast<const char *>(logits_ + first), kFloat32);
      const auto levels = by_part([&](int p) ROWSEED_LAMBDA { return level_of<Uints>(logits.part[p]); });
      const uint32_t bits = at_least(levels, band.low) & ~at_least(levels, band.high + 1);
      const uint32_t *counts = counts_ + first;
      if (bits && softmax) {
        const BlockWeights weights(*softmax, only(bits, logits));
        for_many_bits(bits, [&](int i) ROWSEED_LAMBDA { add(levels[i], counts[i] * weights[i]); });
      } else {
        for_each_bit(bits, [&](int i) ROWSEED_LAMBDA { add(levels[i], counts[i]); });
      }
    }
  }

private:
  struct Header {
    float least;
    int32_t size, fits;
  };
  static constexpr int64_t kHeader = sizeof(Header) / sizeof(float);
  static constexpr uint32_t kCodes = 1 << 16;

  // 4,096 values are 16 binades of each sign. Another dtype has too many values, and another mode has no search.
  static int64_t room_for(const Batch &batch) {
    const bool is_of_use = batch.logits.dtype == kBfloat16 && batch.mode == kFiltered;
    return is_of_use ? std::min<int64_t>(4096, (batch.columns + kBlock - 1) / kBlock * kBlock) : 0;
  }

  // By a value's bits. Whole tiles are counted as they are stored, with their dead tokens.
  static void count(Row &row, float least, uint32_t *tally) {
    const auto block = [&](const Logits &logits) ROWSEED_LAMBDA {
      for_many_bits(at_least(logits, least),
                    [&](int i) ROWSEED_LAMBDA { ++tally[bit_cast<uint32_t>(logits[i]) >> 16]; });
    };
    row.visit_logits(Cut{least}, block, [&](int first) ROWSEED_LAMBDA {
      const char *stored = row.address(first, kBfloat16);
      for (int i = 0; i < kTile; ++i, stored += 2 * kBlock) {
        row.read_ahead(1);
        _Pragma("GCC unroll 16") for (int pair = 0; pair < kBlock / 2; ++pair) {
          const uint32_t codes = Array::load<uint32_t>(stored + 4 * pair);
          ++tally[codes & 0xFFFF], ++tally[codes >> 16];
        }
      }
    });
  }

  Header &header_;
  const int64_t room_;
  float *const logits_;
  uint32_t *const counts_;
};

} // namespace rowseed::cpu::shard
