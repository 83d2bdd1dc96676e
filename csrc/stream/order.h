// The stream's order of tokens, as one integer a token.
#pragma once

#include "platform.h"

namespace rowseed {

constexpr float kInfinity = __builtin_huge_valf();
constexpr float kLargest = 0x1.fffffep127f;
constexpr int64_t kNoToken = -1;

// A logit as the stream reads it: -inf if it is dead, and never +inf or -0.
template <class Real> ROWSEED_INLINE Real live_logit(Real stored) {
  return lesser(greater(stored, every<Real>(-kInfinity)), every<Real>(kLargest)) + 0.0f;
}

// An unsigned integer that rises with a live logit.
template <class Word = uint32_t> ROWSEED_INLINE Word level_of(typename Lanes<Word>::Real logit) {
  const Word bits = bit_cast<Word>(logit + 0.0f);
  return bits ^ ((0u - (bits >> 31)) | 0x80000000u);
}

ROWSEED_INLINE float logit_at(uint32_t level) {
  return bit_cast<float>(level ^ (level >> 31 ? 0x80000000u : 0xFFFFFFFFu));
}

// A token with a larger key comes earlier. Each filter keeps the tokens whose key is at least some key: its cut.
using Key = uint64_t;

constexpr uint32_t kLastId = 0xFFFFFFFF;
constexpr Key kEveryLiveToken = Key(0x00800000) << 32; // key_of(-kLargest, kLastId)

ROWSEED_INLINE Key key_at(uint32_t level, uint32_t id) { return Key(level) << 32 | ~id; }
ROWSEED_INLINE Key key_of(float logit, uint32_t id) { return key_at(level_of(logit), id); }
ROWSEED_INLINE float logit_of(Key key) { return logit_at(uint32_t(key >> 32)); }
ROWSEED_INLINE uint32_t id_of(Key key) { return ~uint32_t(key); }

} // namespace rowseed
