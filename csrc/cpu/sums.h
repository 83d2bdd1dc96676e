// The number and the weight of the tokens in a prefix of the order. These are integer sums, so each lane keeps its own,
// and the blocks and a block's logits may come in any order.
#pragma once

#include "routes.h"
#include "weight_table.h"

namespace rowseed::cpu {

// A sum over a row's weights is a struct with add(logits) and total(), as this one and estimate.h's.
template <bool with_moment> struct ExactSum {
  const Softmax softmax;
  Longs weights{}, moments{};

  ROWSEED_INLINE void add(const Logits &logits) {
    constexpr int kAtOnce = std::min(kParts, with_moment ? 2 : 4); // more would not fit the registers
    ROWSEED_UNROLL
    for (int p = 0; p < kParts; p += kAtOnce) {
      const auto terms = weights_of<kAtOnce, with_moment>(softmax, logits.part + p);
      ROWSEED_UNROLL
      for (size_t i = 0; i < terms.size(); ++i)
        (i < 2 * kAtOnce ? weights : moments) += terms[i];
    }
  }

  ROWSEED_INLINE Sums total() const {
    Sums sums{};
    for (int i = 0; i < kLanes / 2; ++i)
      sums = merge(sums, {0, weights[i], 0, moments[i]});
    return sums;
  }
};

inline int64_t count_within(Row &row, Cut cut) {
  int64_t count = 0;
  row.visit_blocks(cut, [&](int block) ROWSEED_LAMBDA {
    count += __builtin_popcount(cut.keeps(row.load(block), row.first_id(block)));
    return true;
  });
  return count;
}

template <class Sum, bool reads_ahead = true>
__attribute__((noinline)) auto sum_within(Row &row, const Softmax &softmax, Cut cut) {
  Sum sum{softmax};
  row.visit_logits<reads_ahead>(cut, [&](const Logits &logits) ROWSEED_LAMBDA { sum.add(logits); });
  return sum.total();
}

// AVX-512 weighs a logit about as fast as it could be looked up.
inline bool may_look_up(const Row &row, Cut cut) { return kLanes < 16 && row.dtype == kBfloat16 && row.is_plain(cut); }

// The fields of Sums that depend on weights.
template <bool with_moment = false> Sums sums_within(Row &row, const Softmax &softmax, Cut cut) {
  if (may_look_up(row, cut)) {
    if (WeightTable<with_moment> table(row, softmax); table.saves_time()) {
      row.routes |= kWeighByTable;
      table.fill();
      ExactSum<with_moment> edges{softmax};
      Sums tiles{};
      const auto add_tile = [&](int first) { tiles = merge(tiles, table.weigh(row.address(first, kBfloat16))); };
      row.visit_logits(cut, [&](const Logits &logits) { edges.add(logits); }, add_tile);
      return merge(edges.total(), tiles);
    }
  }
  return sum_within<ExactSum<with_moment>>(row, softmax, cut);
}

} // namespace rowseed::cpu
