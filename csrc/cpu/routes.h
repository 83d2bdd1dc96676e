// The paths that a row can take. A kernel returns those that its rows took, so that tests can show each is reached.
#pragma once

#include <cstdint>

namespace rowseed::cpu {

enum Route : uint32_t {
  kGreedy = 1 << 0,
  kRaceDirectly = 1 << 1,
  kRaceBestBlocks = 1 << 2,
  kRaceOtherBlocks = 1 << 3,
  kCandidatesAtOnce = 1 << 4,
  kSelectBySorting = 1 << 5,
  kSelectByHistogram = 1 << 6,
  kSelectAmongTies = 1 << 7,
  kCheckRank = 1 << 8,
  kCheckOnMaxima = 1 << 9,
  kCheckOnTotal = 1 << 10,
  kCheckOnEstimate = 1 << 11,
  kRaceAgain = 1 << 12,
  kOutOfTries = 1 << 13,
  kWeighByTable = 1 << 14,
  kEdited = 1 << 15,
  kNarrowed = 1 << 16,
  kEdgeByEstimate = 1 << 17,
  kEdgeByTotal = 1 << 18,
  kFloorByMaxima = 1 << 19,
  kFloorByEstimate = 1 << 20,
  kFloorUnsure = 1 << 21,
  kTemperatureByEstimate = 1 << 22,
  kTemperatureUnsure = 1 << 23,
  kTypicalByEstimate = 1 << 24,
  kTypicalUnsure = 1 << 25,
};

} // namespace rowseed::cpu
