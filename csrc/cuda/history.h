// History: passes over a row's tokens so far, where the caller keeps them. Nothing is copied, so it has any length.
//
// A place numbers the elements of the prompt, the output and the drafts, padding included.
#pragma once

#include "collectives.h"
#include "slot.h"

namespace rowseed::cuda {

struct PrefixCount {
  uint32_t before, total;
};

// The sum of the values of a CTA's earlier threads, and of all. Each fits a word.
ROWSEED_DEVICE PrefixCount prefix_count(uint32_t value) {
  uint64_t *partials = next_partials(kInCta);
  const uint32_t lane = lane_index();
  uint32_t through = value;
  ROWSEED_UNROLL
  for (uint32_t distance = 1; distance < kWarp; distance *= 2) {
    const uint32_t earlier = shuffle_up(through, distance);
    through += lane >= distance ? earlier : 0;
  }
  if (lane == kWarp - 1)
    partials[warp_index()] = through;
  cta_barrier();
  const uint32_t partial = lane < kWarps ? uint32_t(partials[lane]) : 0;
  return {warp_add(lane < warp_index() ? partial : 0) + through - value, warp_add(partial)};
}

ROWSEED_DEVICE uint32_t history_end() { return slot().runs[2].end; }

ROWSEED_STEP int64_t load_rare_id(const char *address, Dtype dtype) {
  return Array{const_cast<char *>(address), dtype, {}, {}}.integer(0);
}

// An id on its way from memory. Nothing waits for it before `value`, so several trips overlap.
struct PendingId {
  int64_t bits = -1;
  bool is_int32 = false;

  ROWSEED_DEVICE int64_t value() const { return is_int32 ? int32_t(bits) : bits; }
};

ROWSEED_DEVICE PendingId fetch_id(const char *address, Dtype dtype) {
  if (dtype == kInt32)
    return {load_global<uint32_t>(address), true};
  return {dtype == kInt64 ? load_global<int64_t>(address) : load_rare_id(address, dtype), false};
}

ROWSEED_DEVICE const IdRun &run_at(uint32_t place) {
  const IdRun *runs = slot().runs;
  return runs[(place >= runs[0].end) + (place >= runs[1].end)];
}

ROWSEED_DEVICE PendingId fetch_id(uint32_t place) {
  const IdRun &run = run_at(place);
  return fetch_id(run.origin + place * run.stride, run.dtype);
}

// A pass takes the runs one after another. With the last 2,048 places on their way, it waits for memory only once.
ROWSEED_DEVICE void prefetch_history() {
  constexpr uint32_t kPrefetchers = 256, kPlacesEach = 8;
  if (const int32_t place = history_end() - 1 - kPlacesEach * thread_index();
      thread_index() < kPrefetchers && place >= 0)
    prefetch(run_at(place).origin + place * run_at(place).stride);
}

// Calls `use(place, id)` on each token from the place `first` on, a thread each. The latest come first.
template <class Use> ROWSEED_DEVICE void for_each_token(uint32_t first, Use use) {
  constexpr int32_t kStride = kThreads;
  // A thread's places go on from one run into the next, so short runs do not all fall to the first threads.
  ROWSEED_ROLLED
  for (int32_t place = history_end() - 1 - thread_index(); place >= int32_t(first);) {
    const IdRun &run = run_at(place);
    const int32_t start = greater(first, &run == slot().runs ? 0 : (&run - 1)->end);
    const Dtype dtype = run.dtype;
    const int64_t step = kStride * run.stride;
    const char *address = run.origin + place * run.stride;
    PendingId next = fetch_id(address, dtype);
    ROWSEED_ROLLED
    for (; place >= start; place -= kStride) {
      const int64_t id = next.value();
      if (place - kStride >= start)
        next = fetch_id(address -= step, dtype);
      if (id >= 0)
        use(uint32_t(place), id);
    }
  }
}

// The place of the n-th token from the end, for n > 0, or -1 if there are fewer from the place `first` on.
ROWSEED_STEP int32_t place_from_end(int64_t n, uint32_t first) {
  if (n > history_end() - first)
    return -1;
  note(kWindow);
  uint32_t left = uint32_t(n);
  ROWSEED_ROLLED
  for (int32_t last = history_end() - 1; last >= int32_t(first); last -= kThreads) {
    const int32_t place = last - thread_index();
    const bool is_token = place >= int32_t(first) && fetch_id(place).value() >= 0;
    const PrefixCount later = prefix_count(is_token);
    if (later.total >= left)
      return reduce_in_cta<Max>(is_token && later.before + 1 == left ? uint32_t(place) : 0);
    left -= later.total;
  }
  return -1;
}

// Where a window over the last `length` tokens starts. -1 takes them all.
ROWSEED_DEVICE uint32_t window_start(int64_t length) { return length > 0 ? greater(place_from_end(length, 0), 0) : 0; }

// Takes the padding off the ends of the prompt and of the output. A repeat is followed by one thread, a place at a
// time, and a padded batch can have thousands of places between its tokens there.
ROWSEED_STEP void trim_history() {
  IdRun *runs = slot().runs;
  const uint32_t prompt_end = runs[0].end, output_end = runs[1].end;
  // Most often there is none, which four lanes of each warp can tell.
  const uint32_t from = lane_index() & 2 ? prompt_end : 0, to = lane_index() & 2 ? output_end : prompt_end;
  if (!ballot(lane_index() < 4 && from < to && fetch_id(lane_index() & 1 ? to - 1 : from).value() < 0))
    return;
  uint32_t ends[2] = {}, not_firsts[2] = {}; // a first place is kept as its complement, so that all four are maxima
  for_each_token(0, [&](uint32_t place, int64_t) {
    ROWSEED_UNROLL
    for (uint32_t run = 0; run < 2; ++run)
      if (place < output_end && (place >= prompt_end) == run)
        ends[run] = greater(ends[run], place + 1), not_firsts[run] = ~place;
  });
  uint32_t end = 0;
  ROWSEED_UNROLL
  for (uint32_t run = 0; run < 2; ++run) {
    const uint32_t stop = reduce_in_cta<Max>(ends[run]), first = stop ? ~reduce_in_cta<Max>(not_firsts[run]) : 0;
    if (is_last_thread())
      runs[run].origin += (int64_t(first) - end) * runs[run].stride, runs[run].end = end + stop - first;
    end += stop - first;
  }
  if (is_last_thread())
    runs[2].origin += (output_end - end) * runs[2].stride, runs[2].end -= output_end - end;
  cta_barrier();
}

ROWSEED_DEVICE bool is_breaker(int64_t id, int64_t words) {
  return id / kBlock < words &&
         load_global<uint32_t>(reinterpret_cast<const char *>(slot().breakers + id / kBlock)) >> id % kBlock & 1;
}

// How many of the tokens before a token's place equal the history's last ones and are no breakers, up to `most`. None
// is before the place `first`.
ROWSEED_DEVICE uint32_t repeat_length(uint32_t place, uint32_t first, uint32_t most, int64_t breaker_words) {
  uint32_t length = 0;
  ROWSEED_ROLLED
  for (uint32_t end = history_end(); length < most && place > first;) {
    const PendingId pending[] = {fetch_id(place - 1), fetch_id(end - 1)};
    const int64_t earlier = pending[0].value(), later = pending[1].value();
    if (earlier < 0 || later < 0) {
      place -= earlier < 0, end -= later < 0;
      continue;
    }
    if (earlier != later || is_breaker(earlier, breaker_words))
      break;
    --place, --end, ++length;
  }
  return length;
}

} // namespace rowseed::cuda
