// Spreads items over the threads of the sampler's kernels. One thread makes all of an output, so their number changes
// no result.
#pragma once

#include <functional>

#include "../cpu/threads.h"

namespace rowseed::invariant {

// `cost` is an item's work, in the time that it takes to scan one logit. Not a template, which keeps the build short.
[[gnu::noinline]] inline void for_each(int threads, int64_t count, int64_t cost,
                                       const std::function<void(int64_t)> &visit) {
  cpu::in_parallel(threads, count, cost, [&](cpu::Queue &queue) {
    queue.drain(std::cref(visit));
    return 0u;
  });
}

} // namespace rowseed::invariant
