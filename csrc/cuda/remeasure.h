// Remeasure: makes the blocks' maxima those of the view. The scan saw the stored logits, and an edit or a ceiling
// changes few blocks, so only those are read again.
#pragma once

#include "scan.h"

namespace rowseed::cuda {

enum Stale : uint32_t { kEditedBlocks, kCappedBlocks, kRemeasuredBlocks };

// A bit for each stale block of the span from `block` on.
ROWSEED_DEVICE uint32_t stale_blocks(Stale stale, uint32_t block, const Four<float> &maxima) {
  const Slot &own = slot();
  constexpr uint32_t kAll = (1 << kSpanBlocks) - 1;
  if (stale == kCappedBlocks)
    return blocks_where(maxima, [&](float maximum, uint32_t) { return maximum >= own.view.ceiling.through_id; });
  if (stale == kRemeasuredBlocks)
    return own.remeasured[block % kTile / 32] >> block % 32 & kAll;
  if (shared().slice.blocks > own.table.blocks)
    return kAll;
  const Four<uint32_t> bits = four_at(edit_bits() + block);
  return blocks_where(maxima, [&](float, uint32_t j) { return bits.values[j] != 0; });
}

// Returns the largest maximum of some blocks, for `share_parts`.
ROWSEED_STEP float remeasure(Stale stale) {
  Slot &own = slot();
  const Slice &slice = shared().slice;
  cta_barrier();
  if (stale != kEditedBlocks || own.view.form != kUnedited)
    visit<true>(
        kEveryLiveToken,
        [&](uint32_t block, const Four<float> &maxima, uint32_t) { return stale_blocks(stale, block, maxima); },
        [&](const Chunk &chunk, uint32_t block) {
          const float maximum = block_maximum(chunk);
          if (block != kNowhere && thread_index() % kChunksPerBlock == 0 && maximum != slice.maxima[block]) {
            slice.maxima[block] = maximum;
            shared_or(own.remeasured[block % kTile / 32], 1u << block % 32);
          }
        });
  // As in the scan, neighbouring blocks go to different parts.
  float largest = -kInfinity;
  const float *maxima = slice.maxima;
  const uint32_t blocks = slice.blocks;
  ROWSEED_ROLLED
  for (uint32_t base = thread_index() / 4 + thread_index() % 4 * kParts; base < blocks; base += 4 * kThreads) {
    ROWSEED_UNROLL
    for (uint32_t j = 0; j < 4; ++j)
      largest = fmaxf(largest, maxima[base + j * kThreads < blocks ? base + j * kThreads : base]);
  }
  return largest;
}

// Takes the filters out of the view, and for a raw score the edits too. Returns the largest logit.
ROWSEED_STEP float widen_view(bool raw) {
  View &view = slot().view;
  const bool stale = view.capped || (raw && view.edited);
  float max_logit = row_softmax().max_logit;
  team_barrier();
  if (is_last_thread()) {
    view.floor = kEveryLiveToken, view.capped = false;
    if (raw)
      view.edited = false, view.form = kUnedited;
  }
  if (stale)
    max_logit = share_parts(remeasure(kRemeasuredBlocks));
  else
    cta_barrier();
  note(kRestored, stale);
  set_row_softmax({max_logit, scale_of(shared().settings)});
  return max_logit;
}

} // namespace rowseed::cuda
