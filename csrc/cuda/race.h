// Race: the kept token with the largest height + noise.
//
// Most tokens are never scored. One random word bounds the noise of a whole block (see stream/noise.h), and with it the
// score of each token there. A first round guesses the winner's score, and scores the tokens whose bound reaches that.
// If one of them reaches it too, no other can win or tie. If not, a second round does the same with the best score so
// far.
#pragma once

#include "score.h"

namespace rowseed::cuda {

// Noise bounds are kept in quarters of a bit, rounded up, so that one fits a byte.
constexpr uint32_t kBoundUnit = kUnitsPerBit / 4;
static_assert(kMaxNoise / kBoundUnit < 255);

// Needs no logit, so it runs while the first ones are on their way.
ROWSEED_DEVICE void bound_noise() {
  const Slice slice = shared().slice;
  const uint64_t seed = shared().settings.seed, offset = shared().settings.offset;
  ROWSEED_ROLLED
  for (uint32_t block = kSpanBlocks * thread_index(); block < slice.blocks; block += kSpanBlocks * kThreads) {
    const Words<uint32_t> four = words<uint32_t>(seed, offset, kBlockLane, slice.first_id(block) / kSpan);
    Four<uint8_t> bounds;
    ROWSEED_UNROLL
    for (uint32_t j = 0; j < kSpanBlocks; ++j)
      bounds.values[j] = uint8_t(noise_bound(four.word[j]) / kBoundUnit + 1);
    four_at(slice.noise_bounds + block) = bounds;
  }
}

// A token's score and id in the form of a key, so that the largest wins. Scores count from the first token's height.
// That token is always kept, so the winner's is above 0, and one that cannot win gets the entry 0.
ROWSEED_STEP Key entry_of_token(Key key) {
  const uint64_t seed = shared().settings.seed, offset = shared().settings.offset;
  const Softmax softmax = row_softmax();
  const uint32_t id = id_of(key);
  const uint64_t first = exponential(word(seed, offset, kBlockLane, id / kBlock));
  const uint64_t later = exponential(word(seed, offset, kTokenLane, id));
  const bool at_spot = (word(seed, offset, kSpotLane, id / kBlock) ^ id) % kBlock == 0;
  const int64_t score = height(logit_of(key), softmax.scale) - height(softmax.max_logit, softmax.scale) +
                        noise(first, at_spot ? 0 : later);
  return score > 0 ? key_at(uint32_t(score), id) : 0;
}

// A score that the winner will very likely reach. Among tokens with the weight Z * 2^40, the best score is
// 16.47 + log2(Z / E) bits, for an exponential variable E. This takes E = 8, and for Z the weight of this CTA's maxima,
// which is less. So it is too high in under one row in e^8 = 3,000, and lets a few hundred tokens through.
ROWSEED_DEVICE uint32_t likely_score(Key cut) {
  constexpr uint32_t kAtOne = uint32_t((16.47 - 3) * kUnitsPerBit);
  constexpr float kOne = 1 << 14; // so that the shares of 2^17 blocks fit a word
  const Slice slice = shared().slice;
  const Softmax softmax = row_softmax();
  const float least = Threshold(in_view(cut)).past_id;
  float shares = 0;
  ROWSEED_ROLLED
  for (uint32_t block = kSpanBlocks * thread_index(); block < slice.blocks; block += kSpanBlocks * kThreads) {
    const Four<float> maxima = four_at(slice.maxima + block);
    ROWSEED_UNROLL
    for (const float maximum : maxima.values)
      shares += rough_share(softmax, maximum >= least ? maximum : -kInfinity);
  }
  const float total = fmaxf(float(reduce_in_cta<Sum>(uint32_t(shares * kOne))), kOne);
  // A float's bits are about its logarithm, in units of 2^-23.
  return kAtOne + 2 * (bit_cast<uint32_t>(total) - bit_cast<uint32_t>(kOne));
}

// Whether a logit with so much noise may reach a score. Where that is close, the four roundings are of numbers under
// 2^30, so each is off by at most 32 units. The two heights' truncations add 2.
struct Goal {
  static constexpr float kSlack = 256;
  float scale, max_height, least_score;

