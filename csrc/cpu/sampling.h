// The kernels that give tokens and kept sets. _backends/protocol.py describes their arguments.
#pragma once

#include "sampler.h"

namespace rowseed::cpu {

inline uint32_t sample(int threads, const Batch &batch, const Array &tokens) {
  return for_each_item(threads, batch, batch.requests,
                       [&](Sampler &sampler, int64_t b) { tokens.store(sampler.token(b), b); });
}

inline uint32_t verify_draft(int threads, const Batch &batch, const Array &drafts, const Array &tokens,
                             const Array &accepted) {
  return for_each_item(threads, batch, batch.requests, [&](Sampler &sampler, int64_t b) {
    int64_t t = 0;
    for (;; ++t) {
      const int64_t token = sampler.token(b, t);
      tokens.store(token, b, t);
      if (t + 1 == batch.positions || token == kNoToken || token != drafts.integer(b, t))
        break;
    }
    accepted.store(t, b);
    while (++t < batch.positions)
      tokens.store(kNoToken, b, t);
  });
}

inline uint32_t count_kept(int threads, const Batch &batch, const Array &counts) {
  return for_each_item(threads, batch, batch.requests, [&](Sampler &sampler, int64_t b) {
    counts.store(sampler.open(b) ? count_within(sampler.row, sampler.filters().kept()) : 0, b);
  });
}

// Calls write(block, bits of its kept tokens) for every block of a request's row.
template <class Write> ROWSEED_INLINE void write_kept(Sampler &sampler, int64_t request, Write write) {
  Row &row = sampler.row;
  int next = 0;
  if (sampler.open(request)) {
    const Cut cut = sampler.filters().kept();
    row.visit_blocks(cut, [&](int block) ROWSEED_LAMBDA {
      for (; next < block; ++next)
        write(next, 0);
      write(next++, cut.keeps(row.load(block), row.first_id(block)));
      return true;
    });
  }
  for (; next < row.blocks(); ++next)
    write(next, 0);
}

inline uint32_t kept_mask(int threads, const Batch &batch, const Array &mask) {
  return for_each_item(threads, batch, batch.requests, [&](Sampler &sampler, int64_t b) {
    write_kept(sampler, b, [&](int block, uint32_t bits) { mask.store(bits, b, block); });
  });
}

inline uint32_t filter_logits(int threads, const Batch &batch, const Array &filtered) {
  return for_each_item(threads, batch, batch.requests, [&](Sampler &sampler, int64_t b) {
    write_kept(sampler, b, [&](int block, uint32_t bits) {
      const Logits logits = only(bits, bits ? sampler.row.stored(block) : Logits{});
      store_block(filtered.address(b, block * kBlock), filtered.dtype, logits, batch.columns - block * kBlock);
    });
  });
}

} // namespace rowseed::cpu
