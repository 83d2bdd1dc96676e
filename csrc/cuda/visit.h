// Reads chosen blocks again, after the scan. Every later stage is a test on a block's maximum, which says whether the
// block can matter, and a function of the tokens in those that can. Tokens come in no fixed order.
#pragma once

#include "edits.h"

namespace rowseed::cuda {

// A bit for each of a span's blocks whose maximum passes a test.
template <class Test> ROWSEED_DEVICE uint32_t blocks_where(const Four<float> &maxima, Test test) {
  uint32_t bits = 0;
  ROWSEED_UNROLL
  for (uint32_t j = 0; j < kSpanBlocks; ++j)
    bits |= uint32_t(test(maxima.values[j], j)) << j;
  return bits;
}

// Calls `use(slice, block)` on the chosen blocks of this CTA's slice, with kLanes neighbouring threads for each.
// Returns false, with the work undone, if a tile has more than `most_blocks` of them.
//
// `choose(block, maxima, reached)` gets the span from `block` on, with a bit for each block that the threshold's cut
// may reach, and returns the bits of those to read.
//
// The chosen blocks are queued, so that a few scattered ones keep few warps busy, and cost one trip to memory. The CTA
// has to meet at a barrier between two visits, as it does in any reduction.
//
// With kWholeWarps, a warp's lanes call `use` together, and those that have no block get kNowhere.
template <uint32_t kLanes, bool kWholeWarps = false, class Choose, class Use>
ROWSEED_DEVICE bool visit_blocks(const Threshold &threshold, Choose choose, Use use, uint32_t most_blocks = kTile) {
  constexpr uint32_t kTogether = kWholeWarps ? kWarp / kLanes : 1;
  Shared &cta = shared();
  ROWSEED_ROLLED
  for (uint32_t tile = 0;; tile += kTile) {
    const Slice slice = cta.slice;
    const uint32_t end = lesser(slice.blocks, tile + kTile);
    ROWSEED_ROLLED
    for (uint32_t block = tile + kSpanBlocks * thread_index(); block < end; block += kSpanBlocks * kThreads) {
      const Four<float> maxima = four_at(slice.maxima + block);
      const float least = threshold.least(slice.first_id(block));
      const uint32_t reached = blocks_where(maxima, [&](float maximum, uint32_t) { return maximum >= least; });
      ROWSEED_ROLLED
      for (uint32_t left = choose(block, maxima, reached); left; left &= left - 1)
        cta.queue[shared_add(cta.queued, 1)] = uint16_t(block - tile + lowest_bit(left));
    }
    cta_barrier();
    const bool fits = cta.queued <= most_blocks;
    const uint32_t queued = fits ? cta.queued : 0, places = (queued + kTogether - 1) / kTogether * kTogether;
    // Edits that are held as pages take a turn for each page that has a queued block.
    Blocks page = {0, 0};
    do {
      page = {page.end, is_paged() ? hold_queued(tile, queued, page.end) : kNowhere};
      ROWSEED_ROLLED
      for (uint32_t place = thread_index() / kLanes; place < places; place += kThreads / kLanes) {
        const uint32_t block = place < queued ? tile + cta.queue[place] : kNowhere;
        const bool is_read = !kWholeStep || page.has(block);
        if (is_read || kWholeWarps)
          use(slice, is_read ? block : kNowhere);
      }
    } while (kWholeStep && page.end < end);
    cta_barrier();
    if (is_last_thread())
      cta.queued = 0;
    if (end == slice.blocks || !fits)
      return fits;
    cta_barrier();
  }
}

// The same with `use(chunk, block)`, a thread for each chunk, in which the tokens after `cut` are dead.
template <class Choose, class Use>
ROWSEED_DEVICE bool visit(Key cut, Choose choose, Use use, uint32_t most_blocks = kTile) {
  const Threshold threshold(in_view(cut));
  const auto use_chunk = [&](const Slice &slice, uint32_t block) {
    use(view_chunk(slice, block, thread_index() % kChunksPerBlock, threshold), block);
  };
  return visit_blocks<kChunksPerBlock>(threshold, choose, use_chunk, most_blocks);
}

// Calls `use(chunk)` on every block that `cut` may reach.
template <class Use> ROWSEED_DEVICE bool visit_all(Key cut, Use use, uint32_t most_blocks = kTile) {
  return visit(
      cut, [](uint32_t, const Four<float> &, uint32_t reached) { return reached; },
      [&](const Chunk &chunk, uint32_t) { use(chunk); }, most_blocks);
}

// Calls `use(key, logit)` on each of this CTA's tokens with a key from `low` to `high`.
template <class Use> ROWSEED_DEVICE bool visit_keys(Key low, Key high, Use use, uint32_t most_blocks = kTile) {
  const auto use_each = [&](const Chunk &chunk) {
    ROWSEED_ROLLED
    for (uint32_t left = chunk.where([](float logit) { return logit > -kInfinity; }); left; left &= left - 1) {
      const uint32_t j = lowest_bit(left);
      if (const Key key = key_of(chunk.at(j), chunk.id + j); key <= high)
        use(key, chunk.at(j));
    }
  };
  return visit_all(low, use_each, most_blocks);
}

template <Dtype kDtype, class Use> ROWSEED_DEVICE void sweep_as(Use use) {
  const Slice &slice = shared().slice;
  const char *logits = shared().source.logits;
  const uint32_t step = kThreads * kChunk * slice.team, end = slice.first_id(slice.wide_blocks);
  Chunk chunk;
  chunk.id = slice.first_id(thread_index() / kChunksPerBlock) + thread_index() % kChunksPerBlock * kChunk;
  uint32_t words[kChunk];
  if (chunk.id < end)
    load_chunk<kDtype>(logits + chunk.id * kItemBytes<kDtype>, words);
  ROWSEED_ROLLED
  for (; chunk.id < end; chunk.id += step) {
    unpack_chunk<kDtype>(words, chunk);
    // Each load is one step ahead of its use, so that the arithmetic covers the trip to memory.
    if (chunk.id + step < end)
      load_chunk<kDtype>(logits + (chunk.id + step) * kItemBytes<kDtype>, words);
    use(chunk);
  }
}

// Calls `use(chunk)` on at least the tokens of `visit`, for a `use` to which NaN is dead. With no cut, mask, edit or
// +inf it sweeps through the slice and hands on the stored values, in a third of the instructions.
template <class Choose, class Use> ROWSEED_DEVICE void visit_or_sweep(Key cut, Choose choose, Use use) {
  const Source &source = shared().source;
  const bool plain =
      in_view(cut) == kEveryLiveToken && !is_altered() && !source.allowed && row_softmax().max_logit < kLargest;
  const uint32_t done = plain ? shared().slice.wide_blocks : 0;
  if (done) {
    note(kSweep);
    if (source.dtype == kBfloat16)
      sweep_as<kBfloat16>(use);
    else if (source.dtype == kFloat16)
      sweep_as<kFloat16>(use);
    else
      sweep_as<kFloat32>(use);
  }
  if (done < shared().slice.blocks)
    visit(
        cut,
        [&](uint32_t block, const Four<float> &maxima, uint32_t reached) {
          return block < done ? 0 : choose(maxima, reached);
        },
        [&](const Chunk &chunk, uint32_t) { use(chunk); });
}

// The first of the order among the tokens in view from `first` to `last`, which are in one block. Only the CTA that
// owns it knows its edits.
ROWSEED_STEP Key first_in_view(uint32_t first, uint32_t last) {
  const Slice &slice = shared().slice;
  Key key = 0;
  if (slice.owns(first)) {
    if (is_paged())
      hold_block(slice.block_of(first));
    const uint32_t id = lesser(first + lane_index(), last);
    const Chunk chunk = view_chunk(slice, slice.block_of(id), id % kBlock / kChunk, Threshold(kEveryLiveToken));
    key = key_of(chunk.at(id % kChunk), id);
  }
  return team_size() == 1 ? Max::in_warp(key) : reduce<Max>(key);
}

// Every thread of the team calls it, for one live token.
ROWSEED_DEVICE float logit_in_view(uint32_t id) {
  return is_altered() ? logit_of(first_in_view(id, id)) : read_logit(id);
}

} // namespace rowseed::cuda
