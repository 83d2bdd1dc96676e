// Attention, in an order that depends on nothing but the keys that a query sees.
//
// A score is one chain of fused multiply-adds along the head, times the scale. A key's weight is e^(score - top),
// rounded to float32. The weights are summed in float64, and each output is one chain over the keys, both in the keys'
// order. An output is its chain over that sum, or 0 for a query that sees no key.
//
// Each query has a lane of its own, so no sum crosses lanes. A key that only its neighbours see has the weight 0, which
// leaves its sums as they are. So neither padding nor later tokens can matter.
#pragma once

#include <cfloat>

#include "functions.h"

namespace rowseed::invariant {

// query is [B, heads, T, D], key is [B, groups, S, D], value is [B, groups, S, E], and out is [B, T, heads, E].
// sees is [B, 1, T, S], with its last axis contiguous.
struct Attention {
  Tensor query, key, value, sees;
  float scale, softcap; // 0 for no cap
  float *out;

  int64_t heads_a_group() const { return query.size[1] / key.size[1]; }
};

// Queries of one request that read the same keys and values: the heads of a group, position after position.
template <int vectors> class QueryTile {
public:
  static constexpr int kQueries = vectors * kWidth;

  QueryTile(const Attention &call, int64_t request, int64_t group) : call_(call), request_(request), group_(group) {}

  void attend(int64_t first, int count) {
    first_ = first, count_ = count;
    list_keys(), score(), weigh();
    // 0 times a value that is not finite is NaN, so a neighbour's key may have spoilt a lane. Alone, it has none.
    if (!mix() && count > 1)
      for (int lane = 0; lane < count; ++lane)
        attend(first + lane, 1);
  }

private:
  static constexpr int kChains = kWidth == 16 ? 8 : 8 / vectors; // for each vector: enough to hide the latency
  static constexpr int kKeysAtOnce = 32;                         // whose values stay in the first cache
  static constexpr double kNegligible = -64; // a lower exponent gives the weight 0, and not a slow subnormal

  int64_t position(int lane) const { return (first_ + lane) / call_.heads_a_group(); }
  int64_t head(int lane) const { return group_ * call_.heads_a_group() + (first_ + lane) % call_.heads_a_group(); }

  // For each i in turn, sums[j] += scalars[i * step + j * chain_step] * lanes[i].
  static ROWSEED_INLINE void chain(const float *scalars, int64_t step, int64_t chain_step, const Floats *lanes,
                                   int64_t count, bool continues, Floats *sums) {
    Floats held[kChains * vectors];
    ROWSEED_UNROLL_FULLY
    for (int n = 0; n < kChains * vectors; ++n)
      held[n] = continues ? sums[n] : Floats{};
    for (int64_t i = 0; i < count; ++i, scalars += step, lanes += vectors) {
      ROWSEED_UNROLL_FULLY
      for (int n = 0; n < kChains * vectors; ++n)
        held[n] = fused(every<Floats>(scalars[n / vectors * chain_step]), lanes[n % vectors], held[n]);
    }
    ROWSEED_UNROLL_FULLY
    for (int n = 0; n < kChains * vectors; ++n)
      sums[n] = held[n];
  }

  // Finds the keys that some query sees, and for each, the lanes that see it.
  [[gnu::noinline]] void list_keys() {
    const int64_t length = call_.key.size[2];
    seen_by_.assign(length, 0), keys_.clear();
    for (int lane = 0; lane < count_;) {
      const int64_t shared = position(lane);
      uint32_t lanes = 0, *seen_by = seen_by_.data();
      for (; lane < count_ && position(lane) == shared; ++lane)
        lanes |= 1u << lane;
      const char *sees = call_.sees.row(request_, 0, shared);
      for (int64_t key = 0; key < length; ++key)
        seen_by[key] |= sees[key] ? lanes : 0;
    }
    for (int64_t key = 0; key < length; ++key)
      if (seen_by_[key])
        keys_.push_back(key);
  }

  // Up to `most` listed rows of the keys or values, as floats. What lies past them feeds only sums that are not read.
  const float *widen(const Tensor &tensor, int64_t first, int64_t most) {
    const int64_t depth = tensor.columns(), listed = keys_.size(), bytes = depth * bytes_of(tensor.dtype);
    float *rows = rows_.floats(most * depth + kChains);
    for (int64_t n = first; n < std::min(first + most, listed); ++n) {
      tensor.widen(tensor.row(request_, group_, keys_[n]), 0, depth, rows + (n - first) * depth);
      const char *ahead = tensor.row(request_, group_, keys_[std::min(n + most, listed - 1)]);
      for (int64_t byte = 0; byte < bytes; byte += 64)
        __builtin_prefetch(ahead + byte, 0, 2);
    }
    return rows;
  }

  [[gnu::noinline]] void score() {
    const int64_t depth = call_.query.columns(), listed = keys_.size();
    Floats *queries = by_feature_.vectors(depth * vectors);
    std::fill_n(queries, depth * vectors, Floats{});
    for (int lane = 0; lane < count_; ++lane) {
      float *row = rows_.floats(depth);
      call_.query.widen(call_.query.row(request_, head(lane), position(lane)), 0, depth, row);
      for (int64_t d = 0; d < depth; ++d)
        reinterpret_cast<float *>(queries)[d * kQueries + lane] = row[d];
    }
    by_key_ = scores_.vectors((listed + kChains) * vectors);
    for (int64_t n = 0; n < listed; n += kChains)
      chain(widen(call_.key, n, kChains), 1, depth, queries, depth, false, by_key_ + n * vectors);
  }

  // Turns the scores into weights.
  [[gnu::noinline]] void weigh() {
    const int64_t listed = keys_.size();
    float *scores = reinterpret_cast<float *>(by_key_);
    for (int64_t i = 0; i < listed * vectors; ++i)
      by_key_[i] *= call_.scale;
    if (const double cap = call_.softcap)
      for (int64_t i = 0; i < listed * kQueries; ++i)
        scores[i] = float(hyperbolic_tangent(scores[i] / cap) * cap);

    Words bits;
    for (int lane = 0; lane < kWidth; ++lane)
      bits[lane] = 1u << lane;
    for (int v = 0; v < vectors; ++v) {
      Floats top = every<Floats>(-FLT_MAX);
      for (int64_t n = 0; n < listed; ++n) {
        Floats &score = by_key_[n * vectors + v];
        score = (bits & (seen_by_[keys_[n]] >> v * kWidth)) != 0 ? score : every<Floats>(-INFINITY);
        top = score > top ? score : top;
      }
      for (int64_t n = 0; n < listed; ++n)
        by_key_[n * vectors + v] -= top;
    }
    for (int64_t i = 0; i < listed * kQueries; ++i) {
      const double exponent = scores[i], weight = exponential(exponent);
      scores[i] = float(exponent < kNegligible ? 0 : weight);
    }
    std::fill_n(totals_, kQueries, 0.);
    for (int64_t n = 0; n < listed; ++n) {
#pragma GCC unroll 1 // so that the lanes become a vector
      for (int lane = 0; lane < kQueries; ++lane)
        totals_[lane] += scores[n * kQueries + lane];
    }
  }

  // Writes the outputs, and says whether all are finite.
  [[gnu::noinline]] bool mix() {
    const int64_t depth = call_.value.columns(), listed = keys_.size();
    Floats *sums = by_feature_.vectors((depth + kChains) * vectors);
    for (int64_t n = 0; n < listed; n += kKeysAtOnce) {
      const float *values = widen(call_.value, n, kKeysAtOnce);
      const int64_t count = std::min<int64_t>(kKeysAtOnce, listed - n);
      for (int64_t d = 0; d < depth; d += kChains)
        chain(values + d, depth, 1, by_key_ + n * vectors, count, n > 0, sums + d * vectors);
    }
    bool finite = true;
    for (int lane = 0; lane < count_; ++lane) {
      const int64_t row = (request_ * call_.query.size[2] + position(lane)) * call_.query.size[1] + head(lane);
      const double total = totals_[lane], inverse = 1 / total;
      for (int64_t d = 0; d < depth; ++d) {
        // Adding 0 drops the sign of a sum that underflowed, which a weight of 0 may or may not have kept.
        const float sum = total == 0 ? 0 : reinterpret_cast<float *>(sums)[d * kQueries + lane] + 0.f;
        finite &= std::fabs(sum) <= FLT_MAX;
        call_.out[row * depth + d] = total == 0 ? 0 : float(sum * inverse);
      }
    }
    return finite;
  }

  const Attention &call_;
  const int64_t request_, group_;
  int64_t first_;
  int count_;
  Floats *by_key_; // the scores, and then the weights
  double totals_[kQueries];
  Scratch &rows_ = memory().rows, &scores_ = memory().scores, &by_feature_ = memory().by_feature;
  std::vector<uint32_t> &seen_by_ = memory().seen_by;
  std::vector<int64_t> &keys_ = memory().keys;

  struct Memory {
    Scratch rows, scores, by_feature;
    std::vector<uint32_t> seen_by;
    std::vector<int64_t> keys;
  };
  static Memory &memory() {
    static thread_local Memory own;
    return own;
  }
};

inline void attention(int threads, const Attention &call) {
  constexpr int kMost = QueryTile<2>::kQueries;
  const int64_t groups = call.key.size[1], queries = call.query.size[2] * call.heads_a_group();
  const int64_t tiles = ceil_div(queries, kMost), cost = 16 * call.key.size[2] * call.key.size[3];
  for_each(threads, call.query.size[0] * groups * tiles, cost, [&](int64_t item) {
    const int64_t request = item / tiles / groups, group = item / tiles % groups, first = item % tiles * kMost;
    if (const int count = int(std::min<int64_t>(kMost, queries - first)); count > kWidth)
      QueryTile<2>(call, request, group).attend(first, count);
    else
      QueryTile<1>(call, request, group).attend(first, count);
  });
}

} // namespace rowseed::invariant