  ROWSEED_DEVICE Goal(Softmax softmax, uint32_t score)
      : scale(softmax.scale), max_height(softmax.max_logit * scale), least_score(float(score) - kSlack) {}

  ROWSEED_DEVICE bool in_reach(float logit, float noise) const {
    return logit * scale - max_height >= least_score - noise;
  }
};

// A bit for each token of a chunk that is at its block's spot, or whose own word leaves the goal in reach.
ROWSEED_DEVICE uint32_t pass_token_bounds(const Chunk &chunk, const Goal &goal) {
  const uint64_t seed = shared().settings.seed, offset = shared().settings.offset;
  uint32_t bits = 1u << word(seed, offset, kSpotLane, chunk.id / kBlock) % kBlock >> chunk.id % kBlock;
  ROWSEED_UNROLL
  for (uint32_t base = 0; base < kChunk; base += 4) {
    const Words<uint32_t> four = words<uint32_t>(seed, offset, kTokenLane, (chunk.id + base) / 4);
    ROWSEED_UNROLL
    for (uint32_t j = 0; j < 4; ++j)
      bits |= uint32_t(goal.in_reach(chunk.logits[base + j], float(noise_bound(four.word[j]) - kLaterDrop)))
              << (base + j);
  }
  return bits;
}

// `likely_score` lets about 256 blocks through at most. A row that comes near that is flat, and many tokens of each
// block pass its bound. Three more Philox calls for a chunk are then less work than scoring them.
constexpr uint32_t kFlatBlocks = 192;

// Scores the kept tokens that may reach `score`, and returns the best entry that this thread has found. The tokens are
// queued as far as they fit, so that few warps do the costly part.
ROWSEED_DEVICE Key race_round(Key cut, uint32_t score) {
  Shared &cta = shared();
  const Goal goal(row_softmax(), score);
  Key best = 0;
  visit(
      cut,
      [&](uint32_t block, const Four<float> &maxima, uint32_t reached) {
        const Four<uint8_t> bounds = four_at(cta.slice.noise_bounds + block);
        return reached & blocks_where(maxima, [&](float maximum, uint32_t j) {
                 return goal.in_reach(maximum, float(bounds.values[j] * kBoundUnit));
               });
      },
      [&](const Chunk &chunk, uint32_t block) {
        const float bound = float(cta.slice.noise_bounds[block] * kBoundUnit);
        uint32_t left = chunk.where([&](float logit) { return goal.in_reach(logit, bound); });
        if (cta.queued > kFlatBlocks) {
          note(kTokenBounds);
          left &= pass_token_bounds(chunk, goal);
        }
        ROWSEED_ROLLED
        for (; left; left &= left - 1) {
          const Key key = key_of(chunk.at(lowest_bit(left)), chunk.id + lowest_bit(left));
          if (const uint32_t place = shared_add(cta.own_count, 1); place < kMaxCandidates)
            cta.candidates[place] = key;
          else
            best = greater(best, entry_of_token(key));
        }
      });
  note(kScoredInPlace, cta.own_count > kMaxCandidates);
  ROWSEED_ROLLED
  for (uint32_t i = thread_index(); i < lesser(cta.own_count, kMaxCandidates); i += kThreads)
    best = greater(best, entry_of_token(cta.candidates[i]));
  return best;
}

ROWSEED_STEP uint32_t race(Key cut) {
  note(kRace);
  ROWSEED_ROLLED
  for (uint32_t score = likely_score(cut);;) {
    const Key best = race_round(cut, score);
    // The tokens that a CTA left out race as one entry with no id, which beats each of theirs. Most often it loses.
    // In a second round it has to, since the token that set the score is scored again.
    const Key winner = reduce<Max>(greater(best, key_at(score, kLastId)));
    if (is_last_thread())
      shared().own_count = 0;
    if (id_of(winner) != kLastId)
      return id_of(winner);
    note(kSecondRound);
    score = uint32_t(reduce<Max>(best) >> 32);
  }
}

} // namespace rowseed::cuda
