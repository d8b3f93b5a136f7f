// Runs one warp at a time, each lane on a fiber that goes on until it meets the others or ends. This file is
// built without sanitizers, which do not follow a change of stacks.
#include <ucontext.h>

#include "cuda_runtime.h"

namespace emulation {
namespace {

constexpr unsigned kLanes = 32;
constexpr cudaError_t kBadLaunch = 1, kDiverged = 2;

struct Lane {
  void* resume[5];
  Meeting waits_at;
  alignas(64) char stack[1 << 17];
};

Lane lanes[kLanes];
void* scheduler[5];
uint32_t brought[kLanes], exchanged[kLanes], votes;
bool partial_mask;
const std::function<void()>* current_kernel;

// GCC's own jumps, unlike swapcontext, make no system call.
[[gnu::noinline]] void jump(void** to) { __builtin_longjmp(to, 1); }
[[gnu::noinline]] void switch_fiber(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

void serve() {
  for (Lane& lane = lanes[threadIdx.x];; (*current_kernel)()) {
    lane.waits_at = Meeting::none;
    switch_fiber(lane.resume, scheduler);
  }
}

[[gnu::noinline]] void start_fiber(Lane& lane) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {lane.stack, 0, sizeof lane.stack};
  makecontext(&context, serve, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

// The lanes' order changes from warp to warp, so that a missing barrier shows whichever lane reads.
bool run_warp(bool backwards) {
  do {
    for (unsigned step = 0; step < kLanes; ++step) {
      threadIdx.x = backwards ? kLanes - 1 - step : step;
      switch_fiber(scheduler, lanes[threadIdx.x].resume);
    }
    votes = 0;
    for (unsigned lane = 0; lane < kLanes; ++lane) {
      if (lanes[lane].waits_at != lanes[0].waits_at || partial_mask) return false;
      votes |= ((exchanged[lane] = brought[lane]) & 1) << lane;
    }
  } while (lanes[0].waits_at != Meeting::none);
  return true;
}

}  // namespace

const uint32_t* meet(Meeting kind, unsigned mask, uint32_t word) {
  partial_mask |= mask != ~0u;
  brought[threadIdx.x] = word;
  lanes[threadIdx.x].waits_at = kind;
  switch_fiber(lanes[threadIdx.x].resume, scheduler);
  return exchanged;
}

cudaError_t launch(const cudaLaunchConfig_t& config, const std::function<void()>& kernel) {
  const dim3 grid = config.gridDim;
  blockDim = config.blockDim;
  if (!grid.x || grid.x > INT32_MAX || !grid.y || grid.y > 65535 || blockDim.x != kLanes) return kBadLaunch;
  current_kernel = &kernel;
  partial_mask = false;
  for (threadIdx.x = 0; threadIdx.x < kLanes; ++threadIdx.x) start_fiber(lanes[threadIdx.x]);
  for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y)
    for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x)
      for (threadIdx.y = 0; threadIdx.y < blockDim.y; ++threadIdx.y)
        if (!run_warp((blockIdx.x + threadIdx.y) % 2)) return kDiverged;
  return 0;
}

}  // namespace emulation

unsigned __ballot_sync(unsigned mask, bool vote) {
  emulation::meet(emulation::Meeting::ballot, mask, vote);
  return emulation::votes;
}

const char* cudaGetErrorString(cudaError_t error) {
  return error == emulation::kDiverged ? "the lanes of a warp diverged" : "invalid launch configuration";
}
