// Runs a cluster's threads as fibers, in an order that a seed decides.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdarg>
#include <memory>
#include <mutex>
#include <random>
#include <stdexcept>
#include <vector>

#include "machine.h"

namespace rowseed::emulator {

Thread *current;
Grid grid;
Counters counters;

namespace {

// In the order of SCHEDULES in __init__.py. With priorities, a warp runs as far ahead of the next as it can.
enum Schedule { kUniform, kWarpPriority, kRising, kFalling };

constexpr size_t kStackBytes = (32 << 10) + 64; // not a power of two, or all stacks would share a few cache sets
constexpr uint32_t kMaxThreads = kMaxCluster * kThreads;

struct Fiber : Thread {
  jmp_buf resume;
  bool started;
  uint32_t queue;
};

// Two meetings take turns, since a thread can reach the next while others still read the last.
struct Rendezvous {
  uint32_t arrived = 0, turn = 0;
  Site site;
  Meeting meetings[2];
};

Schedule schedule;
std::minstd_rand random_numbers;
std::string removed_barrier;
char fault[300];

Fiber fibers[kMaxThreads];
alignas(64) char stacks[kMaxThreads][kStackBytes];
jmp_buf host;
void (*running_kernel)(const Call &);
const Call *running_call;

std::vector<Fiber *> ready[kMaxThreads / kWarp]; // by priority
uint32_t first_ready, threads, finished[kMaxCluster];
Rendezvous rendezvous[kCluster + 1][kMaxThreads / kWarp];

Fiber &self() { return *static_cast<Fiber *>(current); }

void wake(Fiber &fiber) {
  ready[fiber.queue].push_back(&fiber);
  first_ready = std::min(first_ready, fiber.queue);
}

[[noreturn]] void run_next() {
  while (first_ready < threads / kWarp && ready[first_ready].empty())
    ++first_ready;
  if (first_ready == threads / kWarp)
    _longjmp(host, 1);
  auto &queue = ready[first_ready];
  std::swap(queue.back(), queue[uint64_t(random_numbers()) * queue.size() >> 31]);
  current = queue.back();
  queue.pop_back();
  _longjmp(self().resume, 1);
}

// swapcontext makes a system call, so only a fiber's first entry uses a context.
void suspend() {
  if (!_setjmp(self().resume))
    run_next();
}

void fiber_main() {
  if (!_setjmp(self().resume))
    _longjmp(host, 1);
  for (;;) {
    running_kernel(*running_call);
    if (++finished[current->block] == kThreads)
      close_block(current->block);
    suspend();
  }
}

void start(uint32_t index) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[index], 0, kStackBytes};
  makecontext(&context, fiber_main, 0);
  current = &fibers[index];
  self().started = true;
  if (!_setjmp(host))
    setcontext(&context);
}

void queue_threads() {
  std::vector<uint32_t> priorities(threads / kWarp);
  for (uint32_t warp = 0; warp < priorities.size(); ++warp) {
    priorities[warp] = schedule == kUniform ? 0 : schedule == kFalling ? priorities.size() - 1 - warp : warp;
    ready[warp].clear();
    for (auto &of_scope : rendezvous)
      of_scope[warp].arrived = 0;
  }
  if (schedule == kWarpPriority)
    std::shuffle(priorities.begin(), priorities.end(), random_numbers);
  first_ready = 0;
  for (uint32_t index = 0; index < threads; ++index) {
    if (!fibers[index].started)
      start(index);
    static_cast<Thread &>(fibers[index]) = {index / kThreads, index % kThreads, {}};
    fibers[index].queue = priorities[index / kWarp];
    wake(fibers[index]);
  }
}

void run_cluster() {
  queue_threads();
  std::fill_n(finished, kMaxCluster, 0);
  fault[0] = 0;
  if (!_setjmp(host))
    run_next();
  current = nullptr;
  if (!fault[0] && std::count(finished, finished + kMaxCluster, kThreads) == threads / kThreads)
    return;
  for (Fiber &fiber : fibers)
    fiber.started = false;
  throw std::runtime_error(fault[0] ? fault : "deadlock: some threads wait for others that never come");
}

} // namespace

void fail(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(fault, sizeof fault, format, arguments);
  va_end(arguments);
  _longjmp(host, 1);
}

void give_way() {
  wake(self());
  suspend();
}

const Meeting &meet(Scope scope, uint32_t value, Site site) {
  const uint32_t index = &self() - fibers, size = scope == kOneWarp ? kWarp : scope == kOneBlock ? kThreads : threads;
  Rendezvous &place = rendezvous[scope][index / size];
  Meeting &meeting = place.meetings[place.turn];
  if (place.arrived == 0)
    place.site = site, meeting.sum = meeting.largest = 0;
  else if (place.site.line != site.line || place.site.file != site.file)
    fail("divergence: threads meet at both %s:%d and %s:%d", place.site.file, place.site.line, site.file, site.line);
  meeting.sum += value;
  meeting.largest = std::max(meeting.largest, value);
  meeting.values[index % kWarp] = value;
  if (++place.arrived == size) {
    place.arrived = 0, place.turn ^= 1;
    std::for_each_n(fibers + index / size * size, size, wake);
  }
  suspend();
  return meeting;
}

void order_memory(Scope scope) {
  for (int narrower = kOneWarp; narrower <= scope; ++narrower)
    ++current->barriers[narrower];
}

void barrier(Scope scope, Site site) {
  if (!removed_barrier.empty() && site.name() == removed_barrier)
    return;
  meet(scope, 0, site);
  order_memory(scope);
}

void run_grid(void (*kernel)(const Call &), const Call &call, uint32_t clusters, Shape shape, size_t shared_bytes) {
  static std::mutex one_launch;
  const std::lock_guard lock(one_launch);
  if (clusters == 0 || shape.team * shape.width - 1 >= kMaxCluster || std::min(shape.team, shape.width) != 1)
    throw std::runtime_error("no GPU takes a grid of this shape");
  ++counters.launches;
  running_kernel = kernel, running_call = &call;
  threads = shape.team * shape.width * kThreads;
  grid = {shape, 0, random_numbers() % 2 == 0};
  for (; grid.cluster < clusters; ++grid.cluster) {
    open_memory(call, shared_bytes, random_numbers());
    run_cluster();
  }
}

// For the launches that follow. `barrier` is empty, or the "file.h:line" of a barrier to leave out.
extern "C" __attribute__((visibility("default"))) void configure(Schedule order, uint32_t seed, const char *barrier) {
  schedule = order;
  random_numbers.seed(seed + 1);
  removed_barrier = barrier;
  counters = {};
}

} // namespace rowseed::emulator
