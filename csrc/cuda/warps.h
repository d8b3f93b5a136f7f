// Every kernel is a task that one warp runs. Warps never wait for one another and use no atomics.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "ops.h"

#define CALKIT_DEVICE __device__ __forceinline__
#ifdef __CUDACC__
#define CALKIT_UNROLL _Pragma("unroll")
#else
#define CALKIT_UNROLL
#endif

namespace calkit::CALKIT_ISA {

constexpr int kWarpBits = 5, kWarp = 1 << kWarpBits, kMostWarps = 4;
constexpr unsigned kAllLanes = 0xFFFFFFFFu;

CALKIT_INLINE int64_t ceil_div(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
CALKIT_INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
CALKIT_DEVICE int lane() { return threadIdx.x; }

// The sum over the lanes whose numbers are equal modulo `period`, a power of two.
CALKIT_DEVICE float warp_sum(float value, int period = 1) {
  for (int distance = kWarp / 2; distance >= period; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

// Asking for 5 resident blocks allows 96 registers. Left to itself, nvcc spills a few to reach a rounder number.
template <class Task>
__global__ void __launch_bounds__(kWarp * kMostWarps, 5) run_warps(const Task task, int64_t items, int first_layer) {
  const int64_t item = int64_t(blockIdx.x) * blockDim.y + threadIdx.y;
  if (item < items) task(item, first_layer + int(blockIdx.y));
}

// Runs task(item, layer) on a warp each. A GPU takes up the layers in turn, so a layer has the cache to itself.
template <class Task>
void for_warps(const Task& task, int64_t items, int64_t layers, const Launch& launch, int warps = kMostWarps) {
  constexpr int64_t kMostLayers = 65535, kLimit = INT32_MAX;
  if (ceil_div(items, warps) > kLimit || layers > kLimit) throw std::length_error("too large for a CUDA grid");
  for (int64_t first = 0; first < layers && items > 0; first += kMostLayers) {
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(ceil_div(items, warps), least(layers - first, kMostLayers));
    config.blockDim = dim3(kWarp, warps);
    config.stream = reinterpret_cast<cudaStream_t>(launch.stream);
    if (const cudaError_t error = cudaLaunchKernelEx(&config, run_warps<Task>, task, items, int(first)))
      throw std::runtime_error(std::string("a CUDA kernel did not start: ") + cudaGetErrorString(error));
  }
}

template <class Task>
struct EachThread {
  Task task;
  int64_t items;

  CALKIT_DEVICE void operator()(int64_t warp, int) const {
    if (const int64_t item = warp * kWarp + lane(); item < items) task(item);
  }
};

// Runs task(item) on a thread each.
template <class Task>
void for_threads(const Task& task, int64_t items, const Launch& launch) {
  for_warps(EachThread<Task>{task, items}, ceil_div(items, kWarp), 1, launch);
}

// A warp adds up one row of `partials`, [sums, parts], always in the same order.
struct AddUp {
  const float* partials;
  int64_t parts;
  float* sums;

  CALKIT_DEVICE void operator()(int64_t index, int) const {
    float sum = 0.f;
    for (int64_t part = lane(); part < parts; part += kWarp) sum += partials[index * parts + part];
    sum = warp_sum(sum);
    if (lane() == 0) sums[index] = sum;
  }
};

template <class Value>
Value* scratch(const Launch& launch, int64_t count) {
  return count ? static_cast<Value*>(launch.allocate(count * sizeof(Value))) : nullptr;
}

}  // namespace calkit::CALKIT_ISA
