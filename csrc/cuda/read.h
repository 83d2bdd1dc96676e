// Reads logits as the stream does, in any dtype and layout: NaN, -inf and masked tokens are dead, and +inf is the
// largest finite float. Widening a 16-bit float is exact.
#pragma once

#include "shared.h"

namespace rowseed::cuda {

ROWSEED_DEVICE uint32_t mask_word(const Source &source, uint32_t id) {
  return source.allowed ? load_global<uint32_t>(source.allowed + id / kBlock * source.allowed_stride) : ~0u;
}

ROWSEED_DEVICE float low_half(Dtype dtype, uint32_t pair) {
  return dtype == kBfloat16 ? from_bfloat16(pair) : widen_float16(pair & 0xFFFF);
}

ROWSEED_DEVICE float high_half(Dtype dtype, uint32_t pair) {
  return dtype == kBfloat16 ? bit_cast<float>(pair & 0xFFFF0000) : widen_float16(pair >> 16);
}

ROWSEED_DEVICE constexpr uint32_t item_bytes(Dtype dtype) { return dtype == kFloat32 ? 4 : 2; }
template <Dtype kDtype> constexpr uint32_t kItemBytes = kDtype == kFloat32 ? 4 : 2;

// Element `j` of loaded words.
template <Dtype kDtype> ROWSEED_DEVICE float unpack(const uint32_t *words, uint32_t j) {
  if constexpr (kDtype == kFloat32)
    return bit_cast<float>(words[j]);
  else
    return j % 2 ? high_half(kDtype, words[j / 2]) : low_half(kDtype, words[j / 2]);
}

ROWSEED_DEVICE float stored_logit(const Source &source, uint32_t id) {
  const char *address = source.logits + id * source.logit_stride;
  return source.dtype == kFloat32 ? load_global<float>(address)
                                  : low_half(source.dtype, load_global<uint16_t>(address));
}

// One token's logit as the stream reads it. An id past the vocabulary is dead.
ROWSEED_DEVICE float read_logit(uint32_t id) {
  const Source &source = shared().source;
  if (id >= source.vocab)
    return -kInfinity;
  const uint32_t mask = mask_word(source, id);
  const float stored = stored_logit(source, id);
  return mask >> id % kBlock & 1 ? live_logit(stored) : -kInfinity;
}

// A cut as two floats, so that one comparison finds both the dead tokens and those after the cut.
struct Threshold {
  uint32_t cut_id;
  float through_id, past_id; // the least stored value that is kept, up to the cut's id and past it

  // A stored +inf is read as kLargest, so a threshold above that has to be one that nothing reaches.
  static ROWSEED_DEVICE float least_at(uint32_t level) { return level > level_of(kLargest) ? NAN : logit_at(level); }

  ROWSEED_DEVICE explicit Threshold(Key cut)
      : cut_id(id_of(cut)), through_id(least_at(uint32_t(cut >> 32))), past_id(least_at(uint32_t(cut >> 32) + 1)) {}

  // Exact for this id. For later ids it may let ties with the cut through.
  ROWSEED_DEVICE float least(uint32_t id) const { return id <= cut_id ? through_id : past_id; }
  ROWSEED_DEVICE bool splits_chunk(uint32_t first_id) const { return (first_id ^ cut_id) < kChunk; }
};

// Eight neighbouring tokens. The dead are -inf or NaN, and a zero keeps its sign.
struct Chunk {
  uint32_t id;
  float logits[kChunk];

  // Selects, since an index would put the array in local memory.
  ROWSEED_DEVICE float at(uint32_t j) const {
    const auto of_four = [&](const float *four) {
      return j & 2 ? (j & 1 ? four[3] : four[2]) : (j & 1 ? four[1] : four[0]);
    };
    return j & 4 ? of_four(logits + 4) : of_four(logits);
  }

  ROWSEED_DEVICE void set(uint32_t j, float logit) {
    ROWSEED_UNROLL
    for (uint32_t each = 0; each < kChunk; ++each)
      logits[each] = each == j ? logit : logits[each];
  }

  // A bit for each token that passes a test.
  template <class Test> ROWSEED_DEVICE uint32_t where(Test test) const {
    uint32_t bits = 0;
    ROWSEED_UNROLL
    for (uint32_t j = 0; j < kChunk; ++j)
      bits |= uint32_t(test(logits[j])) << j;
    return bits;
  }
};

template <Dtype kDtype> ROWSEED_DEVICE void load_chunk(const char *address, uint32_t *words) {
  load_wide(address, words);
  if constexpr (kDtype == kFloat32)
    load_wide(address + 16, words + 4);
}

template <Dtype kDtype> ROWSEED_DEVICE void unpack_chunk(const uint32_t *words, Chunk &chunk) {
  ROWSEED_UNROLL
  for (uint32_t j = 0; j < kChunk; ++j)
    chunk.logits[j] = unpack<kDtype>(words, j);
}

// A chunk of any layout, a token at a time. Those past the vocabulary get every bit set, which is NaN.
template <class Stored> ROWSEED_DEVICE void load_each(const Source &source, uint32_t id, uint32_t *words) {
  const char *address = source.logits + id * source.logit_stride;
  ROWSEED_UNROLL
  for (uint32_t j = 0; j < kChunk; ++j, address += source.logit_stride)
    words[j] = id + j < source.vocab ? load_global<Stored>(address) : ~0u;
  if constexpr (sizeof(Stored) == 2) {
    ROWSEED_UNROLL
    for (uint32_t j = 0; j < kChunk / 2; ++j)
      words[j] = (words[2 * j] & 0xFFFF) | words[2 * j + 1] << 16;
  }
}

// A chunk of one of the slice's blocks. The dead tokens, and those after the threshold's cut, come out as -inf.
// `alter(chunk)` gets the stored values first.
template <class Alter>
ROWSEED_DEVICE Chunk read_chunk(const Source &source, uint32_t id, const Threshold &threshold, Alter alter) {
  const uint32_t allowed = mask_word(source, lesser(id, source.vocab - 1)) >> id % kBlock & 0xFF;
  uint32_t words[kChunk];
  Chunk chunk;
  chunk.id = id;
  if (source.dtype == kFloat32) {
    id < source.wide_end ? load_chunk<kFloat32>(source.logits + id * 4, words) : load_each<uint32_t>(source, id, words);
    unpack_chunk<kFloat32>(words, chunk);
  } else {
    id < source.wide_end ? load_wide(source.logits + id * 2, words) : load_each<uint16_t>(source, id, words);
    source.dtype == kBfloat16 ? unpack_chunk<kBfloat16>(words, chunk) : unpack_chunk<kFloat16>(words, chunk);
  }
  alter(chunk);
  if (allowed != 0xFF || threshold.splits_chunk(id)) {
    ROWSEED_UNROLL
    for (uint32_t j = 0; j < kChunk; ++j)
      if (!(allowed >> j & 1) || !(chunk.logits[j] >= threshold.least(id + j)))
        chunk.logits[j] = -kInfinity;
  }
  const float least = threshold.least(id);
  ROWSEED_UNROLL
  for (float &logit : chunk.logits)
    logit = logit >= least ? fminf(logit, kLargest) : -kInfinity;
  return chunk;
}

} // namespace rowseed::cuda
