// All that the kernel asks of a GPU and of the CUDA runtime. No other file has an intrinsic or a line of PTX.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "call.h"

#define ROWSEED_DEVICE __device__ __forceinline__
// A step with several callers. One copy keeps the kernel small, and quick to compile.
#define ROWSEED_STEP static __device__ __noinline__
#define ROWSEED_ROLLED _Pragma("unroll 1")
#define ROWSEED_KERNEL(name, Given)                                                                                    \
  __global__ void __launch_bounds__(kThreads, 2) name(const __grid_constant__ Given call)

namespace rowseed::cuda {

// The most CTAs along a grid's x. ptxas finds a cluster's index by multiplying its CTA's by a float32 reciprocal, which
// is exact only for small numbers: from 2^24 on, odd requests would be skipped.
constexpr int64_t kMaxGrid = 1 << 22;

ROWSEED_DEVICE uint32_t thread_index() { return threadIdx.x; }
// A team lies along the grid's x, and a cluster's width along its y.
ROWSEED_DEVICE uint32_t cluster_width() { return gridDim.y; }
ROWSEED_DEVICE uint32_t width_rank() { return blockIdx.y; }
ROWSEED_DEVICE uint32_t grid_column() { return blockIdx.x; }

ROWSEED_DEVICE char *shared_memory() {
  extern __shared__ __align__(16) char memory[];
  return memory;
}

ROWSEED_DEVICE void warp_barrier() { __syncwarp(); }
ROWSEED_DEVICE void cta_barrier() { __syncthreads(); }
// A CTA barrier that also counts the threads that pass true.
ROWSEED_DEVICE uint32_t cta_count(bool flag) { return __syncthreads_count(flag); }

#if __CUDA_ARCH__ >= 900
ROWSEED_DEVICE uint32_t team_size() { return __clusterDim().x; }

ROWSEED_DEVICE void cluster_barrier() {
  __cluster_barrier_arrive();
  __cluster_barrier_wait();
}

// A CTA's shared memory exists only once it has started. These are the halves of a barrier that orders no memory.
ROWSEED_DEVICE void announce_start() { asm volatile("barrier.cluster.arrive.relaxed.aligned;"); }
ROWSEED_DEVICE void await_start() { __cluster_barrier_wait(); }

// What a CTA of the cluster has at the same place in its shared memory.
template <class T> ROWSEED_DEVICE T &peer(T &own, uint32_t rank) {
  return *static_cast<T *>(__cluster_map_shared_rank(&own, rank));
}
#else
ROWSEED_DEVICE uint32_t team_size() { return 1; }
ROWSEED_DEVICE void cluster_barrier() { __syncthreads(); }
ROWSEED_DEVICE void announce_start() {}
ROWSEED_DEVICE void await_start() {}
template <class T> ROWSEED_DEVICE T &peer(T &own, uint32_t) { return own; }
#endif

ROWSEED_DEVICE uint32_t team_rank() { return blockIdx.x & (team_size() - 1); }
ROWSEED_DEVICE void team_barrier() { team_size() == 1 ? cta_barrier() : cluster_barrier(); }

// All 32 lanes call these together.
ROWSEED_DEVICE uint32_t shuffle(uint32_t value, uint32_t lane) { return __shfl_sync(~0u, value, lane); }
ROWSEED_DEVICE uint32_t shuffle_up(uint32_t value, uint32_t lanes) { return __shfl_up_sync(~0u, value, lanes); }
template <class T> ROWSEED_DEVICE T exchange(T value, uint32_t distance) {
  return __shfl_xor_sync(~0u, value, distance);
}
ROWSEED_DEVICE uint32_t ballot(bool flag) { return __ballot_sync(~0u, flag); }
ROWSEED_DEVICE uint32_t warp_add(uint32_t value) { return __reduce_add_sync(~0u, value); }
ROWSEED_DEVICE uint32_t warp_max(uint32_t value) { return __reduce_max_sync(~0u, value); }

ROWSEED_DEVICE uint32_t shared_add(uint32_t &counter, uint32_t amount) { return atomicAdd(&counter, amount); }
ROWSEED_DEVICE uint32_t shared_or(uint32_t &word, uint32_t bits) { return atomicOr(&word, bits); }
ROWSEED_DEVICE uint32_t shared_max(uint32_t &word, uint32_t value) { return atomicMax(&word, value); }

template <class T> ROWSEED_DEVICE T load_global(const char *address) {
  return __ldg(reinterpret_cast<const T *>(address));
}

// 16 bytes, aligned.
ROWSEED_DEVICE void load_wide(const char *address, uint32_t *words) {
  const uint4 loaded = load_global<uint4>(address);
  words[0] = loaded.x, words[1] = loaded.y, words[2] = loaded.z, words[3] = loaded.w;
}

ROWSEED_DEVICE void prefetch(const void *address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

ROWSEED_DEVICE uint32_t count_bits(uint32_t bits) { return __popc(bits); }
ROWSEED_DEVICE uint32_t lowest_bit(uint32_t bits) { return __ffs(bits) - 1; }

// A word with its lowest `count` bits set, which is all of them from 32 on.
ROWSEED_DEVICE uint32_t low_bits(uint32_t count) {
  uint32_t high;
  asm("shl.b32 %0, -1, %1;" : "=r"(high) : "r"(count));
  return ~high;
}

// Unlike C++'s, it gives 0 from 64 bits on.
ROWSEED_DEVICE uint64_t shift_right(uint64_t value, uint32_t bits) {
  asm("shr.u64 %0, %0, %1;" : "+l"(value) : "r"(bits));
  return value;
}

ROWSEED_DEVICE float widen_float16(uint32_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(uint16_t(bits)));
  return value;
}

// The larger of each half of two pairs of 16-bit floats. A NaN loses to any number.
template <Dtype kDtype> ROWSEED_DEVICE uint32_t larger_halves(uint32_t a, uint32_t b) {
  uint32_t larger;
  if constexpr (kDtype == kBfloat16)
    asm("max.bf16x2 %0, %1, %2;" : "=r"(larger) : "r"(a), "r"(b));
  else
    asm("max.f16x2 %0, %1, %2;" : "=r"(larger) : "r"(a), "r"(b));
  return larger;
}

ROWSEED_DEVICE uint32_t smaller_bfloat16_halves(uint32_t a, uint32_t b) {
  uint32_t smaller;
  asm("min.bf16x2 %0, %1, %2;" : "=r"(smaller) : "r"(a), "r"(b));
  return smaller;
}

// Within 2 units in the last place.
ROWSEED_DEVICE float rough_exp2(float exponent) {
  float value;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(exponent));
  return value;
}

