// Says which builds of the CPU's kernels this processor can run, best first. CMake has the flags of each.
// This file has none of those flags, so it is safe to import first. CMake also runs it, to build the best alone.
#include <cstdio>
#include <string>

#ifdef __x86_64__
#define HAS(feature) __builtin_cpu_supports(feature)
#else
#define HAS(feature) false
#endif

static bool has_avx512() { return HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl"); }

static std::string runnable(bool avx2, bool avx512) {
  const std::string all = !avx2 ? "portable" : avx512 ? "avx512 avx2 portable" : "avx2 portable";
  return ROWSEED_BEST_ONLY ? all.substr(0, all.find(' ')) : all;
}

static std::string sampler() { return runnable(HAS("avx2") && HAS("bmi2"), has_avx512() && HAS("avx512ifma")); }

static std::string invariant() { return runnable(HAS("avx2") && HAS("fma"), has_avx512()); }

#ifdef ROWSEED_PROGRAM
int main() { std::printf("cpu_%s;invariant_%s", sampler().c_str(), invariant().c_str()); }
#else
#include <nanobind/nanobind.h>

NB_MODULE(builds, module) {
  module.attr("cpu") = sampler().c_str();
  module.attr("invariant") = invariant().c_str();
}
#endif
