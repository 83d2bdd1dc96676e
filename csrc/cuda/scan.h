// Scan: the one full read of a row, which leaves the largest live logit of each block.
//
// A maximum involves no rounding, so it is taken in the logits' own dtype, two 16-bit logits to an instruction. The
// hardware's maximum prefers a number to NaN, so dead tokens drop out with no test, and masked ones are made NaN.
#pragma once

#include "loads.h"
#include "values.h"
#include "visit.h"

namespace rowseed::cuda {

// The lower lane of a pair gets the larger `a` of the two, and the upper lane the larger `b`.
ROWSEED_DEVICE float fold(float a, float b, uint32_t distance) {
  const bool upper = lane_index() & distance;
  return fmaxf(upper ? b : a, exchange(upper ? a : b, distance));
}

template <Dtype kDtype> ROWSEED_DEVICE float largest_of(const uint32_t (&words)[4]) {
  if constexpr (kDtype == kFloat32) {
    return fmaxf(fmaxf(bit_cast<float>(words[0]), bit_cast<float>(words[1])),
                 fmaxf(bit_cast<float>(words[2]), bit_cast<float>(words[3])));
  } else {
    const uint32_t pair =
        larger_halves<kDtype>(larger_halves<kDtype>(words[0], words[1]), larger_halves<kDtype>(words[2], words[3]));
    return fmaxf(low_half(kDtype, pair), high_half(kDtype, pair));
  }
}

// Makes NaN of the tokens that `allowed` clears.
template <Dtype kDtype> ROWSEED_DEVICE void forbid(uint32_t (&words)[4], uint32_t allowed) {
  // One product puts each odd token's bit half a word above its neighbour's. A second turns a pair's two bits into the
  // bits that make a NaN in either 16-bit dtype.
  constexpr uint32_t kBoth = 0x10001, kNan = 0x7FC0;
  const uint32_t pairs = (~allowed & 0xFF) * 0x8001;
  ROWSEED_UNROLL
  for (uint32_t j = 0; j < 4; ++j) {
    if constexpr (kDtype == kFloat32)
      words[j] |= allowed >> j & 1 ? 0 : ~0u;
    else
      words[j] |= (pairs & kBoth << 2 * j) * (kNan >> 2 * j);
  }
}

// The read loop, over the slice's wide blocks. A thread's four loads are of four different blocks, and three shuffles
// leave each of four lanes with one block's maximum. Returns the largest that this thread has recorded.
template <Dtype kDtype, bool kMasked> ROWSEED_DEVICE float read_wide(Loads &loads, bool counting) {
  constexpr uint32_t kLoads = Loads::kCount, kLanes = kBlock * kItemBytes<kDtype> / 16;
  constexpr uint32_t kBlocksPerLoad = kThreads / kLanes;
  const Slice slice = shared().slice;
  const uint32_t own = thread_index() / kLanes, part = thread_index() % kLanes;
  const int64_t mask_stride = kMasked ? shared().source.allowed_stride : 0;
  const char *mask_address = kMasked ? shared().source.allowed + slice.first_id(own) / kBlock * mask_stride : nullptr;
  float largest = -kInfinity;

  ROWSEED_ROLLED
  for (uint32_t base = 0; base < slice.wide_blocks; base += kLoads * kBlocksPerLoad, loads.start_round()) {
    auto &words = loads.words;
    const auto is_loaded = [&](uint32_t load) { return base + own + load * kBlocksPerLoad < slice.wide_blocks; };
    if constexpr (kMasked) {
      // All four go out before any is used, or each would wait its turn behind the other warps' logits.
      uint32_t allowed[kLoads] = {};
      ROWSEED_UNROLL
      for (uint32_t load = 0; load < kLoads; ++load, mask_address += kBlocksPerLoad * slice.team * mask_stride)
        if (is_loaded(load))
          allowed[load] = load_global<uint32_t>(mask_address);
      // They arrive last, so all warps mask at once. Memory needs other work for that time.
      loads.prefetch_round(1);
      ROWSEED_UNROLL
      for (uint32_t load = 0; load < kLoads; ++load)
        forbid<kDtype>(words[load], allowed[load] >> part * (kBlock / kLanes));
    }
    if (kDtype == kBfloat16 && counting) {
      ROWSEED_UNROLL
      for (uint32_t load = 0; load < kLoads; ++load)
        if (is_loaded(load))
          count_values(words[load]);
    }
    const float first_two = fold(largest_of<kDtype>(words[0]), largest_of<kDtype>(words[1]), 1);
    const float last_two = fold(largest_of<kDtype>(words[2]), largest_of<kDtype>(words[3]), 1);
    float maximum = fold(first_two, last_two, 2);
    if constexpr (kLanes > kLoads)
      maximum = fmaxf(maximum, exchange(maximum, 4));
    // Of a float32 block's eight lanes, two of each four record, so that every part of the row gets its share.
    if ((kLanes == kLoads || part / kLoads == part % kLoads / 2) && is_loaded(part % kLoads))
      largest = fmaxf(largest, slice.maxima[base + own + part % kLoads * kBlocksPerLoad] = live_logit(maximum));
  }
  return largest;
}

template <bool kMasked> ROWSEED_DEVICE float read_wide(Dtype dtype, Loads &loads, bool counting) {
  note(kMasked ? kMaskedRead : kWideRead, shared().slice.wide_blocks);
  return dtype == kBfloat16  ? read_wide<kBfloat16, kMasked>(loads, counting)
         : dtype == kFloat16 ? read_wide<kFloat16, kMasked>(loads, counting)
                             : read_wide<kFloat32, kMasked>(loads, counting);
}

// Of the chunks that four neighbouring lanes have read.
ROWSEED_DEVICE float block_maximum(const Chunk &chunk) {
  float maximum = -kInfinity;
  ROWSEED_UNROLL
  for (const float logit : chunk.logits)
    maximum = fmaxf(maximum, logit);
  maximum = fmaxf(maximum, exchange(maximum, 1));
  return live_logit(fmaxf(maximum, exchange(maximum, 2)));
}

// The slice's other blocks, in any layout.
ROWSEED_DEVICE float read_rest(bool counting) {
  const Slice &slice = shared().slice;
  float largest = -kInfinity;
  ROWSEED_ROLLED
  for (uint32_t base = slice.wide_blocks; base < slice.blocks; base += kThreads / kChunksPerBlock) {
    note(kGeneralRead);
    const uint32_t block = base + thread_index() / kChunksPerBlock, part = thread_index() % kChunksPerBlock;
    Chunk chunk = {};
    if (block < slice.blocks) {
      const uint32_t id = slice.first_id(block) + part * kChunk;
      chunk = read_chunk(shared().source, id, Threshold(kEveryLiveToken), [](Chunk &) {});
      if (counting)
        count_values(chunk);
    }
    const float maximum = block_maximum(chunk);
    if (part == 0 && block < slice.blocks)
      largest = fmaxf(largest, slice.maxima[block] = maximum);
  }
  return largest;
}

// Gives every CTA of the team the maxima of all parts. A part is the blocks that some neighbouring threads record.
ROWSEED_DEVICE void send_parts(float largest) {
  static_assert(kThreads / kParts == 4);
  largest = fmaxf(largest, exchange(largest, 1));
  largest = fmaxf(largest, exchange(largest, 2));
  if (team_size() == 1) {
    if (thread_index() % 4 == 0)
      shared().part_maxima[thread_index() / 4] = largest;
    return cta_barrier();
  }
  uint32_t part = (team_rank() * kThreads + thread_index()) / 4;
  ROWSEED_UNROLL
  for (uint32_t size = 1; size < kMaxCluster; size *= 2) {
    const float other = exchange(largest, 4 * size);
    if (size < team_size())
      largest = fmaxf(largest, other), part /= 2;
  }
  if (const uint32_t rank = thread_index() & (4 * team_size() - 1); rank < team_size())
    peer(shared().part_maxima[part], rank) = largest;
  cluster_barrier();
}

// Four of the parts' maxima. A warp's lanes have all of them.
ROWSEED_DEVICE Four<float> four_parts(uint32_t which = lane_index()) {
  static_assert(kParts == 4 * kWarp);
  return four_at(shared().part_maxima + 4 * which);
}

// Returns the largest maximum that this thread has recorded. With `counting`, it also counts the row's values.
ROWSEED_DEVICE float scan(const Batch &batch, Loads &loads, bool counting) {
  const float wide = batch.allowed.data ? read_wide<true>(batch.logits.dtype, loads, counting)
                                        : read_wide<false>(batch.logits.dtype, loads, counting);
  const float largest = fmaxf(wide, read_rest(counting));
  if (team_size() > 1)
    await_start();
  return largest;
}

// Returns the row's largest live logit, or -inf if it has none. The team has to meet between two calls.
ROWSEED_DEVICE float share_parts(float largest) {
  send_parts(largest);
  const Four<float> four = four_parts();
  return logit_at(
      warp_max(level_of(fmaxf(fmaxf(four.values[0], four.values[1]), fmaxf(four.values[2], four.values[3])))));
}

// The first token of the order: the first with the largest logit, in the first block that has it.
ROWSEED_DEVICE uint32_t first_token() {
  const Slice slice = shared().slice;
  const float max_logit = row_softmax().max_logit;
  uint32_t first_id = kLastId;
  ROWSEED_ROLLED
  for (uint32_t block = kSpanBlocks * thread_index(); block < slice.blocks; block += kSpanBlocks * kThreads) {
    const auto is_largest = [&](float maximum, uint32_t) { return maximum == max_logit; };
    if (const uint32_t bits = blocks_where(four_at(slice.maxima + block), is_largest))
      first_id = lesser(first_id, slice.first_id(block + lowest_bit(bits)));
  }
  first_id = id_of(reduce<Max>(~first_id));
  if (is_altered())
    return id_of(first_in_view(first_id, first_id + kBlock - 1));
  return first_id + lowest_bit(ballot(read_logit(first_id + lane_index()) == max_logit));
}

} // namespace rowseed::cuda
