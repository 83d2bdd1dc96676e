// Edits: the new logits that a request's bias, end tokens, penalties, DRY and ban on n-grams give a CTA's slice.
//
// One pass over the request's lists and its history marks the edited tokens in a bitmap. What follows depends on them:
//
//   as bits     The repetition penalty alone does the same to each, so the bitmap is all that it needs.
//   as entries  Each marked token gets an entry, in the order of the ids, which takes its logit through the edits.
//   as pages    The bitmap or the entries do not fit. They are then made again for each part of the slice that is
//               read, by new passes over the history. That is slow, but takes no more memory at any size.
//
// An edit first tallies its tokens with integer atomics, and then changes each entry once. So the order in which the
// threads meet a token's places does not matter.
#pragma once

#include "history.h"
#include "loads.h"

namespace rowseed::cuda {

constexpr uint32_t kNowhere = ~0u;
// A penalty's tally counts a token in the output below this bit.
constexpr uint32_t kInPrompt = 1u << 31;

// Finds the spots of the tokens in some of the marked blocks. It copies what it needs, since the compiler has to assume
// that each atomic of a pass changes all of shared memory.
struct Spots {
  Slice slice = shared().slice;
  uint32_t vocab = shared().source.vocab, origin = slot().marked.first * kBlock;
  uint32_t first, count;

  ROWSEED_DEVICE explicit Spots(Blocks blocks)
      : first(blocks.first * kBlock - origin), count((blocks.end - blocks.first) * kBlock) {}

  // kNowhere for any other token.
  ROWSEED_DEVICE uint32_t of(int64_t id) const {
    const uint32_t spot = slice.place_of(uint32_t(id)) - origin;
    return (id < vocab) & slice.owns(uint32_t(id)) & (spot - first < count) ? spot : kNowhere;
  }
};

ROWSEED_DEVICE void mark(uint32_t spot) { shared_or(edit_bits()[spot / kBlock], 1u << spot % kBlock); }
ROWSEED_DEVICE bool is_marked(uint32_t spot) { return edit_bits()[spot / kBlock] >> spot % kBlock & 1; }

template <class T> ROWSEED_DEVICE T listed(const T *list, uint32_t i) {
  return load_global<T>(reinterpret_cast<const char *>(list + i));
}

// A word for each entry, at this offset in shared memory. Each is 0 between two edits.
struct Tallies {
  uint32_t offset; // 0 for a pass that marks its tokens, and tallies none

