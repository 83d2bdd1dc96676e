// Slot: what a CTA knows of its row's request in a whole step, and how that request has it see the logits.
//
// The logits are never written. A request's edits and filters are a view, which `alter` applies to each chunk that is
// read after the scan.
#pragma once

#include "../stream/edits.h"
#include "../stream/narrowings.h"
#include "read.h"

namespace rowseed::cuda {

// Some neighbouring blocks of a CTA's slice.
struct Blocks {
  uint32_t first, end;

  ROWSEED_DEVICE bool has(uint32_t block) const { return block >= first && block < end; }
};

// How a CTA holds the edits of its slice. edits.h has the reasons.
enum EditForm : uint32_t { kUnedited, kAsBits, kAsEntries, kAsPages };

struct View {
  Key floor;         // the cut of the filters so far
  Threshold ceiling; // if `capped`, a filter has dropped the tokens that this keeps
  bool capped;
  bool edited; // the same in all of a team, even where a slice has no edit
  EditForm form;
};

// The prompt, the output or the drafts. Places count through all three.
struct IdRun {
  const char *origin; // where place 0 would be
  int64_t stride;
  Dtype dtype;
  uint32_t end;
};

// It follows `Shared` in shared memory, and the table of edits follows it.
struct alignas(16) Slot {
  RequestIntegers integers;
  RequestReals reals;
  const RequestIntegers *listed_integers; // in global memory, where their lists follow them
  const RequestReals *listed_reals;
  const uint32_t *breakers;
  IdRun runs[3];
  bool valid;
  uint32_t needs; // 0 unless it is valid
  View view;
  Settings of_draw;

