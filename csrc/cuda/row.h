// Opens a row: starts to read it, and puts its place in memory, this CTA's slice and its settings in shared memory.
#pragma once

#include "scan.h"

namespace rowseed::cuda {

struct Place {
  int64_t request, position;
};

// Of a row's first so many spans.
ROWSEED_DEVICE uint32_t own_blocks(const Call &call, uint32_t spans) {
  return (spans + team_size() - 1 - team_rank() >> call.team_bits) * kSpanBlocks;
}

// The scan's first loads again, for a caller that had other uses for their registers.
ROWSEED_DEVICE Loads restart_loads() {
  Loads loads = first_loads();
  loads.start_round();
  return loads;
}

// Returns the scan's first loads. They go out before all else, so that the rest takes no time of its own.
ROWSEED_DEVICE Loads open_row(const Call &call, Place place) {
  Shared &cta = shared();
  const Batch &batch = call.batch;
  const Dtype dtype = batch.logits.dtype;
  const uint32_t vocab = uint32_t(batch.columns), item = item_bytes(dtype);
  const char *logits = batch.logits.address(place.request, place.position);
  const bool wide = batch.logits.stride[2] == item && reinterpret_cast<uintptr_t>(logits) % 16 == 0;
  const uint32_t wide_blocks = wide ? own_blocks(call, vocab / kSpan) : 0;
  Loads loads(logits, item, wide_blocks);
  loads.start_round();

  // A warp for each setting, so that their trips to memory overlap.
  static_assert(setting::kCount < kWarps);
  ROWSEED_UNROLL
  for (int which = 0; which < setting::kCount; ++which)
    if (thread_index() == which * kWarp)
      batch.read_setting(which, place.request, place.position, cta.settings);
  if constexpr (kWholeStep)
    open_slot(static_cast<const StepCall &>(call), place.request, place.position);
  if (is_last_thread()) {
    const char *allowed = batch.allowed.data ? batch.allowed.address(place.request, place.position) : nullptr;
    cta.source = {logits,
                  allowed,
                  batch.logits.stride[2],
                  batch.allowed.stride[2],
                  dtype,
                  vocab,
                  wide ? vocab / kChunk * kChunk : 0};
    const uint64_t place_in_grid = uint64_t(grid_column()) * cluster_width() + width_rank();
    const uint32_t offset = kWholeStep ? static_cast<const StepCall &>(call).layout.summaries : sizeof(Shared);
    float *maxima =
        reinterpret_cast<float *>(call.workspace ? call.workspace + place_in_grid * call.blocks_per_cta * kSummaryBytes
                                                 : shared_memory() + offset);
    cta.slice = {own_blocks(call, (vocab + kSpan - 1) / kSpan),
                 wide_blocks,
                 team_size(),
                 team_rank() * kSpanBlocks,
                 maxima,
                 reinterpret_cast<uint8_t *>(maxima + call.blocks_per_cta),
                 call.team_bits};
  }
  // Memory has a second round to work on, until the read loop starts. A slot's edits must not queue behind that.
  if (!kWholeStep)
    loads.prefetch_round();
  if (can_count_values(dtype))
    clear_value_counts();
  cta_barrier();
  return loads;
}

} // namespace rowseed::cuda
