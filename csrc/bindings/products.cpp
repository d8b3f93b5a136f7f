#include <array>

#include "bindings/call.h"

namespace calkit {
namespace {

using SegmentList = std::vector<std::array<int64_t, 3>>;
using TermList = std::vector<std::tuple<Tensor, Tensor, SegmentList>>;

std::vector<Segment> segments_of(const SegmentList& list, const Matrix& source, const Matrix& target) {
  std::vector<Segment> segments;
  for (const auto& [from, to, width] : list) {
    require(from >= 0 && to >= 0 && width >= 0 && width <= source.columns - from && width <= target.columns - to,
            "a segment reaches outside its matrix");
    segments.push_back({from, to, width});
  }
  return segments;
}

std::vector<DenseTerm> terms_of(const Call& call, const TermList& list, const Matrix& wide, bool backward) {
  std::vector<DenseTerm> terms;
  for (const auto& [left_tensor, right_tensor, segments] : list) {
    const Matrix left = call.matrix(left_tensor, wide.rows), right = call.matrix(right_tensor, left.columns);
    terms.push_back({left, right, backward ? segments_of(segments, wide, right) : segments_of(segments, right, wide)});
  }
  return terms;
}

void sparse_product(const CsrHandle& handle, Tensor in_tensor, Tensor out_tensor, const SegmentList& segments,
                    bool accumulate, const LaunchTuple& launch) {
  const Call call(launch);
  const Csr& matrix = call.csr(handle);
  const Matrix in = call.matrix(in_tensor, matrix.columns), out = call.matrix(out_tensor, matrix.rows);
  call.run(SparseProduct{matrix, in, out, segments_of(segments, in, out), accumulate});
}

void dense_sum(const TermList& terms, Tensor bias, Tensor out_tensor, const LaunchTuple& launch) {
  const Call call(launch);
  const Matrix out = call.matrix(out_tensor);
  call.run_on_cpu(DenseSum{terms_of(call, terms, out, false), call.optional_floats(bias, {out.columns}), out});
}

void dense_sum_backward(const TermList& terms, Tensor grad_bias, Tensor grad_tensor, const LaunchTuple& launch) {
  const Call call(launch);
  const Matrix grad = call.matrix(grad_tensor);
  call.run_on_cpu(
      DenseSumBackward{terms_of(call, terms, grad, true), call.optional_floats(grad_bias, {grad.columns}), grad});
}

void activate(Tensor in_tensor, Tensor bias, Tensor at, Tensor out, const ActivationTuple& activation,
              const LaunchTuple& launch) {
  const Call call(launch);
  const Matrix in = call.matrix(in_tensor);
  call.run(Activate{in, at.is_none() ? Matrix{} : call.matrix(at, in.rows, in.columns),
                    call.matrix(out, in.rows, in.columns), call.optional_floats(bias, {in.columns}),
                    std::make_from_tuple<Activation>(activation)});
}

}  // namespace

void bind_products(py::module_& module) {
  module.def("sparse_product", &sparse_product);
  module.def("dense_sum", &dense_sum);
  module.def("dense_sum_backward", &dense_sum_backward);
  module.def("activate", &activate);
}

}  // namespace calkit
