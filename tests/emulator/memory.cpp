// Checks the kernel's accesses to memory.
//
// The kernel is compiled with -fsanitize=thread, which calls a hook before each access, and the hooks are defined here.
// Two accesses to shared memory race unless a barrier that both threads share lies between them, so a race is found
// whichever of them the schedule puts first.
#include <algorithm>
#include <random>
#include <stdexcept>

#include "machine.h"

namespace rowseed::emulator {

alignas(64) char shared_bytes_of_blocks[kMaxCluster * kSharedCapacity];

namespace {

enum Kind { kRead, kWrite, kAtomic };
constexpr const char *kKindNames[] = {"read", "write", "atomic"};

// The latest accesses of one kind to a byte, by one thread or by several within `spread` of it.
struct Access {
  uint32_t cluster_run; // which run of a cluster made it
  uint16_t thread;
  Scope spread;
  uint32_t barriers[kCluster]; // as in `Thread`, from kOneWarp on
};

struct Extent {
  const char *begin, *end;
};

Access history[sizeof shared_bytes_of_blocks][3];
uint32_t cluster_run;
size_t allowed_bytes = 48 << 10, open_bytes[kMaxCluster];
Extent logits, allowed;

uint32_t own_index() { return current->block * kThreads + current->thread; }

// The narrowest scope that holds this thread and all those of an access.
Scope distance(const Access &access) {
  const uint32_t differences = access.thread ^ own_index();
  const Scope scope = !differences             ? kOneThread
                      : differences < kWarp    ? kOneWarp
                      : differences < kThreads ? kOneBlock
                                               : kCluster;
  return std::max(scope, access.spread);
}

bool is_past(const Access &access) {
  if (access.cluster_run != cluster_run)
    return true;
  const Scope scope = distance(access);
  return scope == kOneThread || current->barriers[scope] > access.barriers[scope - kOneWarp];
}

void check_byte(size_t byte, Kind kind) {
  Access(&earlier)[3] = history[byte];
  for (const Kind other : {kRead, kWrite, kAtomic})
    if ((other != kind || kind == kWrite) && !is_past(earlier[other]))
      fail("race: a %s by thread %u and a %s by thread %u, at byte %zu of shared memory", kKindNames[other],
           earlier[other].thread, kKindNames[kind], own_index(), byte % kSharedCapacity);
  const uint32_t *passed = current->barriers;
  const Scope spread = is_past(earlier[kind]) ? kOneThread : distance(earlier[kind]);
  earlier[kind] = {cluster_run, uint16_t(own_index()), spread, {passed[kOneWarp], passed[kOneBlock], passed[kCluster]}};
}

inline void check_access(const void *address, size_t size, Kind kind) {
  const size_t byte = uintptr_t(address) - uintptr_t(shared_bytes_of_blocks);
  if (byte >= sizeof shared_bytes_of_blocks)
    return;
  const uint32_t block = byte / kSharedCapacity;
  if (byte % kSharedCapacity + size > open_bytes[block])
    fail(open_bytes[block] ? "an access past the end of shared memory" : "an access to a block that has ended");
  // The kernel never mixes sizes below a word with larger ones, so a word's first byte stands for it.
  for (size_t part = 0; part < size; part += 4)
    check_byte(byte + part, kind);
}

Extent extent_of(const Array &array, const Batch &batch, int64_t columns, size_t item) {
  if (!array.data)
    return {};
  return {array.data, array.address(batch.requests - 1, batch.positions - 1, columns - 1) + item};
}

} // namespace

void allow_shared_bytes(size_t bytes) { allowed_bytes = bytes; }

void open_memory(const Call &call, size_t shared_bytes, uint64_t garbage) {
  if (shared_bytes > allowed_bytes)
    throw std::runtime_error("the launch asks for more shared memory than the kernel was allowed");
  ++cluster_run;
  std::mt19937_64 random_bytes(garbage);
  for (uint32_t block = 0; block < kMaxCluster; ++block) {
    open_bytes[block] = block < grid.shape.team * grid.shape.width ? shared_bytes : 0;
    std::generate_n(reinterpret_cast<uint64_t *>(shared_memory(block)), open_bytes[block] / 8, std::ref(random_bytes));
  }
  const Batch &batch = call.batch;
  logits = extent_of(batch.logits, batch, batch.columns, batch.logits.dtype == kFloat32 ? 4 : 2);
  allowed = extent_of(batch.allowed, batch, (batch.columns + kBlock - 1) / kBlock, 4);
}

void close_block(uint32_t block) { open_bytes[block] = 0; }

const char *peer_address(const char *own, uint32_t rank) {
  if (rank >= grid.shape.team * grid.shape.width)
    fail("a read from block %u, which is outside the cluster", rank);
  return shared_memory(rank) + (own - shared_memory(current->block));
}

uint32_t atomic_add(uint32_t *counter, uint32_t amount) {
  give_way();
  check_access(counter, sizeof *counter, kAtomic);
  return (*counter += amount) - amount;
}

void check_load(const char *address, size_t size) {
  const auto inside = [&](Extent extent) { return address >= extent.begin && address + size <= extent.end; };
  if (!inside(logits) && !inside(allowed))
    fail("a load of %zu bytes outside the logits and the mask", size);
  if (size && uintptr_t(address) % size)
    fail("a misaligned load of %zu bytes", size);
  counters.loaded_bytes += size;
}

#define ROWSEED_HOOKS(size)                                                                                            \
  void __tsan_read##size(void *address) { check_access(address, size, kRead); }                                        \
  void __tsan_write##size(void *address) { check_access(address, size, kWrite); }

extern "C" {
ROWSEED_HOOKS(1)
ROWSEED_HOOKS(2)
ROWSEED_HOOKS(4)
ROWSEED_HOOKS(8)
ROWSEED_HOOKS(16)
void __tsan_read_range(void *address, size_t size) { check_access(address, size, kRead); }
void __tsan_write_range(void *address, size_t size) { check_access(address, size, kWrite); }
void __tsan_init() {}
}

} // namespace rowseed::emulator
