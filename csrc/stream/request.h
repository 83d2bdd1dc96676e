// A request as its slot holds it: a row of each of two tables. These are the columns of _core/requests.py, in their
// order, and that file says what each means.
#pragma once

#include "settings.h"

namespace rowseed {

constexpr int kMaxStages = 24, kMaxEndTokens = 128;

// A sampler that comes before the draw. Those below kCut are narrowings.
// clang-format off
enum Stage : int {
  kKeep, kTypical, kEpsilon, kEta, kTopH, kTopNSigma, kXtc, kDynamicTemperature,
  kCut = 32, kCutTopK = 1, kCutTopP = 2, kCutMinP = 4,
  kPenalise = 64, kDry, kBanNgrams,
  kTempered = 128
};
enum Need : int { kNeedsBias = 1, kNeedsPenalties = 2, kNeedsRepeats = 4, kNeedsFilters = 8, kNeedsLateEdits = 16,
                  kNeedsHistory = 32 };
// clang-format on

struct RequestIntegers {
  int64_t seed, top_k, filter_order;
  int64_t needs;
  int64_t stage_count, edit_count;
  int64_t bias_count, end_count, min_tokens;
  int64_t penalty_last_n;
  int64_t dry_allowed_length, dry_penalty_last_n, breaker_words;
  int64_t no_repeat_ngram_size;
  int64_t cut_top_k, cut_filter_order;
  int64_t stages[kMaxStages];

  // These two lists follow in the table, so a copy of this struct lacks them.
  ROWSEED_INLINE const int64_t *end_tokens() const { return reinterpret_cast<const int64_t *>(this + 1); }
  ROWSEED_INLINE const int64_t *bias_tokens() const { return end_tokens() + kMaxEndTokens; }
};

struct RequestReals {
  float temperature, top_p, min_p;
  float repetition_penalty, frequency_penalty, presence_penalty;
  float dry_multiplier, dry_base;
  float cut_top_p, cut_min_p;
  float typical_p, epsilon_cutoff, eta_cutoff, top_h, top_n_sigma, xtc_probability, xtc_threshold;
  float dynatemp_range, dynatemp_exponent;

  ROWSEED_INLINE const float *bias_values() const { return reinterpret_cast<const float *>(this + 1); }
};

// A narrowing with its values.
struct Narrowing {
  Stage kind;
  float value, second;
};

ROWSEED_INLINE Narrowing narrowing_of(Stage kind, const RequestReals &reals) {
  switch (kind) {
  case kTypical: return {kind, reals.typical_p, 0};
  case kEpsilon: return {kind, reals.epsilon_cutoff, 0};
  case kEta: return {kind, reals.eta_cutoff, 0};
  case kTopH: return {kind, reals.top_h, 0};
  case kTopNSigma: return {kind, reals.top_n_sigma, 0};
  case kXtc: return {kind, reals.xtc_probability, reals.xtc_threshold};
  default: return {kind, reals.dynatemp_range, reals.dynatemp_exponent};
  }
}

// The settings that a stage works under. `draw` has those of the draw, with any dynamic temperature so far.
ROWSEED_INLINE Settings settings_of_stage(int stage, const Settings &draw, const RequestIntegers &integers,
                                          const RequestReals &reals) {
  const bool cuts = stage & kCut;
  return {draw.seed,
          draw.offset,
          stage & kTempered ? draw.temperature : 1.0f,
          cuts && stage & kCutTopK ? integers.cut_top_k : 0,
          cuts && stage & kCutTopP ? reals.cut_top_p : 1.0f,
          cuts && stage & kCutMinP ? reals.cut_min_p : 0.0f,
          integers.cut_filter_order};
}

} // namespace rowseed
