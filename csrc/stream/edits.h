// What the penalties and DRY do to one logit: "Penalties" and "Repeats" in docs/stream.md. An edit takes the logit as
// it is stored, so +inf stays +inf, and a dead one stays dead.
#pragma once

#include "request.h"

namespace rowseed {

// Of a token in the prompt or the output, where the output has it `times` times.
template <class Real>
ROWSEED_INLINE Real penalised(Real logit, float repetition, float frequency, float presence, Real times) {
  logit = logit > 0 ? logit / repetition : logit * repetition;
  return times > 0 ? logit - frequency * times - presence : logit;
}

ROWSEED_INLINE float penalised(float logit, float repetition, float frequency, float presence, int64_t times) {
  return penalised<float>(logit, repetition, frequency, presence, float(times));
}

constexpr int kMaxExponent = 1023;

// DRY, or the ban on n-grams.
struct Repeats {
  float multiplier, base;
  int64_t allowed_length, window; // -1 for all of the history
  int64_t breaker_words;

  static ROWSEED_INLINE Repeats of(int stage, const RequestIntegers &integers, const RequestReals &reals) {
    if (stage == kBanNgrams)
      return {kInfinity, 1, integers.no_repeat_ngram_size - 1, -1, 0};
    return {reals.dry_multiplier, reals.dry_base, integers.dry_allowed_length, integers.dry_penalty_last_n,
            integers.breaker_words};
  }

  // A multiplier can round to 0 in float32.
  ROWSEED_INLINE bool is_on() const { return multiplier > 0; }

  // What a token loses that would continue a repeat of `exponent` tokens more than are allowed, up to kMaxExponent.
  ROWSEED_INLINE float penalty(uint32_t exponent) const {
    float power = 1;
    for (float square = base; exponent; exponent >>= 1, square *= square)
      power *= exponent & 1 ? square : 1;
    return lesser(multiplier * power, greater(multiplier, 0x1p126f));
  }
};

} // namespace rowseed
