// The extension that _backends/cuda calls. Importing it needs no driver.
#include "../binding.h"
#include "call.h"

namespace rowseed::cuda {
namespace {

// Readies the current device, and returns its largest cluster.
uint32_t prepare() { return lesser(prepare_draws(), prepare_steps()); }

// The workspace that a CTA needs for its summaries, or 0 if they fit its shared memory.
uint32_t workspace_bytes(uint32_t vocab, uint32_t team, int64_t served, uint32_t shared_bytes) {
  const uint32_t blocks = blocks_per_cta(vocab, team);
  return lay_out(blocks, (served & kEditNeeds) != 0, shared_bytes).summaries ? 0 : blocks * kSummaryBytes;
}

void step(void *stream, uint32_t team, uint32_t width, uint32_t shared_bytes, Array workspace, Batch batch,
          Outputs outputs, Array routes, Requests requests) {
  const int64_t places = requests.prompt_tokens.size[1] + requests.output_tokens.size[1] + requests.slot_tokens.size[1];
  if (places + batch.positions > kMaxPlaces)
    throw nanobind::value_error("the cuda backend takes a history of at most 2^30 columns");
  const uint32_t team_bits = __builtin_ctz(team), blocks = blocks_per_cta(uint32_t(batch.columns), team);
  if (requests.integers.data)
    batch = requests.with_settings(batch);
  const Call call = {batch, outputs, routes, workspace.data, team_bits, blocks, 0};
  const int64_t lists = requests.integers.size[1]; // wider than a slot's end tokens and bias together
  const uint32_t edits =
      requests.served & kEditNeeds ? lesser<int64_t>(places + batch.positions + lists, kMaxEntries) : 0;
  // A history by slot can leave even a plain row without a token.
  if (requests.served || requests.prompt_lengths.data || outputs.accepted.data)
    enqueue_steps({call, requests, lay_out(blocks, edits, shared_bytes)}, {team, width}, stream);
  else
    enqueue_draws(call, {team, width}, stream);
}

void run(void *stream, uint32_t team, uint32_t width, uint32_t shared_bytes, Array workspace, Batch batch,
         Outputs outputs, Array routes) {
  step(stream, team, width, shared_bytes, workspace, batch, outputs, routes, {});
}

} // namespace
} // namespace rowseed::cuda

NB_MODULE(cuda, module) {
  using namespace rowseed;
  binding::def(module, "prepare", cuda::prepare);
  binding::def(module, "shared_bytes_limit", cuda::shared_bytes_limit);
  binding::def(module, "workspace_bytes", cuda::workspace_bytes);
  binding::def(module, "run", cuda::run);
  binding::def(module, "step", cuda::step);
}
