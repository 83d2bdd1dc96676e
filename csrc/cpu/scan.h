// The scan: the one full read of a row, which leaves each block's maximum and the row's.
//
// A maximum rounds nothing and is the same in any order, so the reads may take whatever order suits the memory. The
// unit here is a stretch: kLanes blocks, whose maxima fill one vector.
#pragma once

#include <atomic>

#include "row.h"

namespace rowseed::cpu {

// How many places of a row are read side by side, and how many bytes ahead each is prefetched.
template <int streams, int ahead> struct Pattern {
  static constexpr int kStreams = streams, kAhead = ahead;
};

// On Ice Lake, Zen 2 and Zen 3, one stream of loads leaves memory idle a third of the time, since the hardware's
// prefetch starts afresh at each page. The bytes asked for here are about what memory holds in flight.
using WithPrefetch = Pattern<4, 512>;
// A Zen 5's own prefetcher keeps up with two streams, and more streams or requests slow it by half.
using WithoutPrefetch = Pattern<2, 0>;

// Whether this processor is like a Zen 5. A test sets it, to run both patterns on any.
#ifdef __x86_64__
inline std::atomic<bool> prefetches_itself{__builtin_cpu_is("amd") && __builtin_cpu_supports("avx512f")};
#else
inline std::atomic<bool> prefetches_itself{false};
#endif

template <int first> constexpr uint32_t every_other(uint32_t i) { return first + 2 * i; }

ROWSEED_INLINE Floats lane_maxima(const Logits &logits) {
  Floats largest = every<Floats>(-kInfinity);
  ROWSEED_UNROLL
  for (const Floats &part : logits.part)
    largest = greater(part, largest); // drops NaN
  return largest;
}

// With count = kLanes, lane i of the result is the largest lane of read(first + i).
template <int count, class Read> ROWSEED_INLINE Floats fold(Read read, int first = 0) {
  if constexpr (count == 1) {
    return read(first);
  } else {
    const Floats a = fold<count / 2>(read, first), b = fold<count / 2>(read, first + count / 2);
    return greater(shuffle<every_other<0>>(a, b), shuffle<every_other<1>>(a, b));
  }
}

inline Floats &maxima_of(Row &row, unsigned stretch) { return row.maxima[stretch / kParts].part[stretch % kParts]; }

// Reads several stretches of whole blocks, `apart` from each other, side by side. The loops stay rolled: unrolled, a
// stream's loads leave the order of their addresses, and prefetch worse.
template <Dtype dtype, bool masked, int streams, int ahead>
ROWSEED_INLINE void scan_whole(Row &row, int stretch, int apart) {
  constexpr int kBytes = kBlock * bytes_of(dtype);
  Floats pairs[streams][kLanes / 2];
  _Pragma("GCC unroll 1") for (int pair = 0; pair < kLanes / 2; ++pair) {
    _Pragma("GCC unroll 1") for (int stream = 0; stream < streams; ++stream) {
      const int first = (stretch + stream * apart) * kLanes + 2 * pair;
      if (masked && !(row.allowed(first) | row.allowed(first + 1))) { // as most are, after a filter's mask
        pairs[stream][pair] = every<Floats>(-kInfinity);
        continue;
      }
      const char *start = row.address(first, dtype);
      for (int line = 0; ahead && line < 2 * kBytes; line += kCacheLine)
        prefetch<kFirstLevel>(start, ahead + line);
      pairs[stream][pair] = fold<2>([&](int i) ROWSEED_LAMBDA {
        const char *block = start + i * kBytes;
        return lane_maxima(masked ? only(row.allowed(first + i), load_block(block, dtype))
                                  : load_any_order(block, dtype));
      });
    }
  }
  for (int stream = 0; stream < streams; ++stream)
    maxima_of(row, stretch + stream * apart) =
        fold<kLanes / 2>([&](int pair) ROWSEED_LAMBDA { return pairs[stream][pair]; });
}

// Any other stretch: one at an end of the row, or of strided logits.
__attribute__((noinline)) inline void scan_edge(Row &row, int stretch) {
  Floats lanes[kLanes];
  for (int i = 0, block = stretch * kLanes; i < kLanes; ++i, ++block)
    lanes[i] = block < row.blocks ? lane_maxima(row.stored(block)) : every<Floats>(-kInfinity);
  maxima_of(row, stretch) = fold<kLanes>([&](int i) ROWSEED_LAMBDA { return lanes[i]; });
}

template <Dtype dtype, bool masked, class Pattern> __attribute__((noinline)) void scan_stretches(Row &row) {
  constexpr int kStreams = Pattern::kStreams;
  const int stop = row.stop_whole / kLanes;
  int next = 0;
  for (; next * kLanes < row.first_whole; ++next)
    scan_edge(row, next);
  // An odd distance keeps the streams out of each other's cache sets.
  if (const int apart = ((stop - next) / kStreams - 1) | 1; apart > 0) {
    for (int step = 0; step < apart; ++step)
      scan_whole<dtype, masked, kStreams, Pattern::kAhead>(row, next + step, apart);
    next += kStreams * apart;
  }
  for (; next < stop; ++next)
    scan_whole<dtype, masked, 1, Pattern::kAhead>(row, next, 0);
  for (; next < row.tiles * kParts; ++next)
    scan_edge(row, next);
}

// Repairs one block's maximum, after a change of the row's view.
__attribute__((noinline)) inline void scan_again(Row &row, int block) {
  const Floats lanes = lane_maxima(row.load(block));
  maxima_of(row, block / kLanes)[block % kLanes] = fold<kLanes>([&](int) ROWSEED_LAMBDA { return lanes; })[0];
}

// From the blocks' maxima. Returns whether any token is live.
inline bool find_max_logit(Row &row) {
  Floats largest = every<Floats>(-kInfinity);
  for (int stretch = 0, stretches = row.tiles * kParts; stretch < stretches; ++stretch) {
    Floats &maxima = maxima_of(row, stretch);
    maxima = lesser(maxima, every<Floats>(kLargest));
    largest = greater(maxima, largest);
  }
  row.max_logit = live_logit(fold<kLanes>([&](int) ROWSEED_LAMBDA { return largest; })[0]);
  return row.max_logit > -kInfinity;
}

inline bool scan(Row &row) {
  with_dtype(row.dtype, [&](auto dtype) {
    const auto read = [&](auto pattern) {
      using Chosen = decltype(pattern);
      row.masked() ? scan_stretches<dtype(), true, Chosen>(row) : scan_stretches<dtype(), false, Chosen>(row);
    };
    prefetches_itself.load(std::memory_order_relaxed) ? read(WithoutPrefetch()) : read(WithPrefetch());
  });
  return find_max_logit(row);
}

} // namespace rowseed::cpu
