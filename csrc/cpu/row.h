// One row of logits, as the stages see it: blocks that can be loaded, and each block's maximum, which scan.h finds.
//
// No token comes earlier in the order than its block's maximum would at the block's first id. So the maxima, a 32nd of
// the row, say which blocks can hold a token of a prefix, and the later stages read only those again.
//
// In a whole step, a block is loaded through the row's view: with the edits so far, and dead outside the band that the
// filters so far have left. Whoever changes the view repairs the maxima.
#pragma once

#include <memory>
#include <tuple>
#include <vector>

#include "../batch.h"
#include "edited.h"

namespace rowseed::cpu {

constexpr int kTile = kBlock; // blocks in a tile, so that a tile's maxima load and compare like a block's logits
constexpr int kCacheLine = 64;

enum Cache { kSecondLevel = 2, kFirstLevel = 3 };

// The place may be past the end of the tensor.
template <Cache cache> ROWSEED_INLINE void prefetch(const char *start, int bytes) {
  __builtin_prefetch(reinterpret_cast<const void *>(uintptr_t(start) + bytes), 0, cache);
}

// A thread keeps one Row, and opens each of its rows in turn. Blocks and tiles are numbered from 0.
class Row {
public:
  explicit Row(const Batch &batch)
      : first_block(batch.first_id / (4 * kBlock) * 4), lead(batch.first_id - first_block * kBlock),
        columns(batch.columns), blocks((lead + columns + kBlock - 1) / kBlock), tiles((blocks + kTile - 1) / kTile),
        dtype(batch.logits.dtype), first_whole((lead + kBlock - 1) / kBlock),
        stop_whole(batch.logits.stride[2] == bytes_of(dtype) ? (lead + columns) / kBlock : 0),
        maxima(new Logits[2 * tiles]), workspace(&maxima[tiles]), batch_(batch) {}

  const int64_t first_block; // the stream's number for block 0: a multiple of 4, as one Philox call serves four
  const int64_t lead;        // the place of column 0 among the blocks' tokens; only a shard's is not 0
  const int64_t columns;
  const int blocks, tiles;
  const Dtype dtype;
  const int first_whole, stop_whole;      // the blocks that vector loads can read
  const std::unique_ptr<Logits[]> maxima; // of live logits, by tile; -inf for a block with none
  Logits *const workspace;                // one value a block, which any step may overwrite
  std::vector<uint64_t> weights;          // weight_table.h's
  float max_logit = -kInfinity;
  uint32_t routes = 0;

  struct View {
    bool edited = false, narrowed = false;
    Cut kept, dropped = kNoTokens;
  } view;
  EditedLogits edited;

  void open(int64_t request, int64_t position) {
    view = {};
    request_ = request;
    position_ = position;
    data_ = batch_.logits.address(request, position);
    allowed_ = batch_.allowed.data ? batch_.allowed.address(request, position, first_block) : nullptr;
    const bool last = position + 1 == batch_.positions;
    const bool more = stop_whole && (!last || request + 1 < batch_.requests);
    ahead_ = more ? batch_.logits.address(request + last, last ? 0 : position + 1) : nullptr;
    ahead_bytes_ = more ? columns * bytes_of(dtype) : 0;
  }

  // Keep the view and its maxima, and go back to them.
  void remember() { remembered_ = {view, max_logit}, remembered_maxima_.assign(&maxima[0], &maxima[0] + tiles); }
  void recall() {
    std::tie(view, max_logit) = remembered_;
    std::copy(remembered_maxima_.begin(), remembered_maxima_.end(), &maxima[0]);
  }

  float maximum(int block) const { return maxima[block / kTile][block % kTile]; }
  int64_t first_id(int block) const { return (first_block + block) * kBlock; }
  int64_t first_column(int block) const { return int64_t(block) * kBlock - lead; }
  const char *address(int block, Dtype as) const { return data_ + first_column(block) * bytes_of(as); }
  bool masked() const { return allowed_; }
  uint32_t allowed(int block) const { return Array::load<uint32_t>(allowed_ + block * batch_.allowed.stride[2]); }

  // Loops that only compute call this, so that memory is busy with the next row meanwhile. Each asks for about the
  // cache lines that can arrive during one of its turns.
  ROWSEED_INLINE void read_ahead(int lines) {
    if (ahead_bytes_ < lines * kCacheLine)
      return;
    for (int line = 0; line < lines; ++line)
      prefetch<kSecondLevel>(ahead_, line * kCacheLine);
    ahead_ += lines * kCacheLine;
    ahead_bytes_ -= lines * kCacheLine;
  }

  // A dead token is -inf or NaN.
  ROWSEED_INLINE Logits stored(int block) const {
    const bool whole = block >= first_whole && block < stop_whole;
    const bool altered = view.narrowed || (view.edited && edited.marks[block]);
    const Logits logits =
        __builtin_expect(whole && !altered, 1) ? load_block(address(block, dtype), dtype) : viewed(block);
    return allowed_ ? only(allowed(block), logits) : logits;
  }

