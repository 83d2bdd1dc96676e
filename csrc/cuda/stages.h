// Stages: the filters that a request has before its draw, in its own order.
//
// Each keeps a band of the order among the tokens in view, and the view shrinks to that. So no mask is written, and a
// stage reads only the blocks that the earlier ones have left.
#pragma once

#include "draw.h"
#include "narrow.h"
#include "remeasure.h"

namespace rowseed::cuda {

ROWSEED_DEVICE Settings settings_at(uint32_t place, const Settings &of_draw) {
  const Slot &own = slot();
  return settings_of_stage(int(own.integers.stages[place]), of_draw, own.integers, own.reals);
}

// Whether the first filter needs the weights of more than a few tokens. It is asked before the scan.
ROWSEED_STEP bool first_stage_weighs_row() {
  const Slot &own = slot();
  const uint32_t place = uint32_t(own.integers.edit_count), kind = own.integers.stages[place] & ~kTempered;
  const Settings settings = settings_at(place, shared().settings);
  if (kind & kCut)
    return may_weigh_row(settings);
  return kind == kDynamicTemperature ||
         (kind != kTopH && !is_cold(settings) && coin_allows(settings, narrowing_of(Stage(kind), own.reals)));
}

// Shrinks the view to a band, and puts the next stage's settings in force.
ROWSEED_DEVICE void enter_stage(KeptBand band, const Settings &settings) {
  View &view = slot().view;
  float max_logit = row_softmax().max_logit;
  const bool caps = band.high < key_of(max_logit, 0);
  team_barrier();
  if (is_last_thread()) {
    shared().settings = settings;
    view.floor = greater(view.floor, band.low);
    if (caps)
      view.ceiling = Threshold(band.high + 1), view.capped = true;
  }
  if (caps)
    max_logit = share_parts(remeasure(kCappedBlocks));
  else
    cta_barrier();
  note(kCapped, caps);
  set_row_softmax({max_logit, scale_of(settings)});
}

ROWSEED_STEP Key cut_stage(bool counted) {
  note(kCutStage);
  return draw(row_softmax(), {false, true, counted && value_counts_hold(row_softmax())}).cut;
}

// Leaves the view, the settings and the softmax of the draw. `counted` says whether the counts of values stand, and the
// result whether they still do.
ROWSEED_STEP bool run_stages(bool counted) {
  Slot &own = slot();
  if (is_last_thread())
    own.of_draw = shared().settings;
  float temperature = shared().settings.temperature;
  KeptBand band;
  ROWSEED_ROLLED
  for (uint32_t place = uint32_t(own.integers.edit_count);; ++place) {
    const bool is_draw = place == own.integers.stage_count;
    // After the first stage, the draw's settings are no longer those in force.
    Settings settings = place == own.integers.edit_count ? shared().settings : own.of_draw;
    settings.temperature = temperature;
    enter_stage(band, is_draw ? settings : settings_at(place, settings));
    if (is_draw)
      return counted;
    const uint32_t kind = own.integers.stages[place] & ~kTempered;
    const Narrowing narrowing = narrowing_of(Stage(kind), own.reals);
    ViewedRow row = {counted};
    band = {};
    note(kNarrowingStage, kind < kCut);
    if (kind & kCut)
      band.low = cut_stage(counted), row.counted = false;
    else if (kind == kDynamicTemperature)
      temperature = dynamic_temperature(row, temperature, narrowing.value, narrowing.second);
    else
      band = narrowed(row, shared().settings, narrowing);
    counted = row.counted && band.low == kEveryLiveToken && band.high == kNoKeys;
  }
}

} // namespace rowseed::cuda
