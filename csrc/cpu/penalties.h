// Logit bias and penalties, in place, touching only the tokens that they name. A token's occurrences are counted first,
// so it takes each step of docs/stream.md once, whatever the order of its history.
#pragma once

#include <cmath>

#include "../batch.h"
#include "../stream/edits.h"
#include "routes.h"
#include "scan.h"
#include "threads.h"

namespace rowseed::cpu {

// A count for each of some ids, in a table whose size follows their number.
struct Tally {
  std::vector<std::pair<int64_t, int64_t>> entries; // an id and its count
  std::vector<int32_t> places;                      // of entries, by hash; -1 for none
  int bits = 0;

  void reset(int64_t most_ids) {
    bits = 64 - leading_zeros(2 * most_ids + 1);
    places.assign(size_t(1) << bits, -1);
    entries.clear();
  }

  int64_t &operator[](int64_t id) {
    size_t at = uint64_t(id) * 0x9E3779B97F4A7C15 >> (64 - bits); // Fibonacci hashing
    while (places[at] >= 0 && entries[places[at]].first != id)
      at = (at + 1) & (places.size() - 1);
    if (places[at] < 0) {
      places[at] = int32_t(entries.size());
      entries.push_back({id, 0});
    }
    return entries[places[at]].second;
  }
};

// Not left to torch, whose copy never returns in a process that was forked after OpenMP's threads started.
inline void widen_row(const Array source, const Array out, int64_t b, int64_t vocab) {
  int64_t id = 0;
  if (source.stride[1] == bytes_of(source.dtype) && out.stride[1] == sizeof(float)) {
    const auto widen_block = [&](int64_t first) ROWSEED_LAMBDA {
      const char *start = source.address(b, first);
      for (int line = 0; line < 2; ++line)
        prefetch<kFirstLevel>(start, WithPrefetch::kAhead + line * kCacheLine);
      store_block(out.address(b), vocab, kFloat32, first, load_block(start, source.dtype));
    };
    // Several places side by side, as the scan reads them.
    const int64_t apart = vocab / (WithPrefetch::kStreams * kBlock) * kBlock;
    for (int64_t first = 0; first < apart; first += kBlock)
      for (int stream = 0; stream < WithPrefetch::kStreams; ++stream)
        widen_block(first + stream * apart);
    for (id = WithPrefetch::kStreams * apart; id + kBlock <= vocab; id += kBlock)
      widen_block(id);
  }
  for (; id < vocab; ++id)
    out.store(source.real(b, id), b, id);
}

// These two return whether the row's settings are valid.
inline bool add_bias(const Penalties &call, int64_t b, int64_t entry, Tally &tally) {
  tally.reset(std::min(call.bias_tokens.size[1], call.vocab));
  for (int64_t j = call.bias_tokens.size[1]; j-- > 0;) { // backwards, as the last value of an id counts
    const int64_t id = call.bias_tokens.integer(entry, j);
    if (id < 0)
      continue;
    const float value = call.bias_values.real(entry, j);
    if (id >= call.vocab || std::isnan(value))
      return false;
    if (tally[id]++ == 0)
      call.logits.store(call.logits.real(b, id) + value, b, id);
  }
  return true;
}

inline bool penalise(const Penalties &call, int64_t b, int64_t entry, Tally &tally) {
  const float repetition = call.repetition.real(entry);
  const float frequency = call.frequency.real(entry), presence = call.presence.real(entry);
  if (!(repetition > 0 && std::isfinite(repetition) && std::isfinite(frequency) && std::isfinite(presence)))
    return false;
  const int64_t prompt_length = repetition == 1 ? 0 : call.prompt_tokens.size[1];
  tally.reset(std::min(prompt_length + call.output_tokens.size[1], call.vocab));
  const auto count = [&](const Array &history, int64_t length, int64_t each) {
    for (int64_t j = 0; j < length; ++j)
      if (const int64_t id = history.integer(b, j); id >= 0 && id < call.vocab)
        tally[id] += each;
  };
  count(call.prompt_tokens, prompt_length, 0);
  count(call.output_tokens, call.output_tokens.size[1], 1);
  for (const auto &[id, times] : tally.entries)
    call.logits.store(penalised(call.logits.real(b, id), repetition, frequency, presence, times), b, id);
  return true;
}

inline uint32_t apply_penalties(int threads, const Penalties &call) {
  constexpr int64_t kLogitsPerId = 64; // a scattered update takes about as long as scanning this many
  const int64_t ids = call.prompt_tokens.size[1] + call.output_tokens.size[1] + call.bias_tokens.size[1];
  const int64_t size = ids * kLogitsPerId + (call.source.data ? call.vocab : 0);
  return in_parallel(threads, call.logits.size[0], size, [&](Queue &queue) {
    Tally tally;
    queue.drain([&](int64_t b) {
      if (call.source.data)
        widen_row(call.source, call.logits, b, call.vocab);
      const int64_t entry = entry_of(call.index, call.slots, b);
      if (entry < 0 || !add_bias(call, b, entry, tally) || !penalise(call, b, entry, tally))
        for (int64_t id = 0; id < call.vocab; ++id)
          call.logits.store<float>(NAN, b, id);
    });
    return 0u;
  });
}

} // namespace rowseed::cpu
