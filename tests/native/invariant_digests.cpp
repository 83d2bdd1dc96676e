// Prints a digest of each batch-invariant kernel's outputs on fixed inputs, so that builds can be compared without
// torch.
#include <cstdio>
#include <deque>

#include "invariant/attention.h"
#include "invariant/linear.h"

using namespace rowseed;
using namespace rowseed::invariant;

namespace {

uint32_t draw() {
  static uint64_t state = 1;
  return (state = state * 6364136223846793005u + 1442695040888963407u) >> 32;
}

// Contiguous, with sizes from 1/16 to 4 and either sign. As a mask, a third of it is false.
Tensor filled(Dtype dtype, int64_t a, int64_t b, int64_t c, int64_t d, bool is_mask = false) {
  static std::deque<std::vector<char>> kept;
  const int64_t bytes = is_mask ? 1 : bytes_of(dtype), count = a * b * c * d;
  char *data = kept.emplace_back(count * bytes).data();
  for (int64_t i = 0; i < count; ++i) {
    const uint32_t word = draw(), sign = word & 1, single = sign << 31 | ((123u << 23) + word / 2 % (6u << 23));
    const uint32_t half = dtype == kBfloat16 ? single >> 16 : sign << 15 | ((11u << 10) + word / 2 % (6u << 10));
    const uint32_t bits = is_mask ? word % 3 > 0 : dtype == kFloat32 ? single : half;
    memcpy(data + i * bytes, &bits, bytes);
  }
  return {data, dtype, {a, b, c, d}, {b * c * d * bytes, c * d * bytes, d * bytes, bytes}};
}

void print(const char *name, int64_t count, const std::function<void(float *)> &kernel) {
  std::vector<float> out(count);
  kernel(out.data());
  uint64_t digest = 0;
  for (float value : out)
    digest = (digest ^ (value == value ? bit_cast<uint32_t>(value) : 1)) * 1099511628211u; // NaNs differ by processor
  printf("%s %llx\n", name, (unsigned long long)digest);
}

} // namespace

int main() {
  for (Dtype dtype : {kFloat32, kBfloat16, kFloat16}) {
    for (int64_t rows : {1, 7, 19})
      for (int64_t depth : {37, 800}) {
        const Tensor x = filled(dtype, 1, 1, rows, depth), bias = filled(dtype, 1, 1, 1, 55);
        Tensor transposed = filled(dtype, 1, 1, depth, 55);
        std::swap(transposed.size[2], transposed.size[3]), std::swap(transposed.stride[2], transposed.stride[3]);
        for (const Tensor &weight : {filled(dtype, 1, 1, 55, depth), transposed})
          print("linear", rows * 55, [&](float *y) { linear(2, x, weight, bias, y); });
      }
    for (int64_t positions : {1, 23})
      for (float cap : {0.f, 2.f})
        print("attention", 2 * positions * 6 * 13, [&](float *y) {
          attention(2, {filled(dtype, 2, 6, positions, 10), filled(dtype, 2, 2, 41, 10), filled(dtype, 2, 2, 41, 13),
                        filled(dtype, 2, 1, positions, 41, true), 0.3f, cap, y});
        });
    const Tensor x = filled(dtype, 1, 1, 9, 77), gain = filled(dtype, 1, 1, 1, 77);
    print("mean", 9, [&](float *y) { mean(2, x, y); });
    for (bool centred : {false, true})
      print("norm", 9 * 77, [&](float *y) { norm(2, x, gain, gain, 1e-5, centred, y); });
    using namespace function;
    for (auto kernel :
         {elementwise<function::sin>, elementwise<function::cos>, elementwise<hyperbolic_tangent>, elementwise<rsqrt>,
          elementwise<sigmoid>, elementwise<silu>, elementwise<gelu>, elementwise<gelu_tanh>})
      print("elementwise", 9 * 77, [&](float *y) { kernel(2, x, y); });
  }
}
