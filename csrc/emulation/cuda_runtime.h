// Stands in for CUDA's header, so that a C++ compiler builds csrc/cuda unchanged and tests run it on a CPU.
#pragma once

#include <bit>
#include <cstdint>
#include <functional>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

struct dim3 {
  unsigned x, y;
  dim3(unsigned x = 1, unsigned y = 1) : x(x), y(y) {}
};

struct alignas(16) float4 {
  float x, y, z, w;
};

using cudaError_t = int;
using cudaStream_t = void*;
struct cudaFuncAttributes {};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

inline dim3 blockIdx, blockDim, threadIdx;

namespace emulation {

enum class Meeting { none, barrier, ballot, shuffle };

// Waits until all 32 lanes have come to the same kind of meeting, and returns the words that they brought.
const uint32_t* meet(Meeting kind, unsigned mask, uint32_t word);
cudaError_t launch(const cudaLaunchConfig_t& config, const std::function<void()>& kernel);

}  // namespace emulation

inline int __popc(unsigned bits) { return std::popcount(bits); }
inline void __syncwarp() { emulation::meet(emulation::Meeting::barrier, ~0u, 0); }

inline float __shfl_xor_sync(unsigned mask, float value, int distance) {
  const uint32_t* words = emulation::meet(emulation::Meeting::shuffle, mask, std::bit_cast<uint32_t>(value));
  return std::bit_cast<float>(words[threadIdx.x ^ distance]);
}

unsigned __ballot_sync(unsigned mask, bool vote);

template <class Kernel, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, Kernel kernel, const Arguments&... arguments) {
  return emulation::launch(*config, [&] { kernel(arguments...); });
}

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel) { return 0; }
const char* cudaGetErrorString(cudaError_t error);
