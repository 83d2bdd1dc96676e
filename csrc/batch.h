// A call as the kernels see it: the structs of _core/batch.py and _core/requests.py, field for field.
#pragma once

#include <cstddef>
#include <type_traits>

#include "array.h"
#include "stream/filters.h"
#include "stream/request.h"

namespace rowseed {

// The entry of the tables that a request uses, or -1.
ROWSEED_INLINE int64_t entry_of(const Array &index, int64_t slots, int64_t request) {
  const int64_t entry = index.data ? index.integer(request) : request;
  return entry >= 0 && entry < slots ? entry : -1;
}

#define ROWSEED_IS_REAL(name, Type, ...) || (which == setting::name && std::is_floating_point_v<Type>)
#define ROWSEED_ASSIGN(name, Type, ...)                                                                                \
  if (which == setting::name)                                                                                          \
    into.name = is_real ? Type(real) : Type(integer);

struct Batch {
  Array logits;
  Column settings[setting::kCount];
  Array allowed, index;
  int64_t slots, first_id;
  Mode mode;
  Array drafts, scored;
  int64_t requests, positions, columns; // the logits' sizes

  ROWSEED_INLINE int64_t number(int64_t request, int64_t position) const { return request * positions + position; }

  // Reads one setting of a row, so that a GPU can read them all at once. The offset goes by request, and the others by
  // entry. A request with no entry gets -1 for each, which is not valid().
  ROWSEED_INLINE void read_setting(int which, int64_t request, int64_t position, Settings &into) const {
    const int64_t entry = entry_of(index, slots, request);
    const bool is_real = false ROWSEED_SETTINGS(ROWSEED_IS_REAL), is_offset = which == setting::offset;
    const float real = entry >= 0 && is_real ? settings[which].real(entry) : -1;
    uint64_t integer = entry >= 0 && !is_real ? settings[which].integer(is_offset ? request : entry) : -1;
    integer += is_offset ? position : 0;
    ROWSEED_SETTINGS(ROWSEED_ASSIGN)
  }

  ROWSEED_INLINE Settings read_settings(int64_t request, int64_t position) const {
    Settings all;
    ROWSEED_UNROLL
    for (int which = 0; which < setting::kCount; ++which)
      read_setting(which, request, position, all);
    return all;
  }
};

// An output that was left out has no data, and is not computed. binding.h fills these in their order.
struct Outputs {
  Array tokens, accepted;
  Array logprobs, ranks, top_tokens, top_logprobs;
  Array margins, is_kept;
  Array counts, mask, filtered;
  Array scores, summary, entropy;
};

enum SummaryField { kMaxLogit, kScale, kTotal, kCutLogit, kCutId, kMeanGap, kSummaryFields };

// A run of token ids in a history.
struct Ids {
  const Array *array;
  int64_t row, first, length;

  ROWSEED_INLINE int64_t operator[](int64_t place) const { return array->integer(row, first + place); }
};

// A row's tokens so far, oldest first. Those of its drafts are output too. A negative id anywhere is padding.
struct History {
  Ids prompt, output, drafts;
  bool valid; // if not, the row has no token, and the runs are empty
};

struct Requests {
  Array integers, reals, breakers;
  int64_t served;
  Array prompt_tokens, output_tokens, slot_tokens, prompt_lengths;

  ROWSEED_INLINE const RequestIntegers &integers_of(int64_t slot) const {
    return *reinterpret_cast<const RequestIntegers *>(integers.address(slot));
  }
  ROWSEED_INLINE const RequestReals &reals_of(int64_t slot) const {
    return *reinterpret_cast<const RequestReals *>(reals.address(slot));
  }
  ROWSEED_INLINE const uint32_t *breakers_of(int64_t slot) const {
    return reinterpret_cast<const uint32_t *>(breakers.address(slot));
  }

  // Of a row whose slot exists.
  ROWSEED_INLINE History history(const Batch &batch, int64_t request, int64_t position, int64_t slot) const {
    const Ids drafts = {&batch.drafts, request, 0, position};
    if (!prompt_lengths.data)
      return {{&prompt_tokens, request, 0, prompt_tokens.size[1]},
              {&output_tokens, request, 0, output_tokens.size[1]},
              drafts,
              true};
    const int64_t length = batch.settings[setting::offset].integer(request), given = prompt_lengths.integer(slot);
    if (uint64_t(length) > uint64_t(slot_tokens.size[1]) || given < 0)
      return {};
    const int64_t prompt = lesser(given, length);
    return {{&slot_tokens, slot, 0, prompt}, {&slot_tokens, slot, prompt, length - prompt}, drafts, true};
  }

  // The batch with the slots' columns as its settings, but for the offset.
  Batch with_settings(Batch batch) const {
    const auto use = [&](int which, Array table, size_t bytes) {
      table.data += bytes, batch.settings[which] = {table, 0, 0};
    };
    use(setting::seed, integers, offsetof(RequestIntegers, seed));
    use(setting::top_k, integers, offsetof(RequestIntegers, top_k));
    use(setting::filter_order, integers, offsetof(RequestIntegers, filter_order));
    use(setting::temperature, reals, offsetof(RequestReals, temperature));
    use(setting::top_p, reals, offsetof(RequestReals, top_p));
    use(setting::min_p, reals, offsetof(RequestReals, min_p));
    return batch;
  }
};

struct Penalties {
  Array logits;
  Column repetition, frequency, presence;
  Array source, prompt_tokens, output_tokens, bias_tokens, bias_values, index;
  int64_t slots, vocab;
};

} // namespace rowseed
