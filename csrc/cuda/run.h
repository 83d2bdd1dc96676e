// Run: one cluster takes one request from its logits to its results, in one launch.
//
// A row goes through scan.h, then draw.h (cut.h and race.h), then score.h. In a whole step, edits.h comes before the
// scan, and remeasure.h and stages.h after it. docs/how-it-works.md has the idea.
//
// The file that includes this one defines kWholeStep first.
#pragma once

#include "row.h"
#include "stages.h"

namespace rowseed::cuda {

// Every CTA of the team has the results, and the first writes them.
ROWSEED_DEVICE bool is_writer() { return is_last_thread() && team_rank() == 0; }

template <class T> ROWSEED_DEVICE void write(const Array &output, int64_t request, T value) {
  if (is_writer() && output.data)
    output.store(value, request);
}

ROWSEED_DEVICE void write_no_token(const Call &call, int64_t request) {
  const float nan = bit_cast<float>(0x7FC00000u);
  write(call.outputs.counts, request, int64_t(0));
  write(call.outputs.logprobs, request, nan);
  write(call.outputs.ranks, request, kNoToken);
  pad_top(call, request, 0, nan);
}

// What a log-probability is measured against.
struct Score {
  Softmax softmax;
  uint64_t total; // 0 until it is summed
};

// Returns the row's token, and writes its other results. A draft's rows have no others.
template <bool kDraft> ROWSEED_DEVICE int32_t run_row(const Call &call, Place place) {
  const Settings &settings = shared().settings;
  const Outputs &outputs = call.outputs;
  const bool scored = !kDraft && outputs.logprobs.data, filtered = scored && call.batch.mode == kFiltered;
  const bool unfiltered = scored && !filtered, raw = scored && call.batch.mode == kRaw;
  Wants wants = {kDraft || outputs.tokens.data, !kDraft && (outputs.counts.data || filtered)};

  Loads loads = open_row(call, place);
  const bool edited = has_edits(), staged = has_stages();
  bool valid = settings.valid() && (!kWholeStep || slot().valid);
  if (edited) {
    valid &= open_edits();
    loads = restart_loads();
  } else {
    // The first two rounds arrive with the settings, so memory would be idle while the scan works through them.
    if (kWholeStep)
      loads.prefetch_round();
    if (!call.batch.allowed.data)
      loads.prefetch_round(1);
  }
  // The counts are of the stored values, so under an edit only a raw score has a use for them.
  bool counting = can_count_values(call.batch.logits.dtype) &&
                  (edited ? raw : unfiltered || (staged ? first_stage_weighs_row() : may_weigh_row(settings)));
  const float scale = scale_of(settings);
  if (wants.token && may_race(settings))
    bound_noise();
  float largest = scan(call.batch, loads, counting);

  Score score = {{0, raw ? kUnitsPerNat : scale}, 0};
  if (edited) {
    if (counting) {
      score.softmax.max_logit = share_parts(largest);
      score.total = value_counts_hold(score.softmax) ? total_from_values(score.softmax) : 0;
    }
    counting = false;
    largest = remeasure(kEditedBlocks);
  }
  Softmax softmax = {share_parts(largest), scale};
  if (!valid || softmax.max_logit == -kInfinity) {
    write_no_token(call, place.request);
    return kNoToken;
  }
  set_row_softmax(softmax);

  // This sum comes first because top-p can use it, and the draw overwrites the counts.
  if (unfiltered && !edited) {
    score.softmax.max_logit = softmax.max_logit;
    counting = counting && value_counts_hold(score.softmax);
    score.total = counting ? total_from_values(score.softmax)
                  : staged ? 0
                           : weigh_tokens(score.softmax, kEveryLiveToken);
    wants.live_total = score.softmax.scale == scale && !staged ? score.total : 0;
  }
  if (staged) {
    counting = run_stages(counting);
    softmax = row_softmax();
  }
  wants.values_counted = counting && value_counts_hold(softmax);
  const Drawn drawn = draw(softmax, wants);
  if (!kDraft && outputs.counts.data)
    write(outputs.counts, place.request, int64_t(count_tokens(drawn.cut)));
  if (!scored)
    return drawn.token;

  const Key counted = filtered ? drawn.cut : kEveryLiveToken;
  if (filtered) {
    score = {softmax, 0};
  } else if (edited || staged) {
    // A dynamic temperature changes the scale.
    if (!raw && softmax.scale != scale)
      score = {softmax, 0};
    score.softmax.max_logit = widen_view(raw);
  }
  if (score.total == 0)
    score.total = weigh_tokens(score.softmax, counted);
  const float logit = logit_in_view(drawn.token);
  write(outputs.logprobs, place.request, score.softmax.logprob(logit, score.total));
  write(outputs.ranks, place.request, int64_t(count_tokens(key_of(logit, drawn.token))));
  write_top(call, place.request, score.softmax, counted, score.total);
  return drawn.token;
}

// Ends a wave of a draft's positions, a CTA each. Returns whether the draft held at all of them.
ROWSEED_DEVICE bool settle_wave(const Call &call, Place place, int32_t token) {
  Shared &cta = shared();
  const int64_t positions = call.batch.positions;
  if (is_last_thread())
    cta.draft_holds = place.position + 1 < positions && token != kNoToken &&
                      token == call.batch.drafts.integer(place.request, place.position);
  cluster_barrier();
  const uint32_t failures = ballot(lane_index() < cluster_width() && !peer(cta.draft_holds, lane_index()));
  const uint32_t held = failures ? lowest_bit(failures) : cluster_width();
  if (is_writer() && width_rank() <= held)
    call.outputs.tokens.store(int64_t(token), place.request, place.position);
  if (team_rank() == 0 && width_rank() == held) {
    write(call.outputs.accepted, place.request, place.position);
    ROWSEED_ROLLED
    for (int64_t later = place.position + 1 + thread_index(); later < positions; later += kThreads)
      call.outputs.tokens.store(kNoToken, place.request, later);
  }
  cluster_barrier();
  return !failures;
}

template <bool kDraft> ROWSEED_DEVICE void run_request(const Call &call) {
  Shared &cta = shared();
  const int64_t request = call.first_request + (grid_column() >> call.team_bits);
  cta.turns[thread_index()] = 0;
  if (is_last_thread()) {
    cta.queued = cta.own_count = cta.found_count = 0;
    cta.routes = {};
  }
  if (team_size() > 1)
    announce_start();
  if constexpr (kDraft) {
    ROWSEED_ROLLED
    for (Place place = {request, width_rank()};; place.position += cluster_width()) {
      if (!settle_wave(call, place, place.position < call.batch.positions ? run_row<true>(call, place) : kNoToken))
        break;
      note(kLaterWave);
    }
  } else {
    write(call.outputs.tokens, request, int64_t(run_row<false>(call, {request, 0})));
  }
  if (call.routes.data && width_rank() == 0 && is_writer())
    call.routes.store(cta.routes, request);
}

} // namespace rowseed::cuda
