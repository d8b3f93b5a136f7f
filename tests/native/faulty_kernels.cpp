// Kernels with planted faults, which the emulation must expose. Prints one word for each.
#include <cstdio>

#include "cuda_runtime.h"

// Each lane reads what the lane before it wrote to shared memory.
__global__ void pass_on(bool barrier, int* wrong) {
  __shared__ unsigned notes[32];
  notes[threadIdx.x] = blockIdx.x + 1;
  if (barrier) __syncwarp();
  if (threadIdx.x > 0 && notes[threadIdx.x - 1] != blockIdx.x + 1) ++*wrong;
}

__global__ void shuffle_among(unsigned lanes, int* wrong) {
  if (threadIdx.x < lanes && __shfl_xor_sync(~0u, threadIdx.x, 1) != (threadIdx.x ^ 1)) ++*wrong;
}

template <class Kernel, class Argument>
void report(Kernel kernel, Argument argument) {
  const cudaLaunchConfig_t config{dim3(2), dim3(32), nullptr};
  int wrong = 0;
  const cudaError_t error = cudaLaunchKernelEx(&config, kernel, argument, &wrong);
  std::puts(error ? "refused" : wrong ? "wrong" : "right");
}

int main() {
  report(pass_on, false);
  report(pass_on, true);
  report(shuffle_among, 16u);
  report(shuffle_among, 32u);
}
