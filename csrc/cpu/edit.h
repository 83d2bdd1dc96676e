// Edit: applies a request's bias, end tokens, penalties and repeats to a scanned row, without a copy of the row.
//
// Each edit first lists the tokens that it names. Only those get a new logit, and only a block whose maximum one of
// them can move is read again.
#pragma once

#include "repeats.h"

namespace rowseed::cpu {

class Editor {
public:
  Editor(Row &row, const Requests &requests) : row_(row), requests_(requests) {}

  // Returns whether the row still has a token.
  bool edit(int64_t slot, const History &history) {
    const RequestIntegers &integers = requests_.integers_of(slot);
    const RequestReals &reals = requests_.reals_of(slot);
    const int64_t *bias_ids = integers.bias_tokens();
    if (integers.bias_count && bias_ids[integers.bias_count - 1] >= row_.columns)
      return false;
    list_end_tokens(integers, history);
    for (int place = 0; place < integers.edit_count; ++place) {
      if (const int stage = int(integers.stages[place]); stage == kPenalise)
        list_seen(integers, reals, history, lists_[place]);
      else
        list_repeats(Repeats::of(stage, integers, reals), requests_.breakers_of(slot), history, lists_[place]);
    }

    EditedLogits &edited = row_.edited;
    edited.reset(row_.blocks, [&](auto visit) ROWSEED_LAMBDA {
      std::for_each(bias_ids, bias_ids + integers.bias_count, visit);
      std::for_each(end_tokens_.begin(), end_tokens_.end(), visit);
      for (int place = 0; place < integers.edit_count; ++place)
        for (const Entry &entry : lists_[place])
          visit(entry.id);
    });
    if (edited.ids.empty())
      return true;
    for (size_t place = 0; place < edited.ids.size(); ++place)
      edited.logits[place] = row_.given_logit(edited.ids[place]);
    given_ = edited.logits;

    for (int64_t i = 0; i < integers.bias_count; ++i)
      edited.logits[edited.place(uint32_t(bias_ids[i]))] += reals.bias_values()[i];
    for (const uint32_t id : end_tokens_)
      edited.logits[edited.place(id)] = -kInfinity;
    for (int place = 0; place < integers.edit_count; ++place)
      apply(int(integers.stages[place]), integers, reals, lists_[place]);
    return repair();
  }

private:
  // A token that an edit names: with 1 for a use in the output and 0 for one in the prompt, or with DRY's exponent.
  struct Entry {
    uint32_t id;
    int32_t amount;
  };
  using List = std::vector<Entry>;

  // Appends to `recent_`, newest first, until it has `limit` tokens. -1 is no limit.
  void read_back(const Ids &ids, int64_t limit) {
    const Array array = *ids.array; // a copy, which the stores below cannot be thought to change
    const size_t before = recent_.size(), room = limit < 0 ? ids.length : std::min<size_t>(ids.length, limit - before);
    recent_.resize(before + room);
    int64_t *next = recent_.data() + before, *const end = next + room;
    for (int64_t place = ids.first + ids.length; place-- > ids.first && next != end;) {
      *next = array.integer(ids.row, place);
      next += *next >= 0;
    }
    recent_.resize(next - recent_.data());
  }

  void read_output(const History &history, int64_t limit) {
    recent_.clear();
    read_back(history.drafts, limit);
    read_back(history.output, limit);
  }

  void list_end_tokens(const RequestIntegers &integers, const History &history) {
    end_tokens_.clear();
    if (!integers.end_count)
      return;
    read_output(history, integers.min_tokens);
    for (int64_t i = 0; i < integers.end_count && int64_t(recent_.size()) < integers.min_tokens; ++i)
      if (const int64_t id = integers.end_tokens()[i]; id < row_.columns)
        end_tokens_.push_back(uint32_t(id));
  }

  void list_seen(const RequestIntegers &integers, const RequestReals &reals, const History &history, List &list) {
    const int64_t window = integers.penalty_last_n, limit = window ? window : -1;
    read_output(history, limit);
    const size_t outputs = window ? SIZE_MAX : recent_.size(); // all of a window counts as output
    if (window || reals.repetition_penalty != 1)
      read_back(history.prompt, limit);
    list.resize(recent_.size());
    size_t count = 0;
    for (size_t place = 0; place < recent_.size(); ++place) {
      list[count] = {uint32_t(recent_[place]), place < outputs};
      count += recent_[place] < row_.columns;
    }
    list.resize(count);
  }

  void list_repeats(const Repeats &repeats, const uint32_t *breakers, const History &history, List &list) {
    list.clear();
    if (!repeats.is_on())
      return;
    read_output(history, repeats.window);
    read_back(history.prompt, repeats.window);
    const auto breaks = [&](int64_t id) {
      return id / kBlock < repeats.breaker_words && breakers[id / kBlock] >> id % kBlock & 1;
    };
    find_repeats(recent_, lengths_, repeats.allowed_length, row_.columns, breaks,
                 [&](int64_t id, int64_t exponent) { list.push_back({uint32_t(id), int32_t(exponent)}); });
  }

  // A token's entries are merged first, so it takes the edit once, whatever their order.
  void apply(int stage, const RequestIntegers &integers, const RequestReals &reals, const List &list) {
    EditedLogits &edited = row_.edited;
    const size_t count = edited.ids.size();
    amounts_.assign(count + kLanes, -1);
    for (const auto &[id, amount] : list) {
      int32_t &merged = amounts_[edited.place(id)];
      merged = stage == kPenalise ? std::max(merged, 0) + amount : std::max(merged, amount);
    }
    if (stage != kPenalise) {
      const Repeats repeats = Repeats::of(stage, integers, reals);
      for (size_t place = 0; place < count; ++place)
        if (amounts_[place] >= 0)
          edited.logits[place] -= repeats.penalty(amounts_[place]);
      return;
    }
    // In vectors, since a processor cannot foresee a logit's sign, or whether a token is in the output.
    for (size_t place = 0; place < count; place += kLanes) {
      const auto times = Array::load<Ints>(reinterpret_cast<const char *>(&amounts_[place]));
      auto logits = Array::load<Floats>(reinterpret_cast<const char *>(&edited.logits[place]));
      logits = times < 0 ? logits
                         : penalised(logits, reals.repetition_penalty, reals.frequency_penalty, reals.presence_penalty,
                                     __builtin_convertvector(times, Floats));
      memcpy(&edited.logits[place], &logits, sizeof logits);
    }
  }

  // A maximum stands if no edited token had it, and none has passed it.
  bool repair() {
    const EditedLogits &edited = row_.edited;
    row_.view.edited = true;
    row_.routes |= kEdited;
    int repaired = -1;
    for (size_t place = 0; place < edited.ids.size(); ++place) {
      const int block = int(edited.ids[place] / kBlock);
      const float maximum = row_.maximum(block);
      if (block != repaired && (given_[place] >= maximum || edited.logits[place] > maximum))
        scan_again(row_, repaired = block);
    }
    return find_max_logit(row_);
  }

  static constexpr int kEdits = 3;

  Row &row_;
  const Requests &requests_;
  List lists_[kEdits];
  std::vector<uint32_t> end_tokens_;
  std::vector<int64_t> recent_, lengths_;
  std::vector<int32_t> amounts_;
  std::vector<float> given_;
};

} // namespace rowseed::cpu
