// The race: among a prefix of the order, the token with the largest height plus Gumbel noise.
//
// A block's maximum bounds its heights, and one random word bounds its noise (stream/noise.h). A block, and then a
// token, is passed over only if its bound is below a score that some token has reached, so neither the winner nor a tie
// with it is lost. That leaves a few dozen blocks to read and a few tokens to score.
#pragma once

#include "routes.h"
#include "row.h"

namespace rowseed::cpu {

// Philox leaves a call's four words in four vectors. These shuffles put them in the order of i.
constexpr uint32_t low_words(uint32_t i) { return i % 2 ? kLanes + i - 1 : i; }
template <int half> constexpr uint32_t pairs_in_turn(uint32_t i) {
  return i / 2 % 2 * kLanes + half * kLanes / 2 + i / 4 * 2 + i % 2;
}

// word(seed, offset, lane, first + i) for 32 values of i. `first` is a multiple of 4.
ROWSEED_INLINE Block<Uints> word_block(uint64_t seed, uint64_t offset, Lane lane, int64_t first) {
  Block<Uints> block;
  ROWSEED_UNROLL
  for (int p = 0; p < kParts; p += 2) {
    const Longs calls = by_lane<Longs>([](uint32_t i) { return uint64_t(i); }) + uint64_t(first + p * kLanes) / 4;
    const Words<Longs> four = words(seed, offset, every<Longs>(uint32_t(lane)), calls);
    const Uints front = shuffle<low_words>(Uints(four.word[0]), Uints(four.word[1]));
    const Uints back = shuffle<low_words>(Uints(four.word[2]), Uints(four.word[3]));
    block.part[p] = shuffle<pairs_in_turn<0>>(front, back);
    block.part[p + 1] = shuffle<pairs_in_turn<1>>(front, back);
  }
  return block;
}

// Of one token on its own.
inline int64_t noise_of(const Settings &settings, uint32_t id) {
  const auto draw = [&](Lane lane, uint32_t i) { return word(settings.seed, settings.offset, lane, i); };
  const uint64_t later = draw(kSpotLane, id / kBlock) % kBlock == id % kBlock ? 0 : exponential(draw(kTokenLane, id));
  return noise(exponential(draw(kBlockLane, id / kBlock)), later);
}

// At least height(logit) - height(max_logit). A difference within 2^30 rounds by at most 32, and each of three
// truncations moves it by less than 1. tests/native/bounds.cpp checks every float.
ROWSEED_INLINE Ints height_bound(Floats logits, float max_logit, float scale) {
  return Ints(Lanes<Uints>::truncate(greater(logits * scale - max_logit * scale, every<Floats>(-0x1p30f)))) + 64;
}

// Scores count from the height of the row's first token, so any that can win is a positive int32.
class Race {
public:
  // The row is not greedy. `cut` keeps its first token. Any token within `margin` of the winner is scored too.
  Race(Row &row, const Settings &settings, Cut cut, int32_t margin = 0)
      : row_(row), seed_(settings.seed), offset_(settings.offset), scale_(scale_of(settings)), cut_(cut),
        base_(height(row.max_logit, scale_)), margin_(margin) {
    if (!enter_directly())
      enter_by_bounds();
  }

  Key winner() const { return winner_; }
  int64_t score() const { return base_ + best_; }
  bool is_won_by_margin() const { return second_ < bar_; }

private:
  // Entering this many blocks costs about what bounding all of a long row's does.
  static constexpr int kMostDirectBlocks = 48;

  bool enter_directly() {
    int blocks[kMostDirectBlocks + 1], count = 0;
    const auto note = [&](int block) ROWSEED_LAMBDA {
      blocks[count++] = block;
      return count <= kMostDirectBlocks;
    };
    if (!row_.visit_blocks(cut_, note))
      return false;
    row_.routes |= kRaceDirectly;
    std::for_each(blocks, blocks + count, [&](int block) { enter(block); });
    return true;
  }

