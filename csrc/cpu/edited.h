// The logits of one row that a request's edits have changed. A bit marks each such token, and its place among the new
// logits is the number of marks before it. So a lookup takes no search, and the work follows the number of edits.
#pragma once

#include <vector>

#include "block.h"

namespace rowseed::cpu {

struct EditedLogits {
  std::vector<uint32_t> marks, starts; // by block
  std::vector<uint32_t> ids;           // these two by place
  std::vector<float> logits;           // with room for a last vector

  // each_id(visit) calls visit(id) for every edited token, any number of times. The new logits are left unset.
  template <class EachId> void reset(int blocks, EachId each_id) {
    marks.assign(blocks, 0);
    each_id([&](uint32_t id) ROWSEED_LAMBDA { marks[id / kBlock] |= 1u << id % kBlock; });
    starts.resize(blocks);
    uint32_t count = 0;
    for (int block = 0; block < blocks; ++block) {
      starts[block] = count;
      count += __builtin_popcount(marks[block]);
    }
    ids.resize(count), logits.resize(count + kLanes);
    each_id([&](uint32_t id) ROWSEED_LAMBDA { ids[place(id)] = id; });
  }

  bool has(uint32_t id) const { return marks[id / kBlock] >> id % kBlock & 1; }
  uint32_t place(uint32_t id) const {
    return starts[id / kBlock] + __builtin_popcount(marks[id / kBlock] & ((1u << id % kBlock) - 1));
  }

  ROWSEED_INLINE void patch(int block, Logits &stored) const {
    const float *next = logits.data() + starts[block];
    for_each_bit(marks[block], [&](int i) ROWSEED_LAMBDA { stored.part[i / kLanes][i % kLanes] = *next++; });
  }
};

} // namespace rowseed::cpu