  ROWSEED_DEVICE uint32_t &operator[](uint32_t entry) const {
    return reinterpret_cast<uint32_t *>(shared_memory() + offset)[entry];
  }
  static ROWSEED_DEVICE Tallies at(const void *first) {
    return {uint32_t(static_cast<const char *>(first) - shared_memory())};
  }
};

ROWSEED_STEP void list_penalised(Blocks blocks, Tallies tallies) {
  const Spots spots(blocks);
  const char *logits = shared().source.logits;
  const int64_t stride = shared().source.logit_stride;
  for_each_token(slot().seen_from, [&](uint32_t place, int64_t id) {
    const uint32_t spot = spots.of(id);
    if (spot == kNowhere)
      return;
    if (!tallies.offset)
      mark(spot), prefetch(logits + uint32_t(id) * stride); // for its entry
    else if (uint32_t &tally = tallies[entry_at(spot)]; place >= slot().counted_from)
      shared_add(tally, 1);
    else
      shared_or(tally, kInPrompt);
  });
}

// A token's tally is one more than its exponent.
ROWSEED_STEP void list_repeats(int stage, Blocks blocks, Tallies tallies) {
  const Repeats repeats = Repeats::of(stage, slot().integers, slot().reals);
  if (!repeats.is_on())
    return;
  const uint32_t first = stage == kDry ? slot().dry_from : 0, allowed = uint32_t(repeats.allowed_length);
  const uint32_t most_exponent = stage == kDry && tallies.offset ? kMaxExponent : 0;
  const Spots spots(blocks);
  const int64_t last = allowed && history_end() ? fetch_id(history_end() - 1).value() : -1;
  for_each_token(first, [&](uint32_t place, int64_t id) {
    // Most places continue no repeat, which the token before them shows.
    if (const int64_t earlier = last >= 0 && place ? fetch_id(place - 1).value() : -1; earlier >= 0 && earlier != last)
      return;
    const uint32_t spot = spots.of(id);
    if (spot == kNowhere)
      return;
    // In a history that loops, every place has a long repeat. The first few settle their tokens.
    const uint32_t entry = tallies.offset && is_marked(spot) ? entry_at(spot) : kNowhere;
    if (tallies.offset && (entry == kNowhere || shared_max(tallies[entry], 0) > most_exponent))
      return;
    const uint32_t length = repeat_length(place, first, allowed + most_exponent, repeats.breaker_words);
    if (length < allowed || is_breaker(id, repeats.breaker_words))
      return;
    if (tallies.offset)
      shared_max(tallies[entry], length - allowed + 1);
    else
      mark(spot);
  });
}

ROWSEED_DEVICE void list_edited(int stage, Blocks blocks, Tallies tallies) {
  stage == kPenalise ? list_penalised(blocks, tallies) : list_repeats(stage, blocks, tallies);
}

// Calls `use(i, spot)` on those ids of a list that are in some of the marked blocks.
template <class Use> ROWSEED_DEVICE void for_each_listed(const int64_t *ids, uint32_t count, Blocks blocks, Use use) {
  // The first threads have the last of a history's tokens, which takes them a round more than the others.
  ROWSEED_ROLLED
  for (uint32_t i = kThreads - 1 - thread_index(); i < count; i += kThreads)
    if (const uint32_t spot = Spots(blocks).of(listed(ids, i)); spot != kNowhere)
      use(i, spot);
}

// Makes the bitmap that of as many blocks as it has room for, from a span's first on.
ROWSEED_STEP void mark_edits(uint32_t first) {
  Slot &own = slot();
  const Blocks blocks = {first, lesser(first + own.table.blocks, shared().slice.blocks)};
  ROWSEED_ROLLED
  for (uint32_t word = kSpanBlocks * thread_index(); word < blocks.end - first; word += kSpanBlocks * kThreads)
    four_at(edit_bits() + word) = {};
  if (is_last_thread())
    own.marked = blocks;
  cta_barrier();
  const auto mark_listed = [](uint32_t, uint32_t spot) { mark(spot); };
  ROWSEED_ROLLED
  for (uint32_t place = 0; place < own.integers.edit_count; ++place)
    list_edited(int(own.integers.stages[place]), blocks, {});
  for_each_listed(own.listed_integers->bias_tokens(), uint32_t(own.integers.bias_count), blocks, mark_listed);
  for_each_listed(own.listed_integers->end_tokens(), own.dead_end_count, blocks, mark_listed);
  cta_barrier();
}

ROWSEED_DEVICE uint32_t marks_in_span(uint32_t span) {
  const Four<uint32_t> bits = four_at(edit_bits() + span * kSpanBlocks);
  return count_bits(bits.values[0]) + count_bits(bits.values[1]) + count_bits(bits.values[2]) +
         count_bits(bits.values[3]);
}

// Gives entries to the marked tokens of as many whole spans as `room` entries hold, from a span's first block on. Those
// become the held blocks. Returns the number of entries.
ROWSEED_STEP uint32_t number_edits(uint32_t first, uint32_t room) {
  Slot &own = slot();
  const Blocks marked = own.marked;
  const uint32_t first_span = (first - marked.first) / kSpanBlocks, spans = (marked.end - first) / kSpanBlocks;
  const uint32_t each = (spans + kThreads - 1) / kThreads;
  const uint32_t start = first_span + lesser(each * thread_index(), spans),
                 stop = lesser(start + each, first_span + spans);
  uint32_t count = 0;
  ROWSEED_ROLLED
  for (uint32_t span = start; span < stop; ++span)
    count += marks_in_span(span);
  const PrefixCount sum = prefix_count(count);
  uint32_t before = sum.before;
  ROWSEED_ROLLED
  for (uint32_t span = start; span < stop && before <= room; ++span) {
    entries_before_span()[span] = uint16_t(before);
    before += span + 1 == stop ? sum.before + count - before : marks_in_span(span);
    if (before > room)
      own.held = {first, marked.first + span * kSpanBlocks};
  }
  if (is_last_thread() && sum.total <= room)
    own.held = {first, marked.end};
  cta_barrier();
  return sum.total <= room ? sum.total : entries_before_span()[(own.held.end - marked.first) / kSpanBlocks];
}

// The token that has an entry: the inverse of `entry_at`.
ROWSEED_DEVICE uint32_t id_of_entry(uint32_t entry) {
  const Slot &own = slot();
  const uint16_t *before = entries_before_span();
  uint32_t span = (own.held.first - own.marked.first) / kSpanBlocks;
  ROWSEED_ROLLED
  for (uint32_t spans = (own.held.end - own.held.first) / kSpanBlocks; spans > 1; spans -= spans / 2)
    span += before[span + spans / 2] <= entry ? spans / 2 : 0;
  const Four<uint32_t> words = four_at(edit_bits() + span * kSpanBlocks);
  uint32_t skipped = entry - before[span], block = span * kSpanBlocks, bits = words.values[0];
  ROWSEED_UNROLL
  for (uint32_t j = 1; j < kSpanBlocks; ++j)
    if (count_bits(bits) <= skipped)
      skipped -= count_bits(bits), bits = words.values[j], ++block;
  ROWSEED_ROLLED
  for (; skipped; --skipped)
    bits &= bits - 1;
  return shared().slice.first_id(own.marked.first + block) + lowest_bit(bits);
}

// Takes each of the entries from its stored logit to its new one.
ROWSEED_STEP void fill_entries(uint32_t count, Tallies tallies) {
  const Slot &own = slot();
  float *entries = edit_entries();
  ROWSEED_ROLLED
  for (uint32_t entry = thread_index(); entry < count; entry += kThreads) {
    entries[entry] = stored_logit(shared().source, id_of_entry(entry));
    tallies[entry] = 0;
  }
  cta_barrier();
  for_each_listed(
      own.listed_integers->bias_tokens(), uint32_t(own.integers.bias_count), own.held,
      [&](uint32_t i, uint32_t spot) { entries[entry_at(spot)] += listed(own.listed_reals->bias_values(), i); });
  ROWSEED_ROLLED
  for (uint32_t place = 0; place < own.integers.edit_count; ++place) {
    const int stage = int(own.integers.stages[place]);
    list_edited(stage, own.held, tallies);
    cta_barrier();
    ROWSEED_ROLLED
    for (uint32_t entry = thread_index(); entry < count; entry += kThreads) {
      const uint32_t tally = tallies[entry];
      if (!tally)
        continue;
      const RequestReals &reals = own.reals;
      entries[entry] = stage == kPenalise ? penalised(entries[entry], reals.repetition_penalty, reals.frequency_penalty,
                                                      reals.presence_penalty, tally & ~kInPrompt)
                                          : entries[entry] - Repeats::of(stage, own.integers, reals).penalty(tally - 1);
      tallies[entry] = 0;
    }
    cta_barrier();
  }
  // A dead token stays dead through any edit, so it does not matter that the end tokens die last.
  if (own.dead_end_count) {
    cta_barrier();
    for_each_listed(own.listed_integers->end_tokens(), own.dead_end_count, own.held,
                    [&](uint32_t, uint32_t spot) { entries[entry_at(spot)] = -kInfinity; });
  }
}

// Makes a page from a block's span on, unless the block is held. Returns where the held blocks end.
ROWSEED_STEP uint32_t hold_block(uint32_t block) {
  const Slot &own = slot();
  if (own.held.has(block))
    return own.held.end;
  note(kLaterEdits);
  const bool is_marked = own.marked.has(block);
  const uint32_t first = block / kSpanBlocks * kSpanBlocks, room = own.table.entries / 2;
  cta_barrier();
  if (!is_marked)
    mark_edits(first);
  if (const uint32_t count = number_edits(first, room))
    fill_entries(count, Tallies::at(edit_entries() + room));
  cta_barrier();
  return own.held.end;
}

// Holds the first queued block of a tile from `first` on, and returns where the held blocks end.
ROWSEED_STEP uint32_t hold_queued(uint32_t tile, uint32_t queued, uint32_t first) {
  uint32_t least = kNowhere;
  ROWSEED_ROLLED
  for (uint32_t place = thread_index(); place < queued; place += kThreads)
    if (const uint32_t block = tile + shared().queue[place]; block >= first)
      least = lesser(least, block);
  least = ~reduce_in_cta<Max>(~least);
  return least == kNowhere ? kNowhere : hold_block(least);
}

// Finds what each edit sees of the history.
ROWSEED_DEVICE void find_windows() {
  Slot &own = slot();
  const RequestIntegers &integers = own.integers;
  if (own.needs & kNeedsRepeats)
    trim_history();
  const uint32_t prompt_end = own.runs[0].end;
  const bool has_window = own.needs & kNeedsPenalties && integers.penalty_last_n;
  const uint32_t counted_from = has_window ? window_start(integers.penalty_last_n) : prompt_end;
  const uint32_t dry_from = own.needs & kNeedsRepeats ? window_start(integers.dry_penalty_last_n) : 0;
  const bool too_soon = integers.end_count && place_from_end(integers.min_tokens, prompt_end) < 0;
  if (is_last_thread()) {
    own.seen_from = has_window || own.reals.repetition_penalty == 1 ? counted_from : 0;
    own.counted_from = counted_from, own.dry_from = dry_from;
    own.dead_end_count = too_soon ? uint32_t(integers.end_count) : 0;
  }
}

// Puts the request's edits in the view. It needs no result of the scan, and runs while the first logits are on their
// way. Returns false if the row can have no token.
ROWSEED_STEP bool open_edits() {
  Slot &own = slot();
  const uint32_t biases = uint32_t(own.integers.bias_count), blocks = shared().slice.blocks;
  if (own.needs & kNeedsHistory)
    prefetch_history();
  if (const uint32_t i = kThreads - 1 - thread_index(); i < biases)
    prefetch(own.listed_integers->bias_tokens() + i), prefetch(own.listed_reals->bias_values() + i);
  // Memory works on the logits meanwhile, each round behind the small loads that the edits are waiting for. Three
  // rounds of a full H100 fill half of its L2 cache, so a fourth might be gone again before its turn.
  first_loads().prefetch_round(1);
  find_windows();
  mark_edits(0);
  first_loads().prefetch_round(2);
  const bool only_repetition = !(own.needs & kNeedsRepeats) && !biases && !own.dead_end_count &&
                               own.reals.frequency_penalty == 0 && own.reals.presence_penalty == 0;
  EditForm form = blocks > own.table.blocks ? kAsPages : only_repetition ? kAsBits : kAsEntries;
  if (form == kAsEntries) {
    const uint32_t count = number_edits(0, own.table.entries);
    // The scan has yet to count values, so their room is free, and gets its zeros back.
    static_assert(kMaxEntries * sizeof(uint32_t) <= sizeof(Shared::value_counts));
    if (own.held.end < blocks)
      form = kAsPages;
    else if (count)
      fill_entries(count, Tallies::at(shared().value_counts));
    else
      form = kUnedited;
  }
  const int64_t last_biased = biases ? listed(own.listed_integers->bias_tokens(), biases - 1) : 0;
  note(kEditsAsBits, form == kAsBits), note(kEditsAsEntries, form == kAsEntries), note(kEditsAsPages, form == kAsPages);
  cta_barrier();
  if (is_last_thread()) {
    own.view.edited = true, own.view.form = form;
    if (form == kAsPages)
      own.held = {};
  }
  return last_biased < shared().source.vocab;
}

} // namespace rowseed::cuda
