// Checks what pruning relies on, over whole domains. Prints each check's name, its cases and its violations.
#include <cinttypes>
#include <cstdio>
#include <cstdlib>

#include "cpu/estimate.h"
#include "cpu/race.h"

using namespace rowseed;
using namespace rowseed::cpu;

static uint64_t stride; // the argument: 1 takes every case

template <class Violations> static void check(const char *name, uint64_t count, uint64_t step, Violations violations) {
  uint64_t found = 0;
  for (uint64_t i = 0; i < count; i += step * stride)
    found += violations(uint32_t(i));
  printf("%s: %" PRIu64 " %" PRIu64 "\n", name, count / stride, found);
}

static Uints counting_from(uint32_t first) {
  return by_lane<Uints>([](uint32_t i) { return i; }) + first;
}

int main(int, char **arguments) {
  stride = strtoull(arguments[1], nullptr, 10);
  constexpr uint64_t kWords = uint64_t(1) << 32, kOne = uint64_t(1) << 62;

  // The low bit of a word is set before use, so an even word and the next have one noise.
  // As depth never rises, noise(first, later) is at most both noise(first, 0) and noise(0, later).
  check("noise bounds", kWords, 2, [](uint32_t word) {
    const uint64_t drawn = exponential(word);
    const uint32_t bound = std::min(noise_bound(word), noise_bound(word + 1));
    return (noise(drawn, 0) > bound) + (noise(0, drawn) > bound - kLaterDrop) + (noise_bound(word) > kMaxNoise);
  });
  // A race starts from a best score of at most one bit.
  check("least noise", 1, 1, [](uint32_t) { return noise(exponential(0), exponential(0)) < 11 * kUnitsPerBit; });

  // Within an octave, depth depends on 31 bits of its argument. The last step leads into the next octave.
  uint64_t previous = 0;
  check("depth never rises", kWords / 2 + 1, 1, [&](uint32_t t) {
    const uint64_t before = std::exchange(previous, depth(kOne - (uint64_t(t) << 30)));
    return previous < before;
  });

  previous = uint64_t(1) << 40;
  check("weight never rises", kMaxGap + 1, 1, [&](uint32_t gap) {
    const uint64_t before = std::exchange(previous, weight(gap));
    return (previous > before) + (gap > 40 * kUnitsPerBit && previous);
  });

  // At a scale of 1, a logit's gap is its negative. Every gap is such a float.
  check("weights in vectors", kMaxGap + kUnitsPerBit, kLanes, [](uint32_t first) {
    const Softmax softmax{0, 1};
    const Floats logits = -Lanes<Uints>::to_real(counting_from(first));
    const auto alone = weights_of<1>(softmax, &logits);
    const auto both = weights_of<1, true>(softmax, &logits);
    int wrong = 0;
    for (int i = 0; i < kLanes; ++i) {
      const uint32_t gap = softmax.gap(logits[i]);
      wrong += alone[i % 2][i / 2] != weight(gap) || both[i % 2][i / 2] != weight(gap);
      wrong += both[2 + i % 2][i / 2] != moment(gap);
    }
    return wrong;
  });

  check("rough weight", kMaxGap + 1, kLanes, [](uint32_t first) {
    const Uints gaps = lesser(counting_from(first), every<Uints>(kMaxGap));
    const Floats rough = rough_weight(gaps);
    int outside = 0;
    for (int i = 0; i < kLanes; ++i) {
      const double exact = double(weight(gaps[i]));
      outside += exact < rough[i] * kLeastPerRough - 1 || exact > rough[i] * kMostPerRough;
      const double bits = gaps[i] / double(kUnitsPerBit), exact_moment = double(moment(gaps[i]));
      outside += exact_moment < rough[i] * kLeastPerRough * bits - 49;
      outside += exact_moment > rough[i] * kMostPerRough * bits + 49;
    }
    return outside;
  });

  // Every product of a logit and the scale, under first tokens at which the subtraction rounds in different ways.
  for (const float top : {0.0f, 0.75f, -33.5f, 8388607.5f, 1e9f, -3e9f, 4e18f}) {
    check("height bound", kWords, kLanes, [&](uint32_t first) {
      // Further down the bound is a constant, which holds there if it does here.
      const float near = bit_cast<float>(first), far = bit_cast<float>(first + kLanes - 1);
      if (!(std::min(near, far) <= top && std::max(near, far) >= top - 0x1p31f))
        return 0;
      const Floats products =
          lesser(greater(Floats(counting_from(first)), every<Floats>(-kHeightLimit)), every<Floats>(top));
      using Wide = int64_t __attribute__((vector_size(8 * kLanes)));
      const Wide drops = __builtin_convertvector(products, Wide) - height(top, 1);
      const Wide margins = __builtin_convertvector(height_bound(products, top, 1), Wide) - drops;
      return kLanes - __builtin_popcount(at_least(__builtin_convertvector(margins >> 63, Ints), Ints{}));
    });
  }
}
