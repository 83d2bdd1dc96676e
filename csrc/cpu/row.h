// One row of logits: reads it once, keeps the maximum of each block, and rereads the blocks that are asked for.
#pragma once

#include <memory>

#include "../batch.h"
#include "block.h"

namespace rowseed::cpu {

constexpr int kCacheLine = 64;

enum Cache { kSecondLevel = 2, kFirstLevel = 3 };

// The place may be past the end of the tensor.
template <Cache cache> ROWSEED_INLINE void prefetch(const char *start, int bytes) {
  __builtin_prefetch(reinterpret_cast<const void *>(uintptr_t(start) + bytes), 0, cache);
}

// A thread keeps one Row, and opens each of its rows in turn. Blocks are numbered from 0, and 32 make a group.
class Row {
public:
  explicit Row(const Batch &batch)
      : first_block(batch.first_id / (4 * kBlock) * 4), columns(batch.columns), batch_(batch),
        lead_(batch.first_id - first_block * kBlock), blocks_((lead_ + columns + kBlock - 1) / kBlock),
        groups_((blocks_ + kBlock - 1) / kBlock), dtype_(batch.logits.dtype),
        first_whole_((lead_ + kBlock - 1) / kBlock),
        stop_whole_(batch.logits.stride[2] == bytes_of(dtype_) ? (lead_ + columns) / kBlock : 0),
        storage_(new Logits[2 * groups_]) {}

  const int64_t first_block; // the stream's number for block 0: a multiple of 4, as one Philox call serves four
  const int64_t columns;
  float top = -kInfinity; // the largest live logit, after scan()
  uint32_t routes = 0;

  int blocks() const { return blocks_; }
  int groups() const { return groups_; }
  const Logits &maxima(int group) const { return storage_[group]; }
  // Room for one value a block, which any step may overwrite.
  Logits *spare() { return &storage_[groups_]; }
  int64_t first_id(int block) const { return (first_block + block) * kBlock; }

  void open(int64_t request, int64_t position) {
    request_ = request;
    position_ = position;
    data_ = batch_.logits.address(request, position);
    allowed_ = batch_.allowed.data ? batch_.allowed.address(request, position, first_block) : nullptr;
    const bool last = position + 1 == batch_.positions;
    const bool more = stop_whole_ && (!last || request + 1 < batch_.requests);
    ahead_ = more ? batch_.logits.address(request + last, last ? 0 : position + 1) : nullptr;
    ahead_bytes_ = more ? columns * bytes_of(dtype_) : 0;
  }

  // Loops that only compute call this, so that memory is busy with the next row meanwhile.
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
    const bool whole = block >= first_whole_ && block < stop_whole_;
    const Logits logits = __builtin_expect(whole, 1) ? load_block(address(block, dtype_), dtype_) : gather(block);
    return allowed_ ? only(allowed(block), logits) : logits;
  }

  // As stored(), with the largest float for +inf.
  ROWSEED_INLINE Logits load(int block) const {
    const Logits logits = stored(block);
    return by_part([&](int p) ROWSEED_LAMBDA { return lesser(every<Floats>(kLargest), logits.part[p]); });
  }

  // Of one token of this row; -inf if it is dead.
  float logit(int64_t id) const {
    const bool masked = allowed_ && !(allowed(int(id / kBlock - first_block)) >> id % kBlock & 1);
    return masked ? -kInfinity : live_logit(batch_.logits.real(request_, position_, id - batch_.first_id));
  }

  // Returns whether any token is live.
  bool scan() {
    dtype_ == kFloat32 ? scan<kFloat32>() : dtype_ == kBfloat16 ? scan<kBfloat16>() : scan<kFloat16>();
    return top > -kInfinity;
  }

  // The blocks of a group that may hold a token of the prefix.
  ROWSEED_INLINE uint32_t blocks_within(Cut cut, int group) const {
    return Cut{cut.logit, cut.last_id >> 5}.keeps(maxima(group), first_block + group * kBlock);
  }

  // Calls visit(block) for those blocks, in the order of ids, for as long as it returns true. So does the result.
  template <class Visit> ROWSEED_INLINE bool visit_blocks(Cut cut, Visit visit) {
    for (int group = 0; group < groups_; ++group) {
      read_ahead(1);
      for (uint32_t bits = blocks_within(cut, group); bits; bits &= bits - 1)
        if (!visit(group * kBlock + __builtin_ctz(bits)))
          return false;
    }
    return true;
  }

  // Calls visit(logits) for every block that has a live token, and perhaps for others. A block's logits come in any
  // order, and +inf is the largest float.
  template <class Visit> ROWSEED_INLINE void visit_all(Visit visit) {
    const bool plain = !allowed_ && top < kLargest;
    for (int group = 0; group < groups_; ++group) {
      const int first = group * kBlock;
      const uint32_t live = blocks_within(Cut{}, group);
      if (plain && live == kAllBits && first >= first_whole_ && first + kBlock <= stop_whole_) {
        dtype_ == kFloat32    ? visit_group<kFloat32>(first, visit)
        : dtype_ == kBfloat16 ? visit_group<kBfloat16>(first, visit)
                              : visit_group<kFloat16>(first, visit);
      } else {
        for_each_bit(live, [&](int i) ROWSEED_LAMBDA { visit(load(first + i)); });
      }
    }
  }

private:
  // The hardware's prefetch starts afresh at each page, so one stream of loads leaves memory idle a third of the time.
  static constexpr int kStreams = 4, kScanAhead = 512; // bytes ahead in each

  const char *address(int block, Dtype dtype) const {
    return data_ + (int64_t(block) * kBlock - lead_) * bytes_of(dtype);
  }
  uint32_t allowed(int block) const { return Array::load<uint32_t>(allowed_ + block * batch_.allowed.stride[2]); }

