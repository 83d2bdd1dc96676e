// What the host gives the kernel, and how a request is spread over the GPU.
//
// A block is 32 tokens, as in the stream. A GPU's thread block is called a CTA. The CTAs that share a row are its team,
// and each owns a slice of the row's blocks.
#pragma once

#include <math.h>

#include "../batch.h"
#include "../stream/noise.h"

namespace rowseed::cuda {

// Two CTAs of this size fit a processor at 64 registers a thread, so an H100 takes 264 rows in one wave.
constexpr uint32_t kThreads = 512, kWarp = 32, kWarps = kThreads / kWarp;
// The largest cluster that every GPU with clusters allows.
constexpr uint32_t kMaxCluster = 8;

// What a CTA reads with one round of the scan's loads. With that much in flight, a batch that fills an H100 covers its
// memory's latency at the full bandwidth.
constexpr uint32_t kRoundBytes = 32 << 10;

// A CTA's slice is made of whole spans of four blocks, since one Philox call has the words of four.
constexpr uint32_t kSpanBlocks = 4, kSpan = kSpanBlocks * kBlock;
// A block's summary is its largest logit and a byte that bounds its noise.
constexpr uint32_t kSummaryBytes = sizeof(float) + 1;
// The shared memory that a CTA can have on every GPU from sm_80 on.
constexpr uint32_t kCommonSharedBytes = 99 << 10;
// The summaries of 262,144 tokens, which fit there with the rest of a CTA's shared memory.
constexpr uint32_t kMaxSharedSummaryBytes = 8192 * kSummaryBytes;

// A request gets one cluster of `team * width` CTAs. Either a team of CTAs shares each row, or `width` CTAs take
// as many of a draft's positions at once. One of the two is 1, and a team is a power of two.
struct Shape {
  uint32_t team, width;
};

// An output that was left out is not computed. Each is indexed by request, and then by position or place.
struct Call {
  Batch batch;
  Outputs outputs;
  Array routes;
  char *workspace;    // the summaries of all CTAs, or null to keep them in shared memory
  uint32_t team_bits; // the logarithm of the team's size
  uint32_t blocks_per_cta;
  int64_t first_request;

  ROWSEED_INLINE uint32_t top_n() const { return uint32_t(outputs.top_tokens.size[1]); }
};

constexpr uint32_t kEditNeeds = kNeedsBias | kNeedsPenalties | kNeedsRepeats;
// A history's places are 32-bit numbers.
constexpr int64_t kMaxPlaces = 1 << 30;
constexpr uint32_t kMaxEntries = 8192;

// The room in a CTA's table of edits: a bit for each token of so many blocks, and so many new logits.
struct Table {
  uint32_t blocks, entries;
};

// A CTA's shared memory in a whole step.
struct Layout {
  Table table;
  uint32_t summaries; // their offset, or 0 if they are in the workspace
  uint32_t shared_bytes;
};

struct StepCall : Call {
  Requests requests;
  Layout layout;
};

// Room for the longest slice, in multiples of 16 blocks so that summaries stay aligned.
inline uint32_t blocks_per_cta(uint32_t vocab, uint32_t team) { return ((vocab - 1) / (16 * kBlock * team) + 1) * 16; }

// The shared memory that a step's CTA may take on the current device.
uint32_t shared_bytes_limit();
// For a slice of so many blocks, with at most so many edited tokens, in at most so many bytes. Where the summaries go
// depends only on whether there are edits.
Layout lay_out(uint32_t blocks, uint32_t edits, uint32_t most_bytes);

// These two ready their kernels on the current device, and return the largest cluster that those can have.
uint32_t prepare_draws();
uint32_t prepare_steps();
void enqueue_draws(Call call, Shape shape, void *stream);
void enqueue_steps(StepCall call, Shape shape, void *stream);

} // namespace rowseed::cuda
