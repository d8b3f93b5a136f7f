#include "bindings/call.h"

#include <memory>

namespace calkit {
namespace {

// Interned once and never freed: looking attributes up by C string would cost more than a small kernel.
struct Names {
  py::object torch = py::module_::import("torch");
  py::str shape{"shape"}, dtype{"dtype"}, stride{"stride"}, data_ptr{"data_ptr"};
  py::str is_cpu{"is_cpu"}, is_cuda{"is_cuda"}, get_device{"get_device"}, is_contiguous{"is_contiguous"};
};

const Names& names() {
  static const Names* const kept = new Names;
  return *kept;
}

}  // namespace

int64_t size_of(Tensor tensor, size_t axis) {
  const py::tuple shape = tensor.attr(names().shape);
  require(axis < shape.size(), "a tensor has too few dimensions");
  return shape[axis].cast<int64_t>();
}

Call::Call(const LaunchTuple& launch) : launch_{std::get<0>(launch), std::get<1>(launch), std::get<2>(launch), {}} {
  require(launch_.threads > 0, "the number of threads must be positive");
}

void Call::on_device(const std::function<void(const Launch&)>& body) const {
  // torch reuses freed memory only later in the current stream, so the kernels need not have ended by our return.
  std::vector<py::object> blocks;
  Launch launch = launch_;
  launch.allocate = [&](int64_t bytes) {
    const py::object device = launch.device < 0 ? py::cast("cpu") : names().torch.attr("device")("cuda", launch.device);
    blocks.push_back(names().torch.attr("empty")(bytes, py::arg("dtype") = names().torch.attr("uint8"), py::arg("device") = device));
    return reinterpret_cast<void*>(blocks.back().attr(names().data_ptr)().cast<uintptr_t>());
  };
  // torch's guard, unlike cudaSetDevice, opens no context on the device that it goes back to. It ignores -1.
  const auto leave = [](py::object* guard) { guard->attr("__exit__")(py::none(), py::none(), py::none()); };
  py::object guard = names().torch.attr("cuda").attr("device")(launch.device);
  guard.attr("__enter__")();
  const std::unique_ptr<py::object, decltype(leave)> entered(&guard);
  body(launch);
}

void* Call::address(Tensor tensor, const char* dtype, Shape shape) const {
  require(py::object(tensor.attr(names().dtype)).is(py::object(names().torch.attr(dtype))), "a tensor has the wrong dtype");
  const bool on_device = launch_.device < 0 ? tensor.attr(names().is_cpu).cast<bool>()
                                            : tensor.attr(names().is_cuda).cast<bool>() &&
                                                  tensor.attr(names().get_device)().cast<int>() == launch_.device;
  require(on_device, "a tensor is on the wrong device");
  const py::tuple actual = tensor.attr(names().shape);
  require(actual.size() == shape.size(), "a tensor has the wrong number of dimensions");
  size_t axis = 0;
  for (const int64_t size : shape) require(actual[axis++].cast<int64_t>() == size, "a tensor has the wrong shape");
  return reinterpret_cast<void*>(tensor.attr(names().data_ptr)().cast<uintptr_t>());
}

void* Call::array(Tensor tensor, const char* dtype, Shape shape) const {
  require(tensor.attr(names().is_contiguous)().cast<bool>(), "a tensor is not contiguous");
  return address(tensor, dtype, shape);
}

Matrix Call::matrix(Tensor tensor, int64_t rows, int64_t columns) const {
  if (rows == kAny) rows = size_of(tensor, 0);
  if (columns == kAny) columns = size_of(tensor, 1);
  float* data = static_cast<float*>(address(tensor, "float32", {rows, columns}));
  if (rows == 0 || columns == 0) return {data, rows, columns, 0};
  const auto [stride, step] = tensor.attr(names().stride)().cast<std::pair<int64_t, int64_t>>();
  require(step == 1 || columns == 1, "a matrix's rows are not contiguous");
  return {data, rows, columns, stride};
}

const Csr& Call::csr(const CsrHandle& handle) const {
  require(handle.device == launch_.device, "a sparse matrix is on the wrong device");
  return handle.csr;
}

}  // namespace calkit
