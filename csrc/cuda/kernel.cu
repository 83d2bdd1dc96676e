// The kernel for a plain draw. It is compiled without all that only a whole step needs, and so pays nothing for it.
namespace rowseed::cuda {
constexpr bool kWholeStep = false;
}

#include "run.h"

namespace rowseed::cuda {

ROWSEED_KERNEL(sample_rows, Call) { run_request<false>(call); }

uint32_t prepare_draws() { return prepare_kernel(sample_rows, sizeof(Shared) + kMaxSharedSummaryBytes); }

void enqueue_draws(Call call, Shape shape, void *stream) {
  const size_t shared_bytes = sizeof(Shared) + (call.workspace ? 0 : call.blocks_per_cta * kSummaryBytes);
  launch(sample_rows, call, shape, shared_bytes, stream);
}

} // namespace rowseed::cuda
