// Spreads rows over threads: torch's, or else new ones that end with the call. One thread takes all of a row, so their
// number changes no result.
#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <future>
#include <vector>

namespace rowseed::cpu {

// Hands out the numbers below a count, in runs, so that a thread's next row usually follows its last one in memory.
class Queue {
public:
  Queue(int64_t count, int64_t threads)
      : count_(count), run_(std::max<int64_t>(1, count / (kRunsPerThread * threads))) {}

  template <class Visit> void drain(Visit visit) {
    for (int64_t first; (first = next_.fetch_add(run_, std::memory_order_relaxed)) < count_;)
      for (int64_t item = first; item < std::min(first + run_, count_); ++item)
        visit(item);
  }

private:
  // So that a slow run or a late thread leaves the others little to wait for.
  static constexpr int64_t kRunsPerThread = 8;
  const int64_t count_, run_;
  std::atomic<int64_t> next_{0};
};

// GOMP_parallel of torch's OpenMP runtime, or null. Its threads spin for a while after each of torch's operators, so
// threads of our own would have to share their cores.
using OpenMp = void (*)(void (*)(void *), void *, unsigned threads, unsigned flags);
inline std::atomic<OpenMp> openmp{nullptr};

inline void use_openmp(OpenMp parallel) { openmp = parallel; }

// Runs work(queue) on up to `threads` threads, and joins the bits that they return. `size` is an item's values.
inline uint32_t in_parallel(int threads, int64_t count, int64_t size, const std::function<uint32_t(Queue &)> &work) {
  constexpr int64_t kWorthAThread = 1 << 19; // logits, whose scan takes several times as long as waking a thread
  const int64_t used = std::max<int64_t>(1, std::min<int64_t>({threads, count, count * size / kWorthAThread}));
  Queue queue(count, used);
  if (used == 1)
    return work(queue);

  std::vector<std::packaged_task<uint32_t()>> shares; // which carry an exception back to this thread
  for (int64_t share = 0; share < used; ++share)
    shares.emplace_back([&] { return work(queue); });
  Queue untaken(used, used);
  auto take_shares = [&] { untaken.drain([&](int64_t share) { shares[share](); }); };
  if (const OpenMp parallel = openmp) {
    // The whole team, since a smaller one would end the other threads, and torch would start them again.
    parallel([](void *take) { (*static_cast<decltype(take_shares) *>(take))(); }, &take_shares, threads, 0);
  } else {
    std::vector<std::future<void>> others; // which wait when they are destroyed
    for (int64_t thread = 1; thread < used; ++thread)
      others.push_back(std::async(std::launch::async, take_shares));
    take_shares();
  }
  uint32_t bits = 0;
  for (auto &share : shares)
    bits |= share.get_future().get();
  return bits;
}

} // namespace rowseed::cpu
