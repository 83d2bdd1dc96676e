// The extension that _backends/cpu calls. It is built once for each instruction set.
#include "../binding.h"
#include "gradient.h"
#include "shard.h"
#include "step.h"

using namespace rowseed;
using namespace rowseed::cpu;

NB_MODULE(ROWSEED_MODULE, module) {
  module.def("swap_scan_pattern", [] { prefetches_itself = !prefetches_itself; });
  binding::def(module, "use_openmp", use_openmp);
  binding::def(module, "run", run);
  binding::def(module, "step", step);
  binding::def(module, "gradient", gradient);
  binding::def(module, "apply_penalties", apply_penalties);
  binding::def(module, "narrow", narrow);
  binding::def(module, "penalise_repeats", penalise_repeats);
  binding::def(module, "shard_kept_words", shard::kept_words);
  binding::def(module, "shard_first_tokens", shard::first_tokens);
  binding::def(module, "shard_open_rows", shard::open_rows);
  binding::def(module, "shard_histogram", shard::histogram);
  binding::def(module, "shard_descend", shard::descend);
  binding::def(module, "shard_break_ties", shard::break_ties);
  binding::def(module, "shard_race", shard::race);
  binding::def(module, "shard_pick", shard::pick);
  binding::def(module, "shard_weigh", shard::weigh);
  binding::def(module, "shard_score", shard::score);
}
