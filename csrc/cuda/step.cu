// The kernels for a whole step: a row's slot says on the device which edits and filters come before its draw.
namespace rowseed::cuda {
constexpr bool kWholeStep = true;
}

#include "run.h"

namespace rowseed::cuda {

ROWSEED_KERNEL(step_rows, StepCall) { run_request<false>(call); }
// Drafts have a kernel of their own. Inside a loop over waves, the compiler spills registers and guards each shuffle.
// It also takes the drafts of a call that has no slots.
ROWSEED_KERNEL(step_drafts, StepCall) { run_request<true>(call); }

static_assert(sizeof(Shared) + sizeof(Slot) + kMaxSharedSummaryBytes <= kCommonSharedBytes);

// The summaries go to the workspace before the bitmap shrinks. The entries take no more than the call can use, since a
// processor's cache is what its CTAs leave of their shared memory.
Layout lay_out(uint32_t blocks, uint32_t edits, uint32_t most_bytes) {
  const uint32_t fixed = sizeof(Shared) + sizeof(Slot), summaries = blocks * kSummaryBytes;
  if (!edits)
    return {
        {}, summaries <= kMaxSharedSummaryBytes ? fixed : 0, fixed + (summaries <= kMaxSharedSummaryBytes) * summaries};
  // A table's blocks come in groups that keep its three parts aligned.
  constexpr uint32_t kGroup = 32, kGroupBytes = kGroup * sizeof(uint32_t) + kGroup / kSpanBlocks * sizeof(uint16_t);
  constexpr uint32_t kSureEntries = 2048, kLeastEntries = 2 * kSpan; // a page has to hold a span, and its tallies
  const uint32_t least_entry_bytes = lesser(kSureEntries * 4, (most_bytes - fixed) / 2 / 16 * 16);
  const uint32_t room = most_bytes - fixed - least_entry_bytes;
  const uint32_t groups = lesser((blocks + kGroup - 1) / kGroup, room / kGroupBytes);
  const uint32_t shared_summaries = groups * kGroupBytes + summaries <= room ? summaries : 0;
  const uint32_t used = fixed + groups * kGroupBytes + shared_summaries;
  const uint32_t entry_bytes =
      lesser(most_bytes - used, 4 * lesser(greater(edits, kLeastEntries), kMaxEntries) + 15) / 16 * 16;
  const uint32_t all = used + entry_bytes;
  return {{groups * kGroup, entry_bytes / 4}, shared_summaries ? all - summaries : 0, all};
}

uint32_t prepare_steps() {
  return lesser(prepare_kernel(step_rows, shared_bytes_limit()), prepare_kernel(step_drafts, shared_bytes_limit()));
}

// Room for two CTAs on a processor, or else what every GPU has for one.
uint32_t shared_bytes_limit() {
  constexpr uint32_t kReservedBytes = 1 << 10; // for each CTA, by the driver
  return greater(processor_shared_bytes() / 2 - kReservedBytes, kCommonSharedBytes);
}

void enqueue_steps(StepCall call, Shape shape, void *stream) {
  launch(call.outputs.accepted.data ? step_drafts : step_rows, call, shape, call.layout.shared_bytes, stream);
}

} // namespace rowseed::cuda