  void enter_by_bounds() {
    row_.routes |= kRaceBestBlocks;
    // The least of the lanes' best bounds sets apart the few dozen blocks that most likely hold the winner.
    const Ints lane_best = bound_blocks();
    int32_t promising = lane_best[0];
    for (int i = 1; i < kLanes; ++i)
      promising = std::min(promising, lane_best[i]);
    enter_between(promising, INT32_MAX);
    if (bar_ < promising) {
      row_.routes |= kRaceOtherBlocks;
      enter_between(0, promising);
    }
  }

  // Leaves a bound on each block's scores in the workspace, and returns each lane's best.
  __attribute__((noinline)) Ints bound_blocks() {
    const uint64_t seed = seed_, offset = offset_;
    const float max_logit = row_.max_logit, scale = scale_;
    const Cut cut = cut_;
    Ints lane_best{};
    for (int tile = 0; tile < row_.tiles; ++tile) {
      row_.read_ahead(4);
      const Block<Uints> firsts = word_block(seed, offset, kBlockLane, row_.first_block + tile * kTile);
      const Logits maxima = only(row_.blocks_within(cut, tile), row_.maxima[tile]);
      row_.workspace[tile] = by_part([&](int p) ROWSEED_LAMBDA {
        const Ints bounds = height_bound(maxima.part[p], max_logit, scale) + Ints(noise_bound(firsts.part[p]));
        lane_best = greater(bounds, lane_best);
        return Floats(bounds);
      });
    }
    return lane_best;
  }

  // Enters the blocks whose bound is in [low, high), unless the bar has passed it.
  void enter_between(int32_t low, int32_t high) {
    for (int tile = 0; tile < row_.tiles; ++tile) {
      row_.read_ahead(1);
      const auto bounds = by_part([&](int p) ROWSEED_LAMBDA { return Ints(row_.workspace[tile].part[p]); });
      const uint32_t bits = at_least(bounds, std::max(low, bar_)) & ~at_least(bounds, high);
      for_each_bit(bits, [&](int i) ROWSEED_LAMBDA {
        if (bounds[i] >= bar_)
          enter(tile * kTile + i);
      });
    }
  }

  // Bounds each token of a block, and scores those that can still win.
  __attribute__((noinline)) void enter(int block) {
    row_.read_ahead(8);
    const int64_t first_id = row_.first_id(block);
    const Logits logits = cut_.only_kept(row_.load(block), first_id);
    const uint32_t first_word = word(seed_, offset_, kBlockLane, uint32_t(first_id / kBlock));
    const uint32_t spot = word(seed_, offset_, kSpotLane, uint32_t(first_id / kBlock)) % kBlock;
    const Block<Uints> later_words = word_block(seed_, offset_, kTokenLane, first_id);
    const Ints block_bound = every<Ints>(int32_t(noise_bound(first_word)));
    const auto bounds = by_part([&](int p) ROWSEED_LAMBDA {
      const Ints away = lesser(Ints(noise_bound(later_words.part[p]) - kLaterDrop), block_bound);
      return height_bound(logits.part[p], row_.max_logit, scale_) + select(1u << spot >> p * kLanes, block_bound, away);
    });
    const uint32_t contenders = at_least(bounds, bar_);
    if (!contenders)
      return;
    const uint64_t first = exponential(first_word);
    for_each_bit(contenders, [&](uint32_t i) ROWSEED_LAMBDA {
      if (bounds[i] < bar_)
        return;
      const uint32_t id = uint32_t(first_id) + i;
      const int64_t score =
          height(logits[i], scale_) - base_ + noise(first, i == spot ? 0 : exponential(later_words[i]));
      second_ = std::max(second_, std::min<int64_t>(score, best_));
      if (score > best_ || (score == best_ && id < id_of(winner_))) {
        best_ = int32_t(score), bar_ = std::max(best_ - margin_, 0);
        winner_ = key_of(logits[i], id);
      }
    });
  }

  Row &row_;
  const uint64_t seed_, offset_;
  const float scale_;
  const Cut cut_;
  const int64_t base_;
  const int32_t margin_;
  int32_t best_ = 0; // the first token scores more, and the bound of a token that is not kept is less
  int32_t bar_ = 0;  // what a bound has to reach
  int64_t second_ = 0;
  Key winner_ = 0;
};

} // namespace rowseed::cpu
