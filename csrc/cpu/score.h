// The score: log-probabilities, entropy, ranks and the top n tokens.
//
// A log-probability needs the token's own logit and one integer, the total weight. Its rank is a count, and the top n
// are a prefix of the order. So none depends on how the row was split or in which order it was read.
#pragma once

#include <cmath>

#include "sampler.h"

namespace rowseed::cpu {

// The log-probabilities of a row.
struct Distribution {
  Softmax softmax{};
  Cut counted = kNoTokens; // the tokens in the total; as here for a row with no token
  Sums sums{0, 1, 0};

  bool exists() const { return counted.logit < kInfinity; }

  // Of an open row that has a token.
  static Distribution of(Sampler &sampler, bool with_entropy = false) {
    const Softmax softmax{sampler.row.max_logit, scale_of(sampler.settings, sampler.batch.mode)};
    const Cut counted = sampler.batch.mode == kFiltered ? sampler.filters().kept() : Cut{};
    return {softmax, counted, (with_entropy ? sums_within<true> : sums_within<false>)(sampler.row, softmax, counted)};
  }

  float logprob(float logit, int64_t id) const {
    return counted.keeps(logit, id) ? softmax.logprob(logit, sums.weight) : -kInfinity;
  }
  float logprob(Key key) const { return logprob(logit_of(key), id_of(key)); }
};

// Fills `tokens`, `logprobs`, `ranks`, `top_tokens` and `top_logprobs`, for the token that the sampler has just drawn.
inline void score_drawn(Sampler &sampler, const Outputs &outputs, int64_t number, int64_t token) {
  std::vector<Key> &candidates = sampler.candidates;
  const bool has_token = token != kNoToken;
  const int64_t top_n = outputs.top_tokens.size[1];
  int64_t rank = kNoToken, listed = 0;
  float logprob = NAN;
  if (has_token) {
    const Distribution distribution = Distribution::of(sampler);
    const Key drawn = key_of(sampler.row.logit(token), uint32_t(token));
    logprob = distribution.logprob(drawn);
    rank = count_within(sampler.row, Cut::through(drawn));
    if (top_n)
      find_candidates(sampler.row, top_n, candidates);
    for (; top_n && listed < int64_t(candidates.size()) && distribution.counted.keeps(candidates[listed]); ++listed) {
      outputs.top_tokens.store<int64_t>(id_of(candidates[listed]), number, listed);
      outputs.top_logprobs.store(distribution.logprob(candidates[listed]), number, listed);
    }
  }
  outputs.tokens.store(token, number);
  outputs.logprobs.store(logprob, number);
  outputs.ranks.store(rank, number);
  for (; listed < top_n; ++listed) {
    outputs.top_tokens.store(kNoToken, number, listed);
    outputs.top_logprobs.store<float>(has_token ? -kInfinity : NAN, number, listed);
  }
}

// A negative id is padding, and one beyond the row has NaN. logprob(j, id) gives the value of any other.
template <class Logprob>
void store_scores(const Batch &batch, const Outputs &outputs, int64_t b, int64_t t, const Distribution &distribution,
                  int64_t vocab, Logprob logprob) {
  const auto &[softmax, counted, sums] = distribution;
  const std::array<float, kSummaryFields> summary{
      softmax.max_logit,     softmax.scale, float(sums.weight), counted.logit, float(std::min(counted.last_id, vocab)),
      float(sums.mean_gap())};
  outputs.summary.store(summary, b, t);
  if (outputs.entropy.data)
    outputs.entropy.store(distribution.exists() ? float(sums.entropy()) * kNatsPerUnit : NAN, b, t);
  for (int64_t j = 0; j < batch.scored.size[2]; ++j) {
    const int64_t id = batch.scored.integer(b, t, j);
    outputs.scores.store<float>(id < 0 ? 0 : distribution.exists() && id < vocab ? logprob(j, id) : NAN, b, t, j);
  }
}

// Fills `scores`, `summary` and `entropy`.
inline void score_given(Sampler &sampler, const Outputs &outputs, int64_t b, int64_t t) {
  const Distribution distribution =
      sampler.open(b, t) ? Distribution::of(sampler, outputs.entropy.data) : Distribution{};
  const auto logprob = [&](int64_t, int64_t id) { return distribution.logprob(sampler.row.logit(id), id); };
  store_scores(sampler.batch, outputs, b, t, distribution, sampler.batch.columns, logprob);
}

} // namespace rowseed::cpu
