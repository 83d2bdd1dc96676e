// The steps of a sharded call that read no logit. They take what a collective brought, and move each row's state on.
//
// _backends/shard_protocol.py describes the state and the arguments. All ranks get the same integers, so all come to
// the same cut.
#pragma once

#include "score.h"

namespace rowseed::cpu::shard {

using Slice = std::tuple<int, Batch, Array>; // the threads, the call, and what its rows keep between kernels

// Torch has no arithmetic on unsigned integers, so its keys and levels are these with the top bit flipped.
constexpr int64_t kLevelSign = int64_t(1) << 31, kKeysPerLevel = int64_t(1) << 32;
constexpr int64_t kKeepNone = 0x7F800000 * kKeysPerLevel, kKeepAll = -kKeepNone, kNoScore = INT64_MIN;
inline int64_t signed_key(Key key) { return int64_t(key ^ Key(1) << 63); }
inline Key unsigned_key(int64_t key) { return Key(key) ^ Key(1) << 63; }
inline Cut cut_of(int64_t key) { return Cut::through(unsigned_key(key)); }

constexpr int kMaxBins = 256;

enum Search : int { kNothing, kTopK, kTopP, kTies, kCandidates };

struct State {
  int64_t first, scale, cut, in_total, floor, low, wanted, level, kept;

  Softmax softmax() const { return {logit_of(unsigned_key(first)), bit_cast<float>(int32_t(scale))}; }
  int64_t weight_at(int64_t at) const { return softmax().weight(logit_at(uint32_t(at + kLevelSign))); }
  bool is_searching() const { return floor < kKeepNone >> 32; }

