// A CTA's shared memory.
//
// Teammates send each other what they share, and then meet at a barrier. So a CTA can end without waiting for the
// others. Every thread of a team takes the same way through the stages, since each decision rests on values that all
// have.
#pragma once

#include "device.h"

namespace rowseed::cuda {

// A thread takes a chunk of tokens at a time: one 128-bit load of 16-bit logits.
constexpr uint32_t kChunk = 8, kChunksPerBlock = kBlock / kChunk;
// A thread clears and sums one bin.
constexpr uint32_t kBins = kThreads;
// Twice the largest top-k in common use, since a threshold from the blocks' maxima lets some more tokens through.
constexpr uint32_t kMaxCandidates = 2048;
// The blocks that a CTA queues at once: all of a row of 131,072 tokens.
constexpr uint32_t kTile = 4096;
// The scan splits a row into this many interleaved parts, one for each warp of the largest team.
constexpr uint32_t kParts = kMaxCluster * kWarps;

// The bfloat16 magnitudes that values.h counts: 128 for each of 40 exponents.
constexpr uint32_t kMagnitudes = 40 * 128;

// The ways that a row can take. The tests read these names, and get a flag for each.
enum Route : uint32_t {
  kWideRead,
  kMaskedRead,
  kGeneralRead,
  kSweep,
  kTotalFromValues,
  kCutFromValues,
  kGreedy,
  kFromCandidates,
  kFromParts,
  kHandedOver,
  kLongSort,
  kTooManyCandidates,
  kRefinedBound,
  kSelectByCount,
  kSelectByWeight,
  kRefinedSelect,
  kRace,
  kTokenBounds,
  kScoredInPlace,
  kSecondRound,
  kPassedOnRank,
  kPassedOnMaxima,
  kPassedOnTotal,
  kRetried,
  kInsideMargin,
  kOutOfTries,
  kLaterPage,
  kLaterWave,
  kWindow,
  kEditsAsBits,
  kEditsAsEntries,
  kEditsAsPages,
  kLaterEdits,
  kCutStage,
  kNarrowingStage,
  kNarrowedFromValues,
  kCapped,
  kRestored
};

struct alignas(16) Routes {
  bool taken[48];
};
static_assert(kRestored < sizeof(Routes));

// Where a row's logits are.
struct Source {
  const char *logits, *allowed;
  int64_t logit_stride, allowed_stride;
  Dtype dtype;
  uint32_t vocab;
  uint32_t wide_end; // the tokens before it are whole chunks, dense and aligned to 16 bytes
};

// Four values that one instruction loads.
template <class T> struct alignas(4 * sizeof(T)) Four {
  T values[4];
};

template <class T> ROWSEED_DEVICE Four<T> &four_at(T *first) { return *reinterpret_cast<Four<T> *>(first); }

// The blocks that this CTA owns, numbered from 0, and their summaries. The row's spans are dealt to the team in turn,
// since a model's likely tokens crowd into the low ids. Blocks past the vocabulary have no live token.
struct alignas(16) Slice {
  uint32_t blocks;
  uint32_t wide_blocks; // the first so many are whole, and 128-bit loads can read them
  uint32_t team, first; // `first` is the row's number for block 0
  float *maxima;
  uint8_t *noise_bounds;
  uint32_t team_bits; // the logarithm of `team`

  ROWSEED_DEVICE uint32_t first_id(uint32_t block) const {
    return (block / kSpanBlocks * kSpanBlocks * team + first + block % kSpanBlocks) * kBlock;
  }
  ROWSEED_DEVICE bool owns(uint32_t id) const { return (id / kSpan & (team - 1)) * kSpanBlocks == first; }
  // Of a token that it owns: its place among the slice's tokens, and its block.
  ROWSEED_DEVICE uint32_t place_of(uint32_t id) const { return (id / kSpan >> team_bits) * kSpan + id % kSpan; }
  ROWSEED_DEVICE uint32_t block_of(uint32_t id) const { return place_of(id) / kBlock; }
  // The block has a token with at least this key.
  ROWSEED_DEVICE Key sure_key(uint32_t block) const { return key_of(maxima[block], first_id(block) + kBlock - 1); }
};

// Whether a collective is over one CTA, or over the team.
enum Scope : uint32_t { kInCta, kInTeam };

// A weight is two words, since a 64-bit atomic in shared memory is a compare-and-swap loop.
struct Histogram {
  uint32_t counts[kBins], low_words[kBins], high_words[kBins];
};

struct Crossing {
  uint64_t before;
  uint32_t bin, count;
};

// The first `count` tokens of the order, which weigh `weight`. They include all that `sure_cut` keeps, and `cut` keeps
// them all. Between the two cuts are ties.
struct Kept {
  Key cut, sure_cut;
  uint64_t count, weight;
};

struct alignas(16) Shared {
  Source source;
  Slice slice;
  Settings settings;
  Softmax softmaxes[kWarps]; // each warp works out its own, which spares a barrier
  Routes routes;
  bool draft_holds;

  alignas(16) float part_maxima[kParts];
  uint64_t partials[2][2][kMaxCluster * kWarps]; // by scope and turn
  uint8_t turns[kThreads];

  Histogram histogram;
  Crossing crossing;
  Kept kept[2];

  uint32_t queued;
  uint32_t own_count, found_count; // of this CTA's candidates, and of the team's
  union alignas(16) {
    struct {
      uint16_t queue[kTile];
      Key found[kMaxCandidates];      // the team's candidates, in any order
      Key candidates[kMaxCandidates]; // first this CTA's; then the team's, in the stream's order
    };
    uint32_t value_counts[2 * kMagnitudes]; // by sign and magnitude; of use until the first block is queued
  };
};
static_assert(sizeof(Shared) + kMaxSharedSummaryBytes <= kCommonSharedBytes);

ROWSEED_DEVICE Shared &shared() { return *reinterpret_cast<Shared *>(shared_memory()); }
ROWSEED_DEVICE uint32_t lane_index() { return thread_index() % kWarp; }
ROWSEED_DEVICE uint32_t warp_index() { return thread_index() / kWarp; }
// It does a CTA's odd jobs, since the first warps are the busy ones.
ROWSEED_DEVICE bool is_last_thread() { return thread_index() == kThreads - 1; }

// The softmax that the token is drawn from.
ROWSEED_DEVICE Softmax &row_softmax() { return shared().softmaxes[warp_index()]; }

ROWSEED_DEVICE void set_row_softmax(Softmax softmax) {
  if (lane_index() == 0)
    row_softmax() = softmax;
  warp_barrier();
}

ROWSEED_DEVICE void note(Route route, bool taken = true) {
  if (is_last_thread() && taken)
    shared().routes.taken[route] = true;
}

} // namespace rowseed::cuda
