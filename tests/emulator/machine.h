// The emulated GPU. It runs one cluster at a time, and a fault ends the launch with an exception.
#pragma once

#include <string>

#include "cuda/call.h"

namespace rowseed::emulator {

using cuda::Call;
using cuda::kMaxCluster;
using cuda::kThreads;
using cuda::kWarp;
using cuda::Shape;

enum Scope : uint8_t { kOneThread, kOneWarp, kOneBlock, kCluster };

// As a default argument, the caller's place in the source.
struct Site {
  const char *file;
  int line;
  explicit Site(const char *file = __builtin_FILE(), int line = __builtin_LINE()) : file(file), line(line) {}
  std::string name() const { return strrchr(file, '/') + 1 + (":" + std::to_string(line)); }
};

struct Thread {
  uint32_t block, thread;
  uint32_t barriers[kCluster + 1]; // how many it has passed of each scope or a wider one
};

struct Grid {
  Shape shape;
  uint32_t cluster;
  bool rounds_up;
};

// What the threads of a scope brought to a meeting.
struct Meeting {
  uint32_t sum, largest, values[kWarp];
};

// Since the last `configure`. `Counters` in __init__.py has the same fields.
struct Counters {
  uint64_t launches, loaded_bytes;
};

extern "C" __attribute__((visibility("default"))) Counters counters;
extern Thread *current;
extern Grid grid;

// scheduler.cpp
void run_grid(void (*kernel)(const Call &), const Call &call, uint32_t clusters, Shape shape, size_t shared_bytes);
const Meeting &meet(Scope scope, uint32_t value, Site site);
void barrier(Scope scope, Site site);
void order_memory(Scope scope);
void give_way();
// The message may not own memory: the fiber never returns.
[[noreturn]] void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

// memory.cpp
constexpr size_t kSharedCapacity = 128 << 10;
extern char shared_bytes_of_blocks[kMaxCluster * kSharedCapacity];
inline char *shared_memory(uint32_t block) { return shared_bytes_of_blocks + block * kSharedCapacity; }

void allow_shared_bytes(size_t bytes);
void open_memory(const Call &call, size_t shared_bytes, uint64_t garbage);
void close_block(uint32_t block);
const char *peer_address(const char *own, uint32_t rank);
uint32_t atomic_add(uint32_t *counter, uint32_t amount);
void check_load(const char *address, size_t size);

} // namespace rowseed::emulator
