// Turns torch tensors into checked pointers and sends an op to its device. Nothing here links libtorch.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <initializer_list>
#include <memory>
#include <stdexcept>
#include <tuple>

#include "bindings/dlpack.h"
#include "layouts.h"
#include "ops.h"

namespace calkit {

namespace py = pybind11;
using Tensor = py::handle;
using Shape = std::initializer_list<int64_t>;
using LaunchTuple = std::tuple<int, uintptr_t, int>;
using ActivationTuple = std::tuple<bool, uint32_t, uint32_t, float>;
constexpr int64_t kAny = -1;

enum class InstructionSet { generic, avx2, avx512, emulated };
extern InstructionSet instruction_set;

inline void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

void find_torch();
int64_t size_of(Tensor tensor, int axis);

// A sparse matrix whose arrays were checked once. It keeps them alive.
struct CsrHandle {
  Csr csr;
  int device;
  py::object arrays;
  std::unique_ptr<Layouts> layouts;
};

class Call {
 public:
  explicit Call(const LaunchTuple& launch);

  // Each of these refuses a tensor of another dtype, shape, layout or device.
  Matrix matrix(Tensor tensor, int64_t rows = kAny, int64_t columns = kAny) const;
  float* floats(Tensor tensor, Shape shape) const { return static_cast<float*>(array(tensor, dlpack::kFloat32, shape)); }
  int32_t* ints(Tensor tensor, Shape shape) const { return static_cast<int32_t*>(array(tensor, dlpack::kInt32, shape)); }
  int64_t* longs(Tensor tensor, Shape shape) const { return static_cast<int64_t*>(array(tensor, dlpack::kInt64, shape)); }
  float* optional_floats(Tensor tensor, Shape shape) const { return tensor.is_none() ? nullptr : floats(tensor, shape); }
  const Csr& csr(const CsrHandle& handle) const;

  template <class Op>
  void run_on_cpu(const Op& op) const {
    require(launch_.device < 0, "this kernel is not built for CUDA");
    const py::gil_scoped_release unlocked;
#ifdef CALKIT_X86
    if (instruction_set == InstructionSet::avx512) return avx512::run(op, launch_);
    if (instruction_set == InstructionSet::avx2) return avx2::run(op, launch_);
#endif
    generic::run(op, launch_);
  }

  template <class Op>
  void run(const Op& op) const {
#ifdef CALKIT_CUDA
    if (launch_.device >= 0) return on_device([&](const Launch& launch) { cuda::run(op, launch); });
#endif
#ifdef CALKIT_EMULATE_CUDA
    if (launch_.device < 0 && instruction_set == InstructionSet::emulated)
      return on_device([&](const Launch& launch) { emulated::run(op, launch); });
#endif
    run_on_cpu(op);
  }

  // Calls body with the device made current, and with scratch space to be had.
  void on_device(const std::function<void(const Launch&)>& body) const;

 private:
  dlpack::View checked(Tensor tensor, dlpack::Type type, Shape shape) const;
  void* array(Tensor tensor, dlpack::Type type, Shape shape) const;

  Launch launch_;
};

void bind_products(py::module_& module);
void bind_mixture(py::module_& module);
void bind_attention(py::module_& module);
void bind_scores(py::module_& module);
void bind_pairs(py::module_& module);

}  // namespace calkit
