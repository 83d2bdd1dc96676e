// Reads the tokens of chosen groups, in any dtype and layout.
#pragma once

#include "shared.h"

namespace rowseed::cuda {

constexpr uint32_t kChunk = 8, kChunksPerGroup = kGroup / kChunk;

ROWSEED_DEVICE uint32_t mask_word(const Source &source, uint32_t id) {
  return source.allowed ? load_global<uint32_t>(source.allowed + id / kGroup * source.allowed_stride) : ~0u;
}

ROWSEED_DEVICE float low_half(Dtype dtype, uint32_t pair) {
  return dtype == kBfloat16 ? from_bfloat16(pair) : widen_float16(pair & 0xFFFF);
}

ROWSEED_DEVICE float high_half(Dtype dtype, uint32_t pair) {
  return dtype == kBfloat16 ? bit_cast<float>(pair & 0xFFFF0000) : widen_float16(pair >> 16);
}

// One token's logit as the stream reads it. An id past the vocabulary is dead.
ROWSEED_DEVICE float read_logit(uint32_t id) {
  const Source &source = shared().source;
  if (id >= source.vocab)
    return -kInfinity;
  const uint32_t mask = mask_word(source, id);
  const char *address = source.logits + id * source.logit_stride;
  const float stored =
      source.dtype == kFloat32 ? load_global<float>(address) : low_half(source.dtype, load_global<uint16_t>(address));
  return mask >> id % kGroup & 1 ? live_logit(stored) : -kInfinity;
}

// Eight neighbouring tokens as the stream reads them. A lane with nothing to read has dead ones, with the id kIdle.
struct Chunk {
  static constexpr uint32_t kIdle = 1u << 30;
  uint32_t id;
  float logits[kChunk];
};

// A chunk on its way from memory. Nothing waits for it before `arrive`.
struct Fetch {
  uint32_t id = Chunk::kIdle, mask = 0, words[kChunk] = {};

  ROWSEED_DEVICE bool wide(const Source &source) const { return source.wide && id + kChunk <= source.vocab; }

  ROWSEED_DEVICE void start(const Source &source, uint32_t first_id) {
    id = first_id;
    if (id >= source.vocab)
      return;
    mask = mask_word(source, id);
    const char *address = source.logits + id * source.logit_stride;
    if (wide(source)) {
      load_wide(address, words);
      if (source.dtype == kFloat32)
        load_wide(address + 16, words + 4);
      return;
    }
    ROWSEED_UNROLL
    for (uint32_t j = 0; j < kChunk; ++j, address += source.logit_stride)
      if (id + j < source.vocab)
        words[j] = source.dtype == kFloat32 ? load_global<uint32_t>(address) : load_global<uint16_t>(address);
  }

  template <Dtype kDtype> ROWSEED_DEVICE void widen(Chunk &chunk) const {
    ROWSEED_UNROLL
    for (uint32_t j = 0; j < kChunk; ++j)
      chunk.logits[j] = kDtype == kFloat32 ? bit_cast<float>(words[j])
                        : j % 2            ? high_half(kDtype, words[j / 2])
                                           : low_half(kDtype, words[j / 2]);
  }

  ROWSEED_DEVICE Chunk arrive(const Source &source) {
    uint32_t present = mask >> id % kGroup & 0xFF;
    if (!wide(source)) {
      present &= id < source.vocab ? (1u << lesser(source.vocab - id, kChunk)) - 1 : 0;
      if (source.dtype != kFloat32) {
        ROWSEED_UNROLL
        for (uint32_t j = 0; j < kChunk / 2; ++j)
          words[j] = (words[2 * j] & 0xFFFF) | words[2 * j + 1] << 16;
      }
    }
    Chunk chunk;
    chunk.id = id;
    if (source.dtype == kBfloat16)
      widen<kBfloat16>(chunk);
    else if (source.dtype == kFloat16)
      widen<kFloat16>(chunk);
    else
      widen<kFloat32>(chunk);
    ROWSEED_UNROLL
    for (uint32_t j = 0; j < kChunk; ++j)
      chunk.logits[j] = live_logit(chunk.logits[j]);
    if (present != 0xFF) {
      ROWSEED_UNROLL
      for (uint32_t j = 0; j < kChunk; ++j)
        chunk.logits[j] = present >> j & 1 ? chunk.logits[j] : -kInfinity;
    }
    return chunk;
  }
};

// Calls `use(chunk)` on the groups of this block's slice for which `wanted(group)` holds, with the tokens after `cut`
// dead. A whole warp calls `use` together, four lanes to a group.
//
// Each warp first queues its wanted groups, so that a few scattered ones cost one trip to memory.
template <class Wanted, class Use> ROWSEED_DEVICE void visit(Key cut, Wanted wanted, Use use) {
  const Source &source = shared().source;
  const Slice &slice = shared().slice;
  uint8_t *queue = shared().queues[warp_index()];
  const uint32_t lane = lane_index();
  constexpr uint32_t kStep = kWarp / kChunksPerGroup;

  ROWSEED_ROLLED
  for (uint32_t base = warp_index() * kWarp; base < slice.groups; base += kQueueSize * kWarps) {
    const auto group_at = [&](uint32_t place) { return base + place / kWarp * kThreads + place % kWarp; };
    uint32_t queued = 0;
    ROWSEED_ROLLED
    for (uint32_t place = lane; place < kQueueSize && group_at(place) - lane < slice.groups; place += kWarp) {
      const bool chosen = group_at(place) < slice.groups && wanted(group_at(place));
      const uint32_t votes = ballot(chosen);
      if (chosen)
        queue[queued + count_bits(votes & ((1u << lane) - 1))] = uint8_t(place);
      queued += count_bits(votes);
    }
    if (queued == 0)
      continue;
    warp_barrier();

    const auto id_at = [&](uint32_t step) {
      const uint32_t entry = step + lane / kChunksPerGroup;
      return entry < queued ? slice.first_id(group_at(queue[entry])) + lane % kChunksPerGroup * kChunk : Chunk::kIdle;
    };
    Fetch next;
    next.start(source, id_at(0));
    ROWSEED_ROLLED
    for (uint32_t step = 0; step < queued; step += kStep) {
      Chunk chunk = next.arrive(source);
      next.start(source, id_at(step + kStep));
      if (cut > kEveryLiveToken) {
        ROWSEED_UNROLL
        for (uint32_t j = 0; j < kChunk; ++j)
          chunk.logits[j] = key_of(chunk.logits[j], chunk.id + j) >= cut ? chunk.logits[j] : -kInfinity;
      }
      use(chunk);
    }
    warp_barrier();
  }
}

// Calls `use(key, logit)` on each of this block's tokens with a key from `low` to `high`.
template <class Use> ROWSEED_DEVICE void visit_keys(Key low, Key high, Use use) {
  visit(
      kEveryLiveToken, [&](uint32_t group) { return shared().slice.best_key(group) >= low; },
      [&](const Chunk &chunk) {
        ROWSEED_UNROLL
        for (uint32_t j = 0; j < kChunk; ++j) {
          const Key key = key_of(chunk.logits[j], chunk.id + j);
          if (key >= low && key <= high)
            use(key, chunk.logits[j]);
        }
      });
}

} // namespace rowseed::cuda
