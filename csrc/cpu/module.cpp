#include "../binding.h"
#include "logprobs.h"
#include "penalties.h"
#include "sampling.h"
#include "shard.h"

namespace rowseed::cpu {

// The builds that this processor can run, best first. CMakeLists.txt has the flags of each.
static const char *runnable_variants() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2")) {
    const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512ifma");
    return avx512 ? "avx512 avx2 portable" : "avx2 portable";
  }
#endif
  return "portable";
}

static void bind(nanobind::module_ &module) {
  module.def("runnable_variants", runnable_variants);
  binding::def(module, "use_openmp", use_openmp);
  binding::def(module, "sample", sample);
  binding::def(module, "verify_draft", verify_draft);
  binding::def(module, "count_kept", count_kept);
  binding::def(module, "kept_mask", kept_mask);
  binding::def(module, "filter_logits", filter_logits);
  binding::def(module, "sample_with_logprobs", sample_with_logprobs);
  binding::def(module, "logprobs", logprobs);
  binding::def(module, "logprobs_backward", logprobs_backward);
  binding::def(module, "apply_penalties", apply_penalties);
  binding::def(module, "shard_first_tokens", shard::first_tokens);
  binding::def(module, "shard_race", shard::race);
  binding::def(module, "shard_weigh", shard::weigh);
  binding::def(module, "shard_histogram", shard::histogram);
  binding::def(module, "shard_nth_tie", shard::nth_tie);
  binding::def(module, "shard_min_p_cut", shard::min_p_cut);
}

} // namespace rowseed::cpu

NB_MODULE(ROWSEED_MODULE, module) { rowseed::cpu::bind(module); }
