// Finds a block's row, its slice of that row and the row's settings.
#pragma once

#include "shared.h"

namespace rowseed::cuda {

struct Place {
  int64_t request, position;
};

// `Batch::settings`, with a warp for each setting, so that the seven trips to memory overlap.
ROWSEED_DEVICE void read_setting(const Batch &batch, Place place, uint32_t which) {
  Settings &settings = shared().settings;
  const int64_t entry = entry_of(batch.index, batch.slots, place.request);
  if (which < 4) {
    const Column &column = which == 0   ? batch.seed
                           : which == 1 ? batch.offset
                           : which == 2 ? batch.top_k
                                        : batch.filter_order;
    const int64_t value = entry < 0 ? -1 : column.integer(which == 1 ? place.request : entry);
    if (which == 0)
      settings.seed = uint64_t(value);
    else if (which == 1)
      settings.offset = uint64_t(value) + uint64_t(place.position);
    else
      (which == 2 ? settings.top_k : settings.filter_order) = value;
  } else if (which < 7) {
    const Column &column = which == 4 ? batch.temperature : which == 5 ? batch.top_p : batch.min_p;
    (which == 4   ? settings.temperature
     : which == 5 ? settings.top_p
                  : settings.min_p) = entry < 0 ? -1 : column.real(entry);
  }
}

ROWSEED_DEVICE void open_row(const Call &call, Place place) {
  const Batch &batch = call.batch;
  const uint32_t vocab = uint32_t(batch.columns), item = batch.logits.dtype == kFloat32 ? 4 : 2;
  const uint32_t span = call.groups_per_block, groups = (vocab + kGroup - 1) / kGroup;
  const uint32_t first = lesser(team_rank() * span, groups), own = lesser(span, groups - first);
  const char *logits = batch.logits.address(place.request, place.position);
  const bool dense = batch.logits.stride[2] == item;

  // Memory has the slice's first 64 KiB to work on until the read loop starts.
  const uint32_t stop = dense ? lesser((first + own) * kGroup, vocab) * item : 0;
  ROWSEED_UNROLL
  for (uint32_t sector = 0; sector < 4 * kThreads; sector += kThreads)
    if (const uint32_t byte = first * kGroup * item + (sector + thread_index()) * 32; byte < stop)
      prefetch(logits + byte);

  Shared &block = shared();
  if (lane_index() == 0)
    read_setting(batch, place, warp_index());
  if (thread_index() == kThreads - 1) {
    const char *allowed = batch.allowed.data ? batch.allowed.address(place.request, place.position) : nullptr;
    const uint32_t wide_end = dense && reinterpret_cast<uintptr_t>(logits) % 16 == 0 ? vocab / kChunk * kChunk : 0;
    block.source = {logits, allowed, batch.logits.stride[2], batch.allowed.stride[2], batch.logits.dtype,
                    vocab,  wide_end};
    const uint64_t place_in_grid =
        (uint64_t(team_index()) * team_size() + team_rank()) * cluster_width() + width_rank();
    char *summaries =
        call.scratch ? call.scratch + place_in_grid * span * kSummaryBytes : shared_memory() + sizeof(Shared);
    float *maxima = reinterpret_cast<float *>(summaries);
    block.slice = {first, own, maxima, reinterpret_cast<uint8_t *>(maxima + span)};
    block.request = place.request;
  }
  block_barrier();
}

} // namespace rowseed::cuda