  // For strided logits, and for a block that the row covers only in part.
  __attribute__((noinline, cold)) Logits gather(int block) const {
    float values[kBlock];
    for (int i = 0; i < kBlock; ++i) {
      const int64_t column = int64_t(block) * kBlock + i - lead_;
      values[i] = column >= 0 && column < columns ? batch_.logits.real(request_, position_, column) : -kInfinity;
    }
    return load_block(reinterpret_cast<const char *>(values), kFloat32);
  }

  template <Dtype dtype, class Visit> ROWSEED_INLINE void visit_group(int first, Visit visit) {
    const char *start = address(first, dtype);
    for (int i = 0; i < kBlock; ++i, start += kBlock * bytes_of(dtype)) {
      read_ahead(bytes_of(dtype) / 2);
      visit(load_any_order(start, dtype));
    }
  }

  static constexpr uint32_t even_lanes(uint32_t i) { return 2 * i; }
  static constexpr uint32_t odd_lanes(uint32_t i) { return 2 * i + 1; }

  static ROWSEED_INLINE Floats lane_maxima(const Logits &logits) {
    Floats largest = every<Floats>(-kInfinity);
    ROWSEED_UNROLL
    for (const Floats &part : logits.part)
      largest = greater(part, largest); // drops NaN
    return largest;
  }

  // With count = kLanes, lane i of the result is the largest lane of read(first + i).
  template <int count, class Read> static ROWSEED_INLINE Floats fold(Read read, int first) {
    if constexpr (count == 1) {
      return read(first);
    } else {
      const Floats a = fold<count / 2>(read, first), b = fold<count / 2>(read, first + count / 2);
      return greater(shuffle<even_lanes>(a, b), shuffle<odd_lanes>(a, b));
    }
  }

  // A stretch is kLanes blocks, whose maxima fill a vector. This reads several, `apart` from each other, side by side.
  // The loops stay rolled: unrolled, a stream's loads leave the order of their addresses, and prefetch worse.
  template <Dtype dtype, bool masked, int streams> ROWSEED_INLINE void scan_whole(int stretch, int apart) {
    constexpr int kBytes = kBlock * bytes_of(dtype);
    Floats pairs[streams][kLanes / 2];
    _Pragma("GCC unroll 1") for (int pair = 0; pair < kLanes / 2; ++pair) {
      _Pragma("GCC unroll 1") for (int stream = 0; stream < streams; ++stream) {
        const int first = (stretch + stream * apart) * kLanes + 2 * pair;
        const char *start = address(first, dtype);
        for (int line = 0; line < 2 * kBytes; line += kCacheLine)
          prefetch<kFirstLevel>(start, kScanAhead + line);
        const auto read = [&](int i) ROWSEED_LAMBDA {
          const char *block = start + i * kBytes;
          return lane_maxima(masked ? only(allowed(first + i), load_block(block, dtype))
                                    : load_any_order(block, dtype));
        };
        pairs[stream][pair] = fold<2>(read, 0);
      }
    }
    for (int stream = 0; stream < streams; ++stream)
      stretch_maxima(stretch + stream * apart) =
          fold<kLanes / 2>([&](int pair) ROWSEED_LAMBDA { return pairs[stream][pair]; }, 0);
  }

  Floats &stretch_maxima(int stretch) { return storage_[unsigned(stretch) / kParts].part[unsigned(stretch) % kParts]; }

  __attribute__((noinline)) Floats edge_maxima(int first) const {
    Floats lanes[kLanes];
    for (int i = 0; i < kLanes; ++i)
      lanes[i] = first + i < blocks_ ? lane_maxima(stored(first + i)) : every<Floats>(-kInfinity);
    return fold<kLanes>([&](int i) ROWSEED_LAMBDA { return lanes[i]; }, 0);
  }

  template <Dtype dtype> void scan() { allowed_ ? scan<dtype, true>() : scan<dtype, false>(); }

  template <Dtype dtype, bool masked> __attribute__((noinline)) void scan() {
    const int stretches = groups_ * kParts, stop = stop_whole_ / kLanes;
    int next = 0;
    for (; next * kLanes < first_whole_; ++next)
      stretch_maxima(next) = edge_maxima(next * kLanes);
    // An odd distance keeps the streams out of each other's cache sets.
    if (const int apart = ((stop - next) / kStreams - 1) | 1; apart > 0) {
      for (int step = 0; step < apart; ++step)
        scan_whole<dtype, masked, kStreams>(next + step, apart);
      next += kStreams * apart;
    }
    for (; next < stop; ++next)
      scan_whole<dtype, masked, 1>(next, 0);
    for (; next < stretches; ++next)
      stretch_maxima(next) = edge_maxima(next * kLanes);

    Floats largest = every<Floats>(-kInfinity);
    for (int stretch = 0; stretch < stretches; ++stretch) {
      stretch_maxima(stretch) = lesser(stretch_maxima(stretch), every<Floats>(kLargest));
      largest = greater(stretch_maxima(stretch), largest);
    }
    top = live_logit(fold<kLanes>([&](int) ROWSEED_LAMBDA { return largest; }, 0)[0]);
  }

  const Batch &batch_;
  const int64_t lead_; // the place of column 0 among the blocks' tokens
  const int blocks_, groups_;
  const Dtype dtype_;
  const int first_whole_, stop_whole_; // the blocks that vector loads can read
  const std::unique_ptr<Logits[]> storage_;
  int64_t request_ = 0, position_ = 0, ahead_bytes_ = 0;
  const char *data_ = nullptr, *allowed_ = nullptr, *ahead_ = nullptr;
};

} // namespace rowseed::cpu
