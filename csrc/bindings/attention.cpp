#include "bindings/call.h"

namespace calkit {
namespace {

// query, key, states, out, tangent, summary, product, dropout
using AttentionTuple = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, bool, ActivationTuple>;

AttentionOperands attention_operands(const Call& call, const AttentionTuple& tuple, int64_t rows, int64_t sources) {
  const auto& [query, key, states, out, tangent, summary, product, dropout] = tuple;
  const int64_t heads = size_of(query, 1), columns = size_of(states, 1);
  require(heads > 0 && columns > 0 && columns % heads == 0, "the states' columns do not divide into the heads");
  const bool saved = !tangent.is_none();
  return {call.matrix(query, rows, heads),
          call.matrix(key, sources, heads),
          call.matrix(states, sources, columns),
          call.matrix(out, rows, columns),
          saved ? call.matrix(tangent, rows, columns) : Matrix{},
          saved ? call.matrix(summary, rows, 3 * heads) : Matrix{},
          heads, columns / heads, product,
          std::make_from_tuple<Activation>(dropout)};
}

void edge_softmax(const CsrHandle& handle, const AttentionTuple& operands, const LaunchTuple& launch) {
  const Call call(launch);
  const Csr& matrix = call.csr(handle);
  call.run(EdgeSoftmax{attention_operands(call, operands, matrix.rows, matrix.columns), matrix});
}

void edge_softmax_backward(const CsrHandle& handle, const AttentionTuple& operands, Tensor grad, Tensor grad_query,
                           Tensor grad_key, Tensor grad_states, const LaunchTuple& launch) {
  const Call call(launch);
  const Csr& transposed = call.csr(handle);
  require(!std::get<4>(operands).is_none(), "the backward pass needs the forward pass's tangent");
  const AttentionOperands in = attention_operands(call, operands, transposed.columns, transposed.rows);
  const auto shaped = [&](Tensor tensor, const Matrix& like) { return call.matrix(tensor, like.rows, like.columns); };
  call.run(EdgeSoftmaxBackward{in, transposed, shaped(grad, in.out), shaped(grad_query, in.query),
                               shaped(grad_key, in.key), shaped(grad_states, in.states)});
}

void sampled_product(const CsrHandle& handle, Tensor left_tensor, Tensor right, Tensor out, const LaunchTuple& launch) {
  const Call call(launch);
  const Csr& matrix = call.csr(handle);
  const Matrix left = call.matrix(left_tensor, matrix.rows);
  call.run(SampledProduct{matrix, left, call.matrix(right, matrix.columns, left.columns), call.floats(out, {matrix.entries})});
}

}  // namespace

void bind_attention(py::module_& module) {
  module.def("edge_softmax", &edge_softmax);
  module.def("edge_softmax_backward", &edge_softmax_backward);
  module.def("sampled_product", &sampled_product);
}

}  // namespace calkit
