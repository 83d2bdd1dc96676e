// The description of a call, as in _batch.py, with its sizes.
#pragma once

#include "array.h"
#include "stream/row.h"

namespace rowseed {

// The entry of the tables that a request uses, or -1.
ROWSEED_INLINE int64_t entry_of(const Array &index, int64_t slots, int64_t request) {
  const int64_t entry = index.data ? index.integer(request) : request;
  return entry >= 0 && entry < slots ? entry : -1;
}

struct Batch {
  Array logits, allowed, index;
  Column seed, offset, top_k, filter_order, temperature, top_p, min_p;
  int64_t slots, first_id;
  int64_t requests, positions, columns;

  // Not valid() for a request whose index is outside the tables.
  ROWSEED_INLINE Settings settings(int64_t request, int64_t position) const {
    const int64_t entry = entry_of(index, slots, request);
    if (entry < 0)
      return {0, 0, 0, -1, 1, 1, 0};
    return {uint64_t(seed.integer(entry)),
            uint64_t(offset.integer(request)) + uint64_t(position),
            top_k.integer(entry),
            filter_order.integer(entry),
            temperature.real(entry),
            top_p.real(entry),
            min_p.real(entry)};
  }
};

struct Penalties {
  Array logits, prompt_tokens, output_tokens, bias_tokens, bias_values, index;
  Column repetition, frequency, presence;
  int64_t slots;
  int64_t requests, vocab, prompt_length, output_length, bias_length;
};

} // namespace rowseed