  // As stored(), with the largest float for +inf.
  ROWSEED_INLINE Logits load(int block) const {
    const Logits logits = stored(block);
    return by_part([&](int p) ROWSEED_LAMBDA { return lesser(every<Floats>(kLargest), logits.part[p]); });
  }

  // Of one token of this row, as the caller stored it.
  float given_logit(int64_t id) const { return batch_.logits.real(request_, position_, id - batch_.first_id); }

  // Of one token of the view's band; -inf if it is dead.
  float logit(int64_t id) const {
    if (allowed_ && !(allowed(int(id / kBlock - first_block)) >> id % kBlock & 1))
      return -kInfinity;
    return live_logit(view.edited && edited.has(uint32_t(id)) ? edited.logits[edited.place(uint32_t(id))]
                                                              : given_logit(id));
  }

  // The blocks of a tile that may hold a token of the prefix.
  ROWSEED_INLINE uint32_t blocks_within(Cut cut, int tile) const {
    return Cut{cut.logit, cut.last_id >> 5}.keeps(maxima[tile], first_block + tile * kTile);
  }

  // Calls visit(block) for those blocks, in the order of ids, for as long as it returns true. So does the result.
  template <class Visit> ROWSEED_INLINE bool visit_blocks(Cut cut, Visit visit) {
    for (int tile = 0; tile < tiles; ++tile) {
      read_ahead(1);
      for (uint32_t bits = blocks_within(cut, tile); bits; bits &= bits - 1)
        if (!visit(tile * kTile + __builtin_ctz(bits)))
          return false;
    }
    return true;
  }

  // Whether a prefix's tokens are all the row's, with their logits as they lie side by side in memory.
  bool is_plain(Cut cut) const {
    return cut.keeps_all() && !allowed_ && !view.edited && !view.narrowed && max_logit < kLargest && stop_whole;
  }

  // Calls visit(logits) for those blocks, with -inf for a token outside the prefix. A block's logits come in any order.
  // A visit that takes less time than memory does should leave reading ahead to a later, slower pass.
  template <bool reads_ahead = true, class Visit> ROWSEED_INLINE void visit_logits(Cut cut, Visit visit) {
    visit_logits(cut, visit, [&](int first) ROWSEED_LAMBDA {
      with_dtype(dtype, [&](auto as) ROWSEED_LAMBDA {
        const char *start = address(first, as);
        for (int i = 0; i < kTile; ++i, start += kBlock * bytes_of(as)) {
          if (reads_ahead)
            read_ahead(kBlock * bytes_of(as) / kCacheLine);
          visit(load_any_order(start, as));
        }
      });
    });
  }

  // The same, but a plain tile of whole blocks goes to visit_tile(its first block).
  template <class Visit, class VisitTile> ROWSEED_INLINE void visit_logits(Cut cut, Visit visit, VisitTile visit_tile) {
    const bool plain = is_plain(cut);
    for (int tile = 0; tile < tiles; ++tile) {
      const int first = tile * kTile;
      const uint32_t live = blocks_within(cut, tile);
      if (plain && live == kAllBits && first >= first_whole && first + kTile <= stop_whole) {
        visit_tile(first);
      } else {
        read_ahead(1);
        for_each_bit(live, [&](int i) ROWSEED_LAMBDA {
          read_ahead(2);
          visit(cut.only_kept(load(first + i), first_id(first + i)));
        });
      }
    }
  }

private:
  // Any block, through the view.
  __attribute__((noinline)) Logits viewed(int block) const {
    const bool whole = block >= first_whole && block < stop_whole;
    Logits logits = whole ? load_block(address(block, dtype), dtype) : gather(block);
    if (view.edited)
      edited.patch(block, logits);
    if (!view.narrowed)
      return logits;
    logits = by_part([&](int p) ROWSEED_LAMBDA { return lesser(every<Floats>(kLargest), logits.part[p]); });
    return only(view.kept.keeps(logits, first_id(block)) & ~view.dropped.keeps(logits, first_id(block)), logits);
  }

  // For strided logits, and for a block that the row covers only in part.
  __attribute__((noinline, cold)) Logits gather(int block) const {
    float values[kBlock];
    for (int i = 0; i < kBlock; ++i) {
      const int64_t column = first_column(block) + i;
      values[i] = column >= 0 && column < columns ? batch_.logits.real(request_, position_, column) : -kInfinity;
    }
    return load_block(reinterpret_cast<const char *>(values), kFloat32);
  }

  const Batch &batch_;
  std::pair<View, float> remembered_;
  std::vector<Logits> remembered_maxima_;
  int64_t request_ = 0, position_ = 0, ahead_bytes_ = 0;
  const char *data_ = nullptr, *allowed_ = nullptr, *ahead_ = nullptr;
};

} // namespace rowseed::cpu
