// What one thread keeps from row to row, and the loop that gives it rows.
#pragma once

#include "cut.h"
#include "scan.h"
#include "threads.h"

namespace rowseed::cpu {

class Sampler {
public:
  explicit Sampler(const Batch &batch) : batch(batch), row(batch) {}

  const Batch &batch;
  Row row;
  Settings settings{};
  std::vector<Key> candidates;
  std::vector<float> packed;   // narrow.h's
  std::vector<uint32_t> tally; // shard_census.h's

  // Returns whether the row's settings are valid.
  bool turn_to(int64_t request, int64_t position) {
    settings = batch.read_settings(request, position);
    row.open(request, position);
    filters_.reset();
    return settings.valid();
  }

  // Scans a row, and returns whether it has a token.
  bool open(int64_t request, int64_t position = 0) { return turn_to(request, position) && scan(row); }

  // Of an open row that has a token.
  Filters &filters() { return filters_ ? *filters_ : filters_.emplace(row, settings, candidates); }

  // Where the kept set is wanted anyway, finding it first spares the race its checks.
  Key draw(bool wants_kept = false) {
    if (wants_kept)
      filters().kept();
    return filters().draw();
  }

private:
  std::optional<Filters> filters_;
};

// Calls visit(sampler, request, position) for the first `positions` rows of each request, and returns the routes taken.
inline uint32_t for_each_row(int threads, const Batch &batch, int64_t positions,
                             const std::function<void(Sampler &, int64_t, int64_t)> &visit) {
  return in_parallel(threads, batch.requests * positions, batch.columns, [&](Queue &queue) {
    Sampler sampler(batch);
    queue.drain([&](int64_t item) { visit(sampler, item / positions, item % positions); });
    return sampler.row.routes;
  });
}

} // namespace rowseed::cpu
