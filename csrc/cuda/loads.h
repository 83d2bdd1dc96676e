// The scan's loads, a round at a time.
#pragma once

#include "read.h"

namespace rowseed::cuda {

// A thread's loads of one round: four, each coalesced with those of the thread's neighbours.
struct Loads {
  static constexpr uint32_t kCount = 4, kBytesPerLoad = kRoundBytes / kCount;
  static_assert(kBytesPerLoad == 16 * kThreads);
  const char *address;
  int32_t bytes_left; // of the slice's wide blocks, from `address` on
  uint32_t words[kCount][4] = {};

  ROWSEED_DEVICE Loads(const char *logits, uint32_t item_bytes, uint32_t blocks) {
    const uint32_t byte = 16 * thread_index(), span_bytes = kSpan * item_bytes, in_span = byte & (span_bytes - 1);
    address = logits + ((byte - in_span) * team_size() + team_rank() * span_bytes + in_span);
    bytes_left = blocks * kBlock * item_bytes - byte;
  }

  ROWSEED_DEVICE bool reaches(uint32_t load) const { return bytes_left > int32_t(load * kBytesPerLoad); }

  // A load past the end keeps its old words.
  ROWSEED_DEVICE void start_round() {
    ROWSEED_UNROLL
    for (uint32_t load = 0; load < kCount; ++load, address += kBytesPerLoad * team_size())
      if (reaches(load))
        load_wide(address, words[load]);
    bytes_left -= kRoundBytes;
  }

  // The next round to start, or one so many after it.
  ROWSEED_DEVICE void prefetch_round(uint32_t later = 0) const {
    if (reaches((later + 1) * kCount - 1)) {
      ROWSEED_UNROLL
      for (uint32_t load = later * kCount; load < (later + 1) * kCount; ++load)
        prefetch(address + load * kBytesPerLoad * team_size());
    }
  }
};

// Of the row that is open, before the first round.
ROWSEED_DEVICE Loads first_loads() {
  return {shared().source.logits, item_bytes(shared().source.dtype), shared().slice.wide_blocks};
}

} // namespace rowseed::cuda
