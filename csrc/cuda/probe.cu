// Asks the driver for a kernel, which fails if the driver is too old or the GPU is none that was built for.
#include "cuda/warps.h"

namespace calkit::CALKIT_ISA {

const char* obstacle() {
  cudaFuncAttributes attributes;
  const cudaError_t error = cudaFuncGetAttributes(&attributes, run_warps<AddUp>);
  return error ? cudaGetErrorString(error) : "";
}

}  // namespace calkit::CALKIT_ISA
