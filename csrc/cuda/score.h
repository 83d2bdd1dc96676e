// Score: counts and weights of the tokens that a cut keeps, and the first tokens with their log-probabilities.
//
// Counts and weights are integers, and exact. The estimate of a weight is not, so it is only used as an interval that
// holds the exact sum.
#pragma once

#include "select.h"

namespace rowseed::cuda {

ROWSEED_STEP uint32_t count_tokens(Key cut) {
  uint32_t count = 0;
  visit_all(cut, [&](const Chunk &chunk) {
    ROWSEED_UNROLL
    for (const float logit : chunk.logits)
      count += logit > -kInfinity;
  });
  return uint32_t(reduce<Sum>(count));
}

// `Softmax::weight`, in half the instructions.
struct Weights {
  Softmax softmax;
  // A multiply-add takes a 64-bit addend from two registers. nvcc would fill them with a known constant before every
  // use, so each coefficient gets a zero added that it cannot see: the scale's sign.
  static constexpr int kSteps = 5;
  uint64_t addends[kSteps];
  uint32_t last;

  ROWSEED_DEVICE explicit Weights(Softmax softmax) : softmax(softmax) {
    constexpr uint32_t kCoefficients[kSteps + 1] = {ROWSEED_POWER_COEFFICIENTS};
    last = kCoefficients[kSteps];
    ROWSEED_UNROLL
    for (int i = 0; i < kSteps; ++i)
      addends[i] = (uint64_t(kCoefficients[i]) << 32) + (bit_cast<int32_t>(softmax.scale) >> 31);
  }

  ROWSEED_DEVICE uint64_t of(float logit) const {
    const uint32_t gap = softmax.gap(logit), fraction = power_fraction(gap);
    uint32_t mantissa = last;
    ROWSEED_UNROLL
    for (int i = kSteps - 1; i >= 0; --i)
      mantissa = uint32_t((uint64_t(mantissa) * fraction + addends[i]) >> 32);
    // From the upper word, the mantissa has 22 bits further to go than from 10 bits up.
    return shift_right(uint64_t(mantissa) << 32, power_shift(gap + 22 * kUnitsPerBit));
  }
};

ROWSEED_STEP uint64_t weigh_tokens(Softmax softmax, Key cut) {
  const Weights weights(softmax);
  uint64_t total = 0;
  visit_or_sweep(
      cut,
      [&](const Four<float> &maxima, uint32_t reached) {
        // A token more than 40 bits below the largest weighs nothing.
        return reached &
               blocks_where(maxima, [&](float maximum, uint32_t) { return softmax.gap(maximum) <= 40 * kUnitsPerBit; });
      },
      [&](const Chunk &chunk) {
        ROWSEED_UNROLL
        for (const float logit : chunk.logits)
          total += weights.of(logit);
      });
  return reduce<Sum>(total);
}

// What is known of an exact sum of weights.
struct Interval {
  uint64_t low, high;
};

// An estimate's relative error is below 1e-6: 2.4e-7 from the hardware's exp2, 4.2e-7 from adding eight floats, 1e-7
// from the stream's polynomial and 4e-8 from its truncated gap. The margin is 3.8e-6. Besides, the stream rounds each
// weight down to an integer, and the estimate each chunk's sum.
ROWSEED_DEVICE Interval around(uint64_t estimate) {
  const uint64_t margin = (estimate >> 18) + 2 * shared().source.vocab;
  return {estimate - lesser(estimate, margin), estimate + margin};
}

// About a token's weight over 2^40. That of a dead token is 0.
ROWSEED_DEVICE float rough_share(Softmax softmax, float logit) {
  return rough_exp2(fmaxf((logit - softmax.max_logit) * (softmax.scale * (1.0f / kUnitsPerBit)), -kInfinity));
}

struct Estimate {
  uint64_t kept, total;
};

// The weights of the tokens that `cut` keeps, and of those that `outer_cut` keeps, in a third of the work of exact
// ones. Unless `whole`, it reads only the blocks that `cut` reaches, and the total is of their tokens up to `cut` and
// the other blocks' maxima. That is a part of the true total.
ROWSEED_STEP Estimate estimate_weights(Key cut, Key outer_cut, bool whole) {
  const Softmax softmax = row_softmax();
  const Threshold threshold(cut);
  const float outer_least = Threshold(in_view(outer_cut)).past_id;
  Estimate sums = {};
  visit_or_sweep(
      whole ? outer_cut : cut,
      [&](const Four<float> &maxima, uint32_t reached) {
        float shares = 0;
        ROWSEED_UNROLL
        for (uint32_t j = 0; j < kSpanBlocks; ++j)
          if (!whole && !(reached >> j & 1) && maxima.values[j] >= outer_least)
            shares += rough_share(softmax, maxima.values[j]);
        sums.total += uint64_t(shares * 0x1p40f);
        return reached;
      },
      [&](const Chunk &chunk) {
        const float least = threshold.least(chunk.id);
        float shares[kChunk], kept = 0, total = 0;
        ROWSEED_UNROLL
        for (uint32_t j = 0; j < kChunk; ++j) {
          total += shares[j] = rough_share(softmax, chunk.logits[j]);
          if (chunk.logits[j] >= least)
            kept += shares[j];
        }
        if (threshold.splits_chunk(chunk.id)) {
          kept = 0;
          ROWSEED_UNROLL
          for (uint32_t j = 0; j < kChunk; ++j)
            kept += chunk.logits[j] >= threshold.least(chunk.id + j) ? shares[j] : 0;
        }
        sums.kept += uint64_t(kept * 0x1p40f);
        sums.total += uint64_t(total * 0x1p40f);
      });
  return {reduce<Sum>(sums.kept), reduce<Sum>(sums.total)};
}

ROWSEED_DEVICE void pad_top(const Call &call, int64_t request, uint32_t done, float logprob) {
  ROWSEED_ROLLED
  for (uint32_t i = done + thread_index(); i < call.top_n() && team_rank() == 0; i += kThreads) {
    call.outputs.top_tokens.store(kNoToken, request, i);
    call.outputs.top_logprobs.store(logprob, request, i);
  }
}

// The first `top_n` tokens of those that `counted` keeps, a page at a time.
ROWSEED_DEVICE void write_top(const Call &call, int64_t request, Softmax softmax, Key counted, uint64_t total) {
  uint32_t done = 0;
  Key previous = 0;
  while (done < call.top_n()) {
    const uint32_t wanted = lesser(call.top_n() - done, kMaxCandidates);
    const uint32_t length = gather_next(counted, wanted, done, previous);
    ROWSEED_ROLLED
    for (uint32_t i = thread_index(); i < length && team_rank() == 0; i += kThreads) {
      const Key key = shared().candidates[i];
      call.outputs.top_tokens.store(int64_t(id_of(key)), request, done + i);
      call.outputs.top_logprobs.store(softmax.logprob(logit_of(key), total), request, done + i);
    }
    done += length;
    if (length < wanted)
      break;
    previous = shared().candidates[length - 1];
  }
  pad_top(call, request, done, -kInfinity);
}

} // namespace rowseed::cuda