  Table table;
  Blocks marked, held; // those that the table's bitmap is of, and its entries
  // The places from which the repetition penalty, the other two and DRY look at the history.
  uint32_t seen_from, counted_from, dry_from;
  uint32_t dead_end_count;
  // A bit for each block whose maximum is not the scan's. Blocks a tile apart share one.
  uint32_t remeasured[kTile / 32];
};

ROWSEED_DEVICE Slot &slot() { return *reinterpret_cast<Slot *>(shared_memory() + sizeof(Shared)); }

ROWSEED_DEVICE bool has_edits() { return kWholeStep && slot().needs & kEditNeeds; }
ROWSEED_DEVICE bool has_stages() { return kWholeStep && slot().needs & kNeedsFilters; }
ROWSEED_DEVICE bool is_paged() { return kWholeStep && slot().view.form == kAsPages; }
// Whether a token's logit may differ from the stored one for another reason than the view's floor.
ROWSEED_DEVICE bool is_altered() { return kWholeStep && (slot().view.edited || slot().view.capped); }
// A floor needs no change to the blocks' maxima, since every stage asks only for what some cut keeps.
ROWSEED_DEVICE Key in_view(Key cut) { return kWholeStep ? greater(cut, slot().view.floor) : cut; }

// Three warps copy the slot's columns, and one finds the history, so that their trips to memory overlap.
ROWSEED_DEVICE void open_slot(const StepCall &call, int64_t request, int64_t position) {
  constexpr uint32_t kIntegers = sizeof(RequestIntegers) / sizeof(int64_t), kReals = sizeof(RequestReals) / 4;
  constexpr uint32_t kFirstThread = (setting::kCount + 1) * kWarp;
  static_assert(kIntegers <= 2 * kWarp && kReals <= kWarp && kFirstThread + 4 * kWarp < kThreads);
  Slot &own = slot();
  const Requests &requests = call.requests;
  if (thread_index() < kTile / 32)
    own.remeasured[thread_index()] = 0;
  const uint32_t job = thread_index() - kFirstThread;
  if (job > 3 * kWarp)
    return;
  const int64_t entry = requests.integers.data ? entry_of(call.batch.index, call.batch.slots, request) : -1;
  if (job == 3 * kWarp) {
    own.view = {kEveryLiveToken, Threshold(kEveryLiveToken), false, false, kUnedited};
    own.valid = true, own.needs = 0;
  }
  if (entry < 0)
    return;
  if (job < kIntegers) {
    reinterpret_cast<int64_t *>(&own.integers)[job] = load_global<int64_t>(requests.integers.address(entry) + 8 * job);
  } else if (const uint32_t column = job - 2 * kWarp; column < kReals) {
    reinterpret_cast<float *>(&own.reals)[column] = load_global<float>(requests.reals.address(entry) + 4 * column);
  } else if (job == 3 * kWarp) {
    const int64_t needs = requests.integers_of(entry).needs;
    const History history = requests.history(call.batch, request, position, entry);
    own.valid = history.valid && !(needs & ~requests.served);
    if (!own.valid || !needs)
      return;
    own.needs = uint32_t(needs), own.table = call.layout.table;
    own.listed_integers = &requests.integers_of(entry), own.listed_reals = &requests.reals_of(entry);
    own.breakers = requests.breakers_of(entry);
    uint32_t end = 0;
    // Naming the arrays keeps them in the kernel's parameters, which a pointer would have it read from memory.
    const auto run_of = [&](const Array &array, const Ids &ids) {
      const char *origin = array.address(ids.row, ids.first - end);
      return IdRun{origin, array.stride[1], array.dtype, end += uint32_t(ids.length)};
    };
    if (requests.prompt_lengths.data) {
      own.runs[0] = run_of(requests.slot_tokens, history.prompt);
      own.runs[1] = run_of(requests.slot_tokens, history.output);
    } else {
      own.runs[0] = run_of(requests.prompt_tokens, history.prompt);
      own.runs[1] = run_of(requests.output_tokens, history.output);
    }
    own.runs[2] = run_of(call.batch.drafts, history.drafts);
  }
}

// The table has a bit for each token of the marked blocks, and for the edited tokens of the held blocks, in the order
// of their ids, an entry with the new logit. A token's spot is its bit's number.
ROWSEED_DEVICE uint32_t *edit_bits() { return reinterpret_cast<uint32_t *>(&slot() + 1); }
ROWSEED_DEVICE uint16_t *entries_before_span() {
  return reinterpret_cast<uint16_t *>(edit_bits() + slot().table.blocks);
}
ROWSEED_DEVICE float *edit_entries() {
  return reinterpret_cast<float *>(entries_before_span() + slot().table.blocks / kSpanBlocks);
}

ROWSEED_DEVICE uint32_t entry_at(uint32_t spot) {
  const Four<uint32_t> bits = four_at(edit_bits() + spot / kSpan * kSpanBlocks);
  uint32_t entry = entries_before_span()[spot / kSpan];
  ROWSEED_UNROLL
  for (uint32_t j = 0; j < kSpanBlocks; ++j)
    entry += count_bits(bits.values[j] & low_bits(greater(int32_t(spot % kSpan - j * kBlock), 0)));
  return entry;
}

// Turns the stored values of a chunk of a held block into those of the view, but for its floor.
ROWSEED_DEVICE void alter(Chunk &chunk, uint32_t block) {
  const Slot &own = slot();
  if (own.view.form != kUnedited) {
    const uint32_t spot = (block - own.marked.first) * kBlock + chunk.id % kBlock;
    if (uint32_t left = edit_bits()[spot / kBlock] >> spot % kBlock & 0xFF) {
      const float *entry = own.view.form == kAsBits ? nullptr : edit_entries() + entry_at(spot);
      ROWSEED_ROLLED
      for (; left; left &= left - 1) {
        const uint32_t j = lowest_bit(left);
        chunk.set(j,
                  own.view.form == kAsBits ? penalised(chunk.at(j), own.reals.repetition_penalty, 0, 0, 0) : *entry++);
      }
    }
  }
  if (own.view.capped) {
    const Threshold ceiling = own.view.ceiling;
    ROWSEED_UNROLL
    for (uint32_t j = 0; j < kChunk; ++j)
      chunk.logits[j] = chunk.logits[j] >= ceiling.least(chunk.id + j) ? -kInfinity : chunk.logits[j];
  }
}

// `read_chunk`, in the view.
ROWSEED_DEVICE Chunk view_chunk(const Slice &slice, uint32_t block, uint32_t part, const Threshold &threshold) {
  return read_chunk(shared().source, slice.first_id(block) + part * kChunk, threshold, [&](Chunk &chunk) {
    if (is_altered())
      alter(chunk, block);
  });
}

} // namespace rowseed::cuda
