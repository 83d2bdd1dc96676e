// Spreads rows over threads. None outlives a call, so a forked child and concurrent callers share nothing.
#pragma once

#include <algorithm>
#include <atomic>
#include <future>
#include <vector>

namespace rowseed::cpu {

// Hands out the numbers below a count, in runs, so that a thread's next row usually follows its last one in memory.
class Queue {
public:
  Queue(int64_t count, int64_t threads) : count_(count), run_(std::max<int64_t>(1, count / (8 * threads))) {}

  template <class Visit> void drain(Visit visit) {
    for (int64_t first; (first = next_.fetch_add(run_, std::memory_order_relaxed)) < count_;)
      for (int64_t item = first; item < std::min(first + run_, count_); ++item)
        visit(item);
  }

private:
  const int64_t count_, run_;
  std::atomic<int64_t> next_{0};
};

// Runs work(queue) on up to `threads` threads, and joins the bits that they return. `size` is an item's values.
template <class Work> uint32_t in_parallel(int threads, int64_t count, int64_t size, Work work) {
  constexpr int64_t kWorthAThread = 1 << 19;
  const int64_t used = std::max<int64_t>(1, std::min<int64_t>({threads, count, count * size / kWorthAThread}));
  Queue queue(count, used);
  std::vector<std::future<uint32_t>> others;
  for (int64_t thread = 1; thread < used; ++thread)
    others.push_back(std::async(std::launch::async, [&] { return work(queue); }));
  uint32_t bits = work(queue);
  for (auto &other : others)
    bits |= other.get();
  return bits;
}

} // namespace rowseed::cpu
