// The kernels that read one slice of a vocabulary. _backends/shard_protocol.py describes their arguments.
#pragma once

#include "shard_census.h"
#include "shard_search.h"

namespace rowseed::cpu::shard {

// What a row keeps from its first kernel to its last, in 32-bit words: its blocks' maxima, and then its census.
inline int64_t kept_words(const Batch &batch) { return Row(batch).tiles * kTile + Census::words_for(batch); }

inline Census census_of(const Slice &slice, const Row &row, int64_t b, int64_t t) {
  return {std::get<Array>(slice).address(b, t) + row.tiles * sizeof(Logits), std::get<Batch>(slice)};
}

// Opens a row that an earlier kernel scanned, and returns whether it has a token.
inline bool reopen(const Slice &slice, Sampler &sampler, int64_t b, int64_t t) {
  memcpy(sampler.row.maxima.get(), std::get<Array>(slice).address(b, t), sampler.row.tiles * sizeof(Logits));
  return sampler.turn_to(b, t) && find_max_logit(sampler.row);
}

// Calls visit(sampler, the row's number, whether it has a token) for each open row. Only a call's first kernel scans.
template <class Visit> uint32_t for_each_slice(const Slice &slice, bool scans, Visit visit) {
  const auto &[threads, batch, kept] = slice;
  return for_each_row(threads, batch, batch.positions, [&, &kept = kept](Sampler &sampler, int64_t b, int64_t t) {
    Row &row = sampler.row;
    const bool has_token = scans ? sampler.open(b, t) : reopen(slice, sampler, b, t);
    if (scans) {
      memcpy(kept.address(b, t), row.maxima.get(), row.tiles * sizeof(Logits));
      census_of(slice, row, b, t).start();
    }
    visit(sampler, b * sampler.batch.positions + t, has_token);
  });
}

inline int64_t score_of(const Settings &settings, Key key) {
  return height(logit_of(key), scale_of(settings)) + noise_of(settings, id_of(key));
}

inline uint32_t first_tokens(const Slice &slice, const Array &entries) {
  const int64_t count = entries.size[1] / 2;
  return for_each_slice(slice, true, [&](Sampler &sampler, int64_t number, bool has_token) {
    std::vector<Key> &candidates = sampler.candidates;
    candidates.clear();
    if (has_token)
      find_candidates(sampler.row, count, candidates);
    candidates.resize(count);
    for (int64_t place = 0; place < count; ++place) {
      entries.store(candidates[place] ? score_of(sampler.settings, candidates[place]) : kNoScore, number, place);
      entries.store(signed_key(candidates[place]), number, count + place);
    }
  });
}

// One round of a row's search, as the state describes it.
struct Round {
  const State state;
  const int shift;
  const int64_t bins;
  const bool by_weight;
  uint64_t sums[kMaxBins + 1]; // the bins, and the weight within `in_total`

  int64_t low() const { return state.low + kLevelSign; } // where bin 0 starts
  int64_t high() const { return std::min<int64_t>(low() + (bins << shift) - 1, level_of(kLargest)); }
  int64_t floor() const { return state.floor + kLevelSign; }
  bool has_total() const { return state.in_total != kKeepNone; }

  // Of all the tokens that it adds up, since the total takes in the bins.
  float least_logit() const { return has_total() ? cut_of(state.in_total).logit : logit_at(uint32_t(floor())); }

  void add_up(const Census &census) {
    const Softmax softmax = state.softmax();
    const int64_t first = std::max(low(), floor()), last = high();
    const Band band =
        has_total() ? Band{level_of(least_logit()), level_of(kLargest)} : Band{uint32_t(first), uint32_t(last)};
    uint64_t total = 0;
    census.visit(band, by_weight ? &softmax : nullptr,
                 [&, low = low()](uint32_t level, uint64_t amount) ROWSEED_LAMBDA {
                   total += amount;
                   if (level >= first && level <= last)
                     sums[(level - low) >> shift] += amount;
                 });
    sums[bins] = has_total() ? total : 0;
  }

