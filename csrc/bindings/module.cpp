#include <map>
#include <string>

#include "bindings/call.h"

namespace calkit {
namespace {

std::map<std::string, InstructionSet> supported_instruction_sets() {
  std::map<std::string, InstructionSet> supported{{"generic", InstructionSet::generic}};
#ifdef CALKIT_X86
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) supported["avx2"] = InstructionSet::avx2;
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    supported["avx512"] = InstructionSet::avx512;
#endif
#ifdef CALKIT_EMULATE_CUDA
  supported["emulated"] = InstructionSet::emulated;
#endif
  return supported;
}

// calkit.Csr has checked the offsets' order and the indices' range, on whichever device they are.
CsrHandle make_csr(Tensor offsets, Tensor indices, Tensor values, Tensor row_scale, Tensor column_scale,
                   int64_t columns, const LaunchTuple& launch) {
  const Call call(launch);
  const int64_t rows = size_of(offsets, 0) - 1, entries = size_of(indices, 0);
  require(rows >= 0 && columns >= 0, "a sparse matrix has a negative size");
  auto layouts = std::make_unique<Layouts>();
  const Csr csr{call.longs(offsets, {rows + 1}),
                call.ints(indices, {entries}),
                call.optional_floats(values, {entries}),
                call.optional_floats(row_scale, {rows}),
                call.optional_floats(column_scale, {columns}),
                rows,
                columns,
                entries,
                layouts.get()};
  return {csr, std::get<0>(launch), py::make_tuple(offsets, indices, values, row_scale, column_scale), std::move(layouts)};
}

}  // namespace

InstructionSet instruction_set = InstructionSet::generic;

}  // namespace calkit

PYBIND11_MODULE(_native, module) {
  using namespace calkit;
  find_torch();
#ifdef CALKIT_CUDA
  module.attr("cuda_built") = true;
  module.def("cuda_obstacle", [](int device) {
    std::string obstacle;
    Call({device, 0, 1}).on_device([&](const Launch&) { obstacle = cuda::obstacle(); });
    return obstacle;
  });
#else
  module.attr("cuda_built") = false;
#endif
  module.def("instruction_sets", [] {
    py::list names;
    for (const auto& entry : supported_instruction_sets()) names.append(entry.first);
    return names;
  });
  module.def("use_instruction_set", [](const std::string& name) { instruction_set = supported_instruction_sets().at(name); });
  py::class_<CsrHandle>(module, "Csr").def(py::init(&make_csr)).def("forget_layouts", [](CsrHandle& handle) {
    handle.layouts = std::make_unique<Layouts>();
    handle.csr.layouts = handle.layouts.get();
  });
  bind_products(module);
  bind_mixture(module);
  bind_attention(module);
  bind_scores(module);
  bind_pairs(module);
}
