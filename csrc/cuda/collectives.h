// Sums and maxima over a CTA or a team. Every thread of the scope calls them, and gets the result.
//
// They are of integers, so the result does not depend on how tokens were dealt to threads.
#pragma once

#include "shared.h"

namespace rowseed::cuda {

struct Sum {
  template <class T> static ROWSEED_DEVICE T of(T a, T b) { return a + b; }
  static ROWSEED_DEVICE uint32_t in_warp(uint32_t value) { return warp_add(value); }
  static ROWSEED_DEVICE uint64_t in_warp(uint64_t value) {
    // The hardware adds 32-bit words. Those of 32 lanes cannot overflow if each has at most 22 bits.
    constexpr uint32_t kLimb = (1 << 22) - 1;
    return warp_add(value & kLimb) + (uint64_t(warp_add(value >> 22 & kLimb)) << 22) +
           (uint64_t(warp_add(uint32_t(value >> 44))) << 44);
  }
};

struct Max {
  template <class T> static ROWSEED_DEVICE T of(T a, T b) { return greater(a, b); }
  static ROWSEED_DEVICE uint32_t in_warp(uint32_t value) { return warp_max(value); }
  static ROWSEED_DEVICE uint64_t in_warp(uint64_t value) {
    const uint32_t high = warp_max(uint32_t(value >> 32));
    return uint64_t(high) << 32 | warp_max(value >> 32 == high ? uint32_t(value) : 0);
  }
};

// Two buffers take turns, so one barrier a use is enough: whoever writes a buffer again has passed the barrier of the
// use in between, which every reader of the old values has reached.
ROWSEED_DEVICE uint64_t *next_partials(Scope scope) {
  return shared().partials[scope][(shared().turns[thread_index()] ^= 1u << scope) >> scope & 1];
}

template <class Operation, class T> ROWSEED_DEVICE T reduce_in_cta(T value) {
  uint64_t *partials = next_partials(kInCta);
  value = Operation::in_warp(value);
  if (lane_index() == 0)
    partials[warp_index()] = value;
  cta_barrier();
  return Operation::in_warp(lane_index() < kWarps ? T(partials[lane_index()]) : 0);
}

template <class Operation> ROWSEED_STEP uint64_t reduce(uint64_t value) {
  if (team_size() == 1)
    return reduce_in_cta<Operation>(value);
  uint64_t *partials = next_partials(kInTeam);
  value = Operation::in_warp(value);
  if (lane_index() < team_size())
    peer(partials[team_rank() * kWarps + warp_index()], lane_index()) = value;
  cluster_barrier();
  value = 0;
  ROWSEED_UNROLL
  for (uint32_t base = 0; base < kMaxCluster * kWarps; base += kWarp)
    if (base < team_size() * kWarps)
      value = Operation::of(value, partials[base + lane_index()]);
  return Operation::in_warp(value);
}

struct PrefixSum {
  uint64_t before, total;
};

// The sum over the CTA's earlier threads, and over all of them. Only the first `threads` have a value, or get a result.
ROWSEED_DEVICE PrefixSum prefix_sum(uint64_t value, uint32_t threads = kThreads) {
  uint64_t *partials = next_partials(kInCta);
  const uint32_t lane = lane_index();
  const bool takes_part = thread_index() - lane < threads;
  uint64_t through = value;
  if (takes_part) {
    ROWSEED_UNROLL
    for (uint32_t distance = 1; distance < kWarp; distance *= 2) {
      const uint64_t high = shuffle_up(uint32_t(through >> 32), distance),
                     low = shuffle_up(uint32_t(through), distance);
      through += lane >= distance ? high << 32 | low : 0;
    }
  }
  if (lane == kWarp - 1)
    partials[warp_index()] = through;
  cta_barrier();
  if (!takes_part)
    return {};
  const uint64_t partial = lane < kWarps ? partials[lane] : 0;
  return {Sum::in_warp(lane < warp_index() ? partial : 0) + through - value, Sum::in_warp(partial)};
}

} // namespace rowseed::cuda
