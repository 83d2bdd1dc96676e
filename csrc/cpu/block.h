// 32 values in vectors: the logits of a block, or one value for each block of a tile. A test of them gives 32 bits.
#pragma once

#include <algorithm>

#include "../stream/noise.h"
#include "../stream/order.h"
#include "simd.h"

namespace rowseed::cpu {

constexpr int kParts = kBlock / kLanes;
constexpr uint32_t kAllBits = 0xFFFFFFFF;

template <class Vector> struct Block {
  Vector part[kParts];

  ROWSEED_INLINE auto operator[](int i) const { return part[i / kLanes][i % kLanes]; }
};

using Logits = Block<Floats>;

// The block whose part p is make(p).
template <class Make> ROWSEED_INLINE auto by_part(Make make) {
  Block<decltype(make(0))> block;
  ROWSEED_UNROLL
  for (int p = 0; p < kParts; ++p)
    block.part[p] = make(p);
  return block;
}

// One bit a value, from the bits that test(p) gives for part p.
template <class Test> ROWSEED_INLINE uint32_t bits_by_part(Test test) {
  uint32_t bits = 0;
  ROWSEED_UNROLL
  for (int p = 0; p < kParts; ++p)
    bits |= test(p) << p * kLanes;
  return bits;
}

template <class Vector, class Scalar> ROWSEED_INLINE uint32_t at_least(const Block<Vector> &values, Scalar least) {
  return bits_by_part([&](int p) ROWSEED_LAMBDA { return at_least(values.part[p], every<Vector>(least)); });
}

// The logits whose bits are set, with `otherwise` for the rest.
ROWSEED_INLINE Logits only(uint32_t bits, const Logits &logits, float otherwise = -kInfinity) {
  const Floats rest = every<Floats>(otherwise);
  return by_part([&](int p) ROWSEED_LAMBDA { return select(bits >> p * kLanes, logits.part[p], rest); });
}

template <class Visit> ROWSEED_INLINE void for_each_bit(uint32_t bits, Visit visit) {
  for (; bits; bits &= bits - 1)
    visit(__builtin_ctz(bits));
}

// The same, faster where all the bits are often set.
template <class Visit> ROWSEED_INLINE void for_many_bits(uint32_t bits, Visit visit) {
  if (bits != kAllBits)
    return for_each_bit(bits, visit);
  _Pragma("GCC unroll 8") for (int i = 0; i < kBlock; ++i) visit(i);
}

constexpr int bytes_of(Dtype dtype) { return dtype == kFloat32 ? 4 : 2; }

// Calls visit(the logits' dtype, as a constant), so that a loop is compiled once for each.
template <class Visit> ROWSEED_INLINE void with_dtype(Dtype dtype, Visit visit) {
  dtype == kFloat32    ? visit(std::integral_constant<Dtype, kFloat32>())
  : dtype == kBfloat16 ? visit(std::integral_constant<Dtype, kBfloat16>())
                       : visit(std::integral_constant<Dtype, kFloat16>());
}

ROWSEED_INLINE Logits load_block(const char *address, Dtype dtype) {
  const auto halves = [&](int p) ROWSEED_LAMBDA { return Array::load<Halves>(address + p * sizeof(Halves)); };
  if (dtype == kFloat32)
    return by_part([&](int p) ROWSEED_LAMBDA { return Array::load<Floats>(address + p * sizeof(Floats)); });
  if (dtype == kBfloat16)
    return by_part([&](int p) ROWSEED_LAMBDA { return from_bfloat16(widen(halves(p))); });
  return by_part([&](int p) ROWSEED_LAMBDA { return widen_float16(halves(p)); });
}

// For maxima and sums. Two bfloat16 share a word, and each is one instruction from a float.
ROWSEED_INLINE Logits load_any_order(const char *address, Dtype dtype) {
  if (dtype != kBfloat16)
    return load_block(address, dtype);
  return by_part([&](int p) ROWSEED_LAMBDA {
    const Uints pairs = Array::load<Uints>(address + p / 2 * sizeof(Uints));
    return p % 2 ? Floats(pairs & 0xFFFF0000) : from_bfloat16(pairs);
  });
}

// Writes value i to column first + i of a dense row, if the row has that column.
ROWSEED_INLINE void store_block(char *row, int64_t columns, Dtype dtype, int64_t first, const Logits &values) {
  const auto write = [&](const auto &block) ROWSEED_LAMBDA {
    constexpr int64_t kBytes = sizeof block / kBlock;
    if (first >= 0 && first + kBlock <= columns)
      memcpy(row + first * kBytes, &block, sizeof block);
    else if (const int64_t from = std::max<int64_t>(first, 0), to = std::min(first + kBlock, columns); from < to)
      memcpy(row + from * kBytes, reinterpret_cast<const char *>(&block) + (from - first) * kBytes,
             (to - from) * kBytes);
  };
  if (dtype == kFloat32)
    write(values);
  else if (dtype == kBfloat16)
    write(by_part([&](int p) ROWSEED_LAMBDA { return narrow_bfloat16(values.part[p]); }));
  else
    write(by_part([&](int p) ROWSEED_LAMBDA { return narrow_float16(values.part[p]); }));
}

// A prefix of the stream's order: the tokens above a logit, and those that equal it up to an id.
struct Cut {
  float logit = -kLargest;
  int64_t last_id = kLastId;

  static Cut through(Key key) { return {logit_of(key), id_of(key)}; }
  static Cut before(Key key) { return {logit_of(key), int64_t(id_of(key)) - 1}; }

  bool keeps_all() const { return logit == -kLargest && last_id == kLastId; }
  bool keeps(float value, int64_t id) const { return value > logit || (value == logit && id <= last_id); }
  bool keeps(Key key) const { return keeps(logit_of(key), id_of(key)); }

  // The bits of the values that are kept, where value i has the id first_id + i.
  ROWSEED_INLINE uint32_t keeps(const Logits &values, int64_t first_id) const {
    const int64_t ties = last_id - first_id + 1;
    if (ties >= kBlock)
      return at_least(values, logit);
    const uint32_t higher =
        bits_by_part([&](int p) ROWSEED_LAMBDA { return above(values.part[p], every<Floats>(logit)); });
    return ties <= 0 ? higher : higher | (at_least(values, logit) & ((1u << ties) - 1));
  }

  // The values, with -inf for those that are not kept. Only the block of last_id needs their bits.
  ROWSEED_INLINE Logits only_kept(const Logits &values, int64_t first_id) const {
    const int64_t ties = last_id - first_id + 1;
    const Floats least = every<Floats>(logit), none = every<Floats>(-kInfinity);
    if (ties >= kBlock)
      return by_part([&](int p) ROWSEED_LAMBDA { return values.part[p] >= least ? values.part[p] : none; });
    if (ties <= 0)
      return by_part([&](int p) ROWSEED_LAMBDA { return values.part[p] > least ? values.part[p] : none; });
    return only(keeps(values, first_id), values);
  }
};

constexpr Cut kNoTokens{kInfinity, 0};

inline Cut shorter(Cut a, Cut b) { return a.keeps(b.logit, b.last_id) ? b : a; }
inline Cut longer(Cut a, Cut b) { return a.keeps(b.logit, b.last_id) ? a : b; }

} // namespace rowseed::cpu
