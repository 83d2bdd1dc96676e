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

template <Dtype kDtype> ROWSEED_DEVICE float largest_stored(const char *logits, uint32_t first_id, uint32_t tokens) {
  constexpr uint32_t kPerLoad = 16 / kItemBytes<kDtype>, kAtOnce = 4;
  const char *address = logits + first_id * kItemBytes<kDtype>;
  float largest = -kInfinity;
  ROWSEED_ROLLED
  for (uint32_t base = 0; base < kBlock; base += kAtOnce * kPerLoad, address += 16 * kAtOnce) {
    uint32_t words[kAtOnce][4];
    ROWSEED_UNROLL
    for (uint32_t load = 0; load < kAtOnce; ++load)
      load_wide(address + 16 * load, words[load]);
    ROWSEED_UNROLL
    for (uint32_t load = 0; load < kAtOnce; ++load) {
      forbid<kDtype>(words[load], tokens >> (base + load * kPerLoad));
      largest = fmaxf(largest, largest_of<kDtype>(words[load]));
    }
  }
  return largest;
}

// Among the tokens of a wide block that have a bit in `tokens`.
ROWSEED_DEVICE float largest_stored(uint32_t first_id, uint32_t tokens) {
  const Source &source = shared().source;
  return source.dtype == kBfloat16  ? largest_stored<kBfloat16>(source.logits, first_id, tokens)
         : source.dtype == kFloat16 ? largest_stored<kFloat16>(source.logits, first_id, tokens)
                                    : largest_stored<kFloat32>(source.logits, first_id, tokens);
}

// Of a wide block, in a view with no ceiling. The edited tokens are masked out as in the scan, and their new logits
// join afterwards, which takes a sixth of the instructions of patching each chunk.
ROWSEED_DEVICE float edited_maximum(const Slice &slice, uint32_t block) {
  const Slot &own = slot();
  const uint32_t first_id = slice.first_id(block), allowed = mask_word(shared().source, first_id);
  const uint32_t edited = own.view.form == kUnedited ? 0 : edit_bits()[block - own.marked.first];
  float largest = largest_stored(first_id, allowed & ~edited);
  if (own.view.form == kAsBits) {
    // The repetition penalty keeps the order of the logits that it changes.
    const float stored = largest_stored(first_id, allowed & edited);
    largest = fmaxf(largest, penalised(stored, own.reals.repetition_penalty, 0, 0, 0));
  } else if (edited) {
    const float *entry = edit_entries() + entry_at((block - own.marked.first) * kBlock);
    ROWSEED_ROLLED
    for (uint32_t left = edited; left; left &= left - 1, ++entry)
      largest = fmaxf(largest, allowed & left & -left ? *entry : -kInfinity);
  }
  return live_logit(largest);
}

ROWSEED_DEVICE void set_maximum(const Slice &slice, uint32_t block, float maximum) {
  if (maximum != slice.maxima[block]) {
    slice.maxima[block] = maximum;
    shared_or(slot().remeasured[block % kTile / 32], 1u << block % 32);
  }
}

// Returns the largest maximum of some blocks, for `share_parts`.
ROWSEED_STEP float remeasure(Stale stale) {
  const Slice &slice = shared().slice;
  cta_barrier();
  if (stale != kEditedBlocks || slot().view.form != kUnedited) {
    // Edits leave hundreds of stale blocks, which get a thread each. A ceiling leaves few.
    const uint32_t done = stale == kCappedBlocks ? 0 : slice.wide_blocks;
    const Threshold threshold(in_view(kEveryLiveToken));
    if (done)
      visit_blocks<1>(
          threshold,
          [&](uint32_t block, const Four<float> &maxima, uint32_t) {
            return block < done ? stale_blocks(stale, block, maxima) : 0;
          },
          [](const Slice &slice, uint32_t block) { set_maximum(slice, block, edited_maximum(slice, block)); });
    if (done < slice.blocks) {
      if (done)
        cta_barrier();
      visit_blocks<kChunksPerBlock, true>(
          threshold,
          [&](uint32_t block, const Four<float> &maxima, uint32_t) {
            return block < done ? 0 : stale_blocks(stale, block, maxima);
          },
          [&](const Slice &slice, uint32_t block) {
            const uint32_t part = thread_index() % kChunksPerBlock;
            const float maximum =
                block_maximum(block == kNowhere ? Chunk{} : view_chunk(slice, block, part, threshold));
            if (block != kNowhere && part == 0)
              set_maximum(slice, block, maximum);
          });
    }
  }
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
