// The kernel: takes each row through the stages that its outputs need. _core/batch.py says which come together.
#pragma once

#include "audit.h"
#include "score.h"

namespace rowseed::cpu {

inline int64_t draw(Sampler &sampler, int64_t b, int64_t t, bool wants_kept = false) {
  return sampler.open(b, t) ? int64_t(id_of(sampler.draw(wants_kept))) : kNoToken;
}

// Fills `tokens` and `accepted`, from draw_at(position). The rows after a draft's first miss are never read.
template <class Draw> void verify_draft(const Batch &batch, const Outputs &outputs, int64_t b, Draw draw_at) {
  int64_t t = 0;
  for (;; ++t) {
    const int64_t token = draw_at(t);
    outputs.tokens.store(token, b, t);
    if (t + 1 == batch.positions || token == kNoToken || token != batch.drafts.integer(b, t))
      break;
  }
  outputs.accepted.store(t, b);
  while (++t < batch.positions)
    outputs.tokens.store(kNoToken, b, t);
}

// Calls write(block, bits) for every block, with the tokens that `cut` keeps and `dropped` does not.
template <class Write> ROWSEED_INLINE void write_band(Row &row, Cut cut, Cut dropped, Write write) {
  for (uint32_t block = 0, within = 0, blocks = row.blocks; block < blocks; ++block, within >>= 1) {
    if (block % kTile == 0 && cut.logit < kInfinity) // a row with no token may not have been scanned
      within = row.blocks_within(cut, block / kTile);
    uint32_t bits = 0;
    if (within & 1) {
      const Logits logits = row.load(block);
      bits = cut.keeps(logits, row.first_id(block)) & ~dropped.keeps(logits, row.first_id(block));
    }
    write(block, bits);
  }
}

template <class Write> ROWSEED_INLINE void write_kept(Sampler &sampler, int64_t b, int64_t t, Write write) {
  write_band(sampler.row, sampler.open(b, t) ? sampler.filters().kept() : kNoTokens, kNoTokens, write);
}

inline uint32_t run(int threads, const Batch &batch, const Outputs &outputs) {
  // A draft's positions depend on each other, so one thread takes them all.
  const int64_t positions = outputs.accepted.data ? 1 : batch.positions;
  return for_each_row(threads, batch, positions, [&](Sampler &sampler, int64_t b, int64_t t) {
    Row &row = sampler.row;
    const int64_t number = batch.number(b, t);
    if (outputs.accepted.data)
      verify_draft(batch, outputs, b, [&](int64_t position) { return draw(sampler, b, position); });
    else if (outputs.logprobs.data)
      score_drawn(sampler, outputs, number, draw(sampler, b, t, batch.mode == kFiltered));
    else if (outputs.margins.data)
      audit(sampler, outputs, b, t);
    else if (outputs.tokens.data)
      outputs.tokens.store(draw(sampler, b, t), number);
    if (outputs.summary.data)
      score_given(sampler, outputs, b, t);
    if (outputs.counts.data)
      outputs.counts.store(sampler.open(b, t) ? count_within(row, sampler.filters().kept()) : 0, number);
    if (outputs.mask.data)
      write_kept(sampler, b, t,
                 [mask = outputs.mask, number](int block, uint32_t bits) { mask.store(bits, number, block); });
    if (outputs.filtered.data)
      write_kept(sampler, b, t, [&, out = outputs.filtered.address(number)](int block, uint32_t bits) {
        const Logits logits = only(bits, bits ? row.stored(block) : Logits{});
        store_block(out, row.columns, row.dtype, row.first_column(block), logits);
      });
  });
}

} // namespace rowseed::cpu