  void begin(const Settings &settings, int64_t vocab, Search search, int64_t dropped_ties = 0) {
    const bool filtered = cut != kKeepNone && cut != first;
    in_total = kKeepNone, floor = kKeepNone >> 32, low = -kLevelSign, wanted = 0;
    if (search == kTopK && filtered && settings.top_k > 0) {
      floor = kKeepAll >> 32;
    } else if (search == kTopP && filtered && has_top_p(settings)) {
      in_total = total_follows_floor(settings) ? cut : kKeepAll;
      // The histograms take top-k's last level whole, so the ties that it drops come off the total.
      if (total_follows_top_k(settings) && level * kKeysPerLevel >= in_total)
        in_total = level * kKeysPerLevel, wanted = dropped_ties * weight_at(level);
      // The total is at least 2^40, so top-p drops more than all tokens lighter than this weigh. They need no bins.
      const uint64_t light = ((uint64_t(1) << 40) - top_p_budget(settings, uint64_t(1) << 40)) / vocab;
      floor = std::max(in_total, signed_key(softmax().cut_at(light))) >> 32;
    } else if (search == kTies && kept) {
      floor = low = level;
    }
  }
};

inline State load_state(const Array &states, int64_t number) {
  State state;
  memcpy(&state, states.address(number), sizeof state);
  return state;
}

// Calls visit(the row's number, its settings). These steps are too short to be worth a second thread.
template <class Visit> void for_each_state(const Slice &slice, Visit visit) {
  const Batch &batch = std::get<Batch>(slice);
  for (int64_t number = 0; number < batch.requests * batch.positions; ++number)
    visit(number, batch.read_settings(number / batch.positions, number % batch.positions));
}

// Calls visit(score, key) for each token that the ranks sent for a row.
template <class Visit> void for_each_entry(const Array &entries, int64_t number, Visit visit) {
  for (int64_t rank = 0, count = entries.size[2] / 2; rank < entries.size[0]; ++rank)
    for (int64_t place = 0; place < count; ++place)
      if (const Key key = unsigned_key(entries.integer(rank, number, count + place)))
        visit(entries.integer(rank, number, place), key);
}

// The keys hold all that top-k keeps. `total` is the whole row's, for the joint order.
inline Key cut_among(std::vector<Key> &keys, const Settings &settings, Softmax softmax, Key by_floor, uint64_t total) {
  sort_keys(keys.data(), keys.size());
  keys.resize(std::min<size_t>(keys.size(), settings.top_k));
  if (!has_top_p(settings))
    return std::max(by_floor, keys.back());
  const Cut in_total = total_follows_floor(settings) ? Cut::through(by_floor) : Cut{};
  return std::max(by_floor, top_p_among(keys, settings, softmax, in_total, total_follows_top_k(settings) ? 0 : total));
}

inline void open_rows(const Slice &slice, const Array &entries, const Array &totals, int64_t promise, int64_t vocab,
                      Search then, const Array &states) {
  const Mode mode = std::get<Batch>(slice).mode;
  std::vector<Key> keys;
  for_each_state(slice, [&](int64_t number, const Settings &settings) {
    State state{kKeepAll, 0, kKeepNone, 0, 0, 0, 0, kKeepAll >> 32, 0};
    keys.clear();
    for_each_entry(entries, number, [&](int64_t, Key key) { keys.push_back(key); });
    const Key first = keys.empty() || !settings.valid() ? 0 : *std::max_element(keys.begin(), keys.end());
    const bool greedy = first && is_greedy(settings, logit_of(first));
    if (first && (!promise || greedy || (settings.top_k >= 1 && settings.top_k <= promise))) {
      const Softmax softmax{logit_of(first), scale_of(settings, mode)};
      Key cut = mode != kFiltered ? kEveryLiveToken : greedy ? first : softmax.cut_at(weight_floor(settings));
      if (then == kCandidates && !greedy)
        cut = cut_among(keys, settings, softmax, cut, totals.data ? totals.integer(number) : 0);
      state.first = signed_key(first), state.scale = bit_cast<int32_t>(softmax.scale), state.cut = signed_key(cut);
    }
    state.begin(settings, vocab, then);
    states.store(state, number);
  });
}

// Moves the state into the bin where what is wanted runs out, and returns that bin's sum.
inline int64_t take_digit(State &state, const Settings &settings, const Array &sums, int64_t number, int shift,
                          Search search) {
  const int64_t bins = sums.size[1] - 1;
  if (bins << shift == kKeysPerLevel) { // the first digit
    int64_t binned = 0;
    for (int64_t bin = 0; bin < bins; ++bin)
      binned += sums.integer(number, bin);
    state.wanted = search == kTopK ? std::min(settings.top_k, binned)
                                   : top_p_budget(settings, sums.integer(number, bins) - state.wanted);
  }
  int64_t digit = bins - 1;
  for (; digit > 0 && sums.integer(number, digit) < state.wanted; --digit)
    state.wanted -= sums.integer(number, digit);
  state.low += digit << shift;
  state.in_total = kKeepNone;
  return sums.integer(number, digit);
}

inline void descend(const Slice &slice, const Array &sums, int shift, int64_t vocab, Search search, Search then,
                    const Array &states) {
  for_each_state(slice, [&](int64_t number, const Settings &settings) {
    State state = load_state(states, number);
    int64_t dropped_ties = 0;
    if (state.is_searching()) {
      const int64_t tied = take_digit(state, settings, sums, number, shift, search);
      if (then != search) {
        // A negative logit's unused bits are ones in its level.
        const int64_t level = state.low + (state.low < 0 ? (int64_t(1) << shift) - 1 : 0);
        const int64_t each = search == kTopP ? std::max<int64_t>(state.weight_at(level), 1) : 1;
        const int64_t kept = (state.wanted + each - 1) / each;
        if (level > state.level || (level == state.level && (kept < state.kept || !state.kept)))
          state.level = level, state.kept = kept;
        dropped_ties = tied - kept;
      }
    }
    if (then != search)
      state.begin(settings, vocab, then, dropped_ties);
    states.store(state, number);
  });
}

inline void pick(const Slice &, const Array &entries, const Array &states, const Array &tokens) {
  for (int64_t number = 0; number < entries.size[1]; ++number) {
    const int64_t cut = states.data ? load_state(states, number).cut : kKeepAll;
    int64_t best = kNoScore, token = kNoToken;
    for_each_entry(entries, number, [&](int64_t score, Key key) {
      if (signed_key(key) >= cut && (score > best || (score == best && id_of(key) < token)))
        best = score, token = id_of(key);
    });
    tokens.store(token, number);
  }
}

inline void score(const Slice &slice, const Array &states, const Array &sums, int64_t vocab, const Outputs &outputs) {
  const Batch &batch = std::get<Batch>(slice);
  for (int64_t number = 0; number < sums.size[0]; ++number) {
    const State state = load_state(states, number);
    Distribution distribution;
    const uint64_t moment = outputs.entropy.data ? sums.integer(number, sums.size[1] - 1) : 0;
    if (state.cut != kKeepNone)
      distribution = {state.softmax(), cut_of(state.cut), {0, uint64_t(sums.integer(number)), 0, moment}};
    const auto logprob = [&](int64_t j, int64_t) {
      const uint32_t level = uint32_t(sums.integer(number, 1 + j));
      return level ? distribution.softmax.logprob(logit_at(level), distribution.sums.weight) : -kInfinity;
    };
    store_scores(batch, outputs, number / batch.positions, number % batch.positions, distribution, vocab, logprob);
  }
}

} // namespace rowseed::cpu::shard
