#include "bindings/call.h"

namespace calkit {
namespace {

// calkit.ops has checked the range of the pairs, on whichever device they are.
void pair_sums(const CsrHandle& handle, Tensor heavy, Tensor light, Tensor scale, Tensor out_tensor,
               const LaunchTuple& launch) {
  const Call call(launch);
  const Csr& matrix = call.csr(handle);
  require(scale.is_none() || matrix.rows == matrix.columns, "paths need a square matrix");
  const Matrix out = call.matrix(out_tensor, kAny, scale.is_none() ? 1 : 4);
  call.run(PairSums{matrix, call.ints(heavy, {out.rows}), call.ints(light, {out.rows}),
                    call.optional_floats(scale, {matrix.columns}), out});
}

}  // namespace

void bind_pairs(py::module_& module) { module.def("pair_sums", &pair_sums); }

}  // namespace calkit