inline void check(cudaError_t status) {
  if (status != cudaSuccess)
    throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

inline uint32_t processor_shared_bytes() {
  int device, bytes;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerMultiprocessor, device));
  return bytes;
}

// A launch's configuration, with the attribute that it points to.
struct Configuration : cudaLaunchConfig_t {
  cudaLaunchAttribute cluster = {};

  Configuration(const Configuration &) = delete;
  Configuration(uint32_t clusters, Shape shape, size_t shared_bytes, void *on_stream) : cudaLaunchConfig_t{} {
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {shape.team, shape.width, 1};
    gridDim = dim3(clusters * shape.team, shape.width);
    blockDim = dim3(kThreads);
    dynamicSmemBytes = shared_bytes;
    stream = cudaStream_t(on_stream);
    attrs = &cluster;
    numAttrs = shape.team * shape.width > 1;
  }
};

// Readies a kernel on the current device, and returns the largest cluster that it can have there. A slice of a GPU
// under MIG may have too few processors for the largest.
template <class Given> uint32_t prepare_kernel(void (*kernel)(Given), size_t shared_bytes) {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel));
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, int(shared_bytes)));
  for (uint32_t size = attributes.ptxVersion >= 90 ? kMaxCluster : 1; size > 1; size /= 2) {
    const Configuration configuration(1, {size, 1}, shared_bytes, nullptr);
    int fitting = 0;
    if (cudaOccupancyMaxActiveClusters(&fitting, kernel, &configuration) != cudaSuccess)
      cudaGetLastError(); // a refusal of this size is an answer, and must not be left for a later call to find
    else if (fitting > 0)
      return size;
  }
  return 1;
}

template <class Given> void launch(void (*kernel)(Given), Given call, Shape shape, size_t shared_bytes, void *stream) {
  const int64_t requests = call.batch.requests, most = kMaxGrid / shape.team;
  for (call.first_request = 0; call.first_request < requests; call.first_request += most) {
    const Configuration configuration(uint32_t(lesser(requests - call.first_request, most)), shape, shared_bytes,
                                      stream);
    check(cudaLaunchKernelEx(&configuration, kernel, call));
  }
}

} // namespace rowseed::cuda