  // No token below `least` is counted.
  void add_up(Row &row, float least) {
    const Softmax softmax = state.softmax();
    if (has_total())
      sums[bins] = sums_within(row, softmax, cut_of(state.in_total)).weight;
    const auto add = [&](int64_t from, int64_t to) {
      if (from > to)
        return;
      int64_t bin = (from - low()) >> shift;
      for (const uint64_t sum :
           Band{uint32_t(from), uint32_t(to)}.histogram(row, shift, by_weight ? &softmax : nullptr))
        sums[bin++] = sum;
    };
    // A band's bins start at its lowest level, so a bin that the floor splits is a band of its own.
    const int64_t first = std::max<int64_t>({low(), floor(), level_of(least)});
    const int64_t whole = low() + ((((first - low() - 1) >> shift) + 1) << shift);
    add(first, std::min(whole - 1, high()));
    add(whole, high());
  }
};

inline uint32_t histogram(const Slice &slice, const Array &states, int shift, const Array &sums) {
  const auto &[threads, batch, _] = slice;
  return for_each_row(threads, batch, batch.positions, [&](Sampler &sampler, int64_t b, int64_t t) {
    const int64_t number = b * sampler.batch.positions + t;
    Round round{load_state(states, number), shift, sums.size[1] - 1, sums.dtype == kInt64, {}};
    if (!round.state.is_searching())
      return;
    Row &row = sampler.row;
    Census census = census_of(slice, row, b, t);
    float least = round.least_logit();
    // The first round of counts settles which tokens they leave out, and its census holds all the others.
    const auto has_census = [&] { return round.by_weight ? census.covers(least) : census.is_taken(); };
    if (!has_census()) {
      if (!reopen(slice, sampler, b, t))
        return;
      if (!round.by_weight && sampler.settings.top_k > 0)
        least = std::max(least, threshold_for(row, sampler.settings.top_k));
      if (round.bins && census.can_be_taken()) // a total alone has no later round
        census.take(row, least, sampler.tally);
    }
    has_census() ? round.add_up(census) : round.add_up(row, least);
    for (int64_t bin = 0; bin <= round.bins; ++bin)
      round.by_weight ? sums.store(round.sums[bin], number, bin) : sums.store(int32_t(round.sums[bin]), number, bin);
  });
}

inline uint32_t break_ties(const Slice &slice, const Array &ties, int64_t place, const Array &states) {
  return for_each_slice(slice, false, [&](Sampler &sampler, int64_t number, bool) {
    State state = load_state(states, number);
    if (!state.kept)
      return;
    int64_t own = state.kept;
    for (int64_t rank = 0; rank < place; ++rank)
      own -= ties.integer(rank, number);
    // A rank that keeps none of its ties comes after another's, so its ids are above 0.
    const float logit = logit_at(uint32_t(state.level + kLevelSign));
    const Key cut = own >= ties.integer(place, number) ? key_of(logit, kLastId)
                    : own > 0                          ? nth_tie(sampler.row, logit, own)
                                                       : key_of(logit, 0);
    state.cut = std::max(state.cut, signed_key(cut));
    states.store(state, number);
  });
}

// The winner's score and key.
inline std::pair<int64_t, Key> best_within(Sampler &sampler, Cut cut) {
  Row &row = sampler.row;
  const Settings &settings = sampler.settings;
  const Key first = first_token(row);
  if (!cut.keeps(first))
    return {kNoScore, 0};
  const int64_t rise = is_cold(settings) ? 0 : height(row.max_logit, scale_of(settings));
  if (is_greedy(settings, row.max_logit))
    return {level_of(row.max_logit) - kLevelSign + rise, first};
  const Race race(row, settings, cut);
  return {race.score(), race.winner()};
}

inline uint32_t race(const Slice &slice, const Array &states, const Array &entries) {
  return for_each_slice(slice, !states.data, [&](Sampler &sampler, int64_t number, bool has_token) {
    const Cut cut = states.data ? cut_of(load_state(states, number).cut) : Cut{};
    const auto [score, key] = has_token ? best_within(sampler, cut) : std::pair<int64_t, Key>{kNoScore, 0};
    entries.store(score, number, 0);
    entries.store(signed_key(key), number, 1);
  });
}

inline uint32_t weigh(const Slice &slice, const Array &states, const Array &sums) {
  return for_each_slice(slice, false, [&](Sampler &sampler, int64_t number, bool has_token) {
    const Batch &batch = sampler.batch;
    const State state = load_state(states, number);
    if (!has_token || state.cut == kKeepNone)
      return;
    const Cut cut = cut_of(state.cut);
    const bool with_moment = sums.size[1] > 1 + batch.scored.size[2];
    const Sums own = (with_moment ? sums_within<true> : sums_within<false>)(sampler.row, state.softmax(), cut);
    sums.store(own.weight, number);
    if (with_moment)
      sums.store(own.moment, number, sums.size[1] - 1);
    for (int64_t j = 0; j < batch.scored.size[2]; ++j) {
      const int64_t id = batch.scored.integer(number / batch.positions, number % batch.positions, j);
      if (id >= batch.first_id && id < batch.first_id + batch.columns && cut.keeps(sampler.row.logit(id), id))
        sums.store<int64_t>(level_of(sampler.row.logit(id)), number, 1 + j);
    }
  });
}

} // namespace rowseed::cpu::shard
