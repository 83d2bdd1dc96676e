// A whole step: scan the logits as they are given, edit, narrow stage by stage, and draw.
//
// No stage writes a logit or a mask. Each changes the row's view, and repairs the few maxima that it has moved.
#pragma once

#include "edit.h"
#include "shortcuts.h"

namespace rowseed::cpu {

// Leaves only the tokens that `cut` keeps and `dropped` does not, of which there is at least one.
inline void keep_band(Row &row, Cut cut, Cut dropped) {
  if (cut.keeps_all() && dropped.logit == kInfinity)
    return;
  row.routes |= kNarrowed;
  row.view.narrowed = true;
  row.view.kept = shorter(row.view.kept, cut);
  row.view.dropped = longer(row.view.dropped, dropped);
  for (int tile = 0; tile < row.tiles; ++tile) {
    row.read_ahead(1);
    row.maxima[tile] = only(row.blocks_within(cut, tile), row.maxima[tile]);
    for_each_bit(row.blocks_within(dropped, tile), [&](int i) { scan_again(row, tile * kTile + i); });
  }
  if (cut.last_id < row.columns && cut.last_id >= 0) // this block's ties with the cut may all come after it
    scan_again(row, int(cut.last_id / kBlock));
  if (dropped.logit < kInfinity)
    find_max_logit(row);
}

class Stepper {
public:
  // With `scored`, a draw leaves the row as the batch's mode scores it.
  Stepper(const Batch &batch, const Requests &requests, bool scored)
      : sampler(batch), requests_(requests), editor_(sampler.row, requests), mode_(scored ? batch.mode : kUnscored) {}

  Sampler sampler;

  int64_t draw(int64_t request, int64_t position) {
    const Batch &batch = sampler.batch;
    const int64_t slot = entry_of(batch.index, batch.slots, request);
    if (slot < 0)
      return kNoToken;
    const RequestIntegers &integers = requests_.integers_of(slot);
    const History history = requests_.history(batch, request, position, slot);
    if (!history.valid || integers.needs & ~requests_.served || !sampler.open(request, position))
      return kNoToken;

    Row &row = sampler.row;
    const bool restores = integers.needs && (mode_ == kRaw || mode_ == kScaled);
    if (restores && mode_ == kRaw)
      row.remember();
    if (integers.needs & ~kNeedsFilters && !editor_.edit(slot, history))
      return kNoToken;
    if (restores && mode_ == kScaled)
      row.remember();
    const Key winner = filter_and_race(integers, requests_.reals_of(slot));
    if (restores)
      row.recall();
    return id_of(winner);
  }

private:
  static constexpr Mode kUnscored = Mode(kFiltered + 1);

  Key filter_and_race(const RequestIntegers &integers, const RequestReals &reals) {
    Row &row = sampler.row;
    Settings &settings = sampler.settings;
    Passes passes(sampler);
    for (int64_t place = integers.edit_count; place < integers.stage_count; ++place) {
      const int stage = int(integers.stages[place]);
      const Settings own = settings_of_stage(stage, settings, integers, reals);
      if (stage & kCut) {
        keep_band(row, Filters(row, own, sampler.candidates).kept(), kNoTokens);
        continue;
      }
      const Narrowing narrowing = narrowing_of(Stage(stage & ~kTempered), reals);
      if (place + 1 == integers.stage_count)
        if (const Key winner = shortcut(own, narrowing))
          return winner;
      if (narrowing.kind == kDynamicTemperature) {
        settings.temperature = dynamic_temperature(passes, own.temperature, narrowing.value, narrowing.second);
        continue;
      }
      const KeptBand band = narrowed(passes, own, narrowing);
      keep_band(row, cut_at(band.low), dropped_by(band));
    }
    return sampler.draw(mode_ == kFiltered);
  }

  // The winner, or 0. Only the race may depend on what is left open. After another filter, exact sums cost little.
  Key shortcut(const Settings &own, Narrowing last) {
    Row &row = sampler.row;
    const Settings &settings = sampler.settings;
    if (mode_ == kFiltered || row.view.narrowed || has_top_p(settings))
      return 0;
    if (last.kind == kDynamicTemperature) // looking the weights up costs less than its bounds and a second race
      return mode_ == kScaled || may_look_up(row, {}) ? 0 : race_between_temperatures(sampler, own.temperature, last);
    if (has_top_k(settings, row.columns) || weight_floor(settings) || is_greedy(own, row.max_logit) ||
        is_greedy(settings, row.max_logit))
      return 0;
    const Softmax softmax{row.max_logit, scale_of(own)};
    if (last.kind == kTypical)
      return race_if_typical(row, settings, softmax, last.value);
    return last.kind == kEpsilon || last.kind == kEta ? race_above_floor(row, settings, softmax, last) : 0;
  }

  const Requests &requests_;
  Editor editor_;
  const Mode mode_;
};

inline uint32_t step(int threads, const Batch &given, const Requests &requests, const Outputs &outputs) {
  const Batch batch = requests.with_settings(given);
  return in_parallel(threads, batch.requests, batch.columns, [&](Queue &queue) {
    Stepper stepper(batch, requests, outputs.logprobs.data);
    queue.drain([&](int64_t b) {
      if (outputs.accepted.data)
        verify_draft(batch, outputs, b, [&](int64_t t) { return stepper.draw(b, t); });
      else if (outputs.logprobs.data)
        score_drawn(stepper.sampler, outputs, b, stepper.draw(b, 0));
      else
        outputs.tokens.store(stepper.draw(b, 0), b);
    });
    return stepper.sampler.row.routes;
  });
}

} // namespace rowseed::cpu
