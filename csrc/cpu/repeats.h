// DRY and the ban on repeated n-grams: they lower each token that would make the history's end repeat an earlier part.
//
// With the history read backwards, a repeat is a common prefix of it and of itself shifted. The Z algorithm (Gusfield,
// "Algorithms on Strings, Trees, and Sequences", 1997) finds the prefixes of all shifts in linear time.
#pragma once

#include "penalties.h"

namespace rowseed::cpu {

// lengths[k] is how far `recent` agrees with itself from k on, for k from 1 to its size.
inline void match_lengths(const std::vector<int64_t> &recent, std::vector<int64_t> &lengths) {
  const int64_t count = recent.size();
  lengths.assign(count + 1, 0);
  // [start, stop) is the match that reaches furthest. A shift inside it begins as an earlier shift did.
  for (int64_t k = 1, start = 0, stop = 0; k < count; ++k) {
    int64_t length = k < stop ? std::min(lengths[k - start], stop - k) : 0;
    while (k + length < count && recent[length] == recent[k + length])
      ++length;
    if (lengths[k] = length; k + length > stop)
      start = k, stop = k + length;
  }
}

// Calls visit(id, exponent) for each place whose token would continue a repeat. `recent` is the window, newest first.
template <class Breaks, class Visit>
void find_repeats(const std::vector<int64_t> &recent, std::vector<int64_t> &lengths, int64_t allowed, int64_t vocab,
                  Breaks breaks, Visit visit) {
  const int64_t unbroken = std::find_if(recent.begin(), recent.end(), breaks) - recent.begin();
  const int64_t limit = std::min(unbroken, allowed + kMaxExponent);
  match_lengths(recent, lengths);
  for (size_t k = 1; k <= recent.size(); ++k)
    if (const int64_t id = recent[k - 1], length = std::min(lengths[k], limit);
        length >= allowed && id < vocab && !breaks(id))
      visit(id, length - allowed);
}

// _backends/protocol.py describes the arguments.
inline uint32_t penalise_repeats(int threads, const Array &logits, const Array &history, const Array &values,
                                 const Array &breakers, const Array &entries) {
  constexpr int64_t kLogitsPerId = 16; // an id takes about as long as scanning this many
  return in_parallel(threads, logits.size[0], history.size[1] * kLogitsPerId, [&](Queue &queue) {
    std::vector<int64_t> recent, lengths;
    Tally longest;
    queue.drain([&](int64_t b) {
      const Repeats repeats{values.real(b, 0), values.real(b, 1), int64_t(values.real(b, 2)),
                            int64_t(values.real(b, 3)), breakers.size[1]};
      if (!repeats.is_on())
        return;
      const auto breaks = [&, entry = entries.integer(b)](int64_t id) {
        return id / kBlock < repeats.breaker_words && breakers.integer(entry, id / kBlock) >> id % kBlock & 1;
      };
      recent.clear();
      for (int64_t j = history.size[1]; j-- > 0 && int64_t(recent.size()) != repeats.window;)
        if (const int64_t id = history.integer(b, j); id >= 0)
          recent.push_back(id);
      longest.reset(std::min<int64_t>(recent.size(), logits.size[1]));
      find_repeats(recent, lengths, repeats.allowed_length, logits.size[1], breaks,
                   [&](int64_t id, int64_t exponent) { longest[id] = std::max(longest[id], exponent); });
      for (const auto &[id, exponent] : longest.entries)
        logits.store(logits.real(b, id) - repeats.penalty(uint32_t(exponent)), b, id);
    });
    return 0u;
  });
}

} // namespace rowseed::cpu
