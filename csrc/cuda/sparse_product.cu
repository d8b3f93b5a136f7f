// A warp owns a strip of one row of the product, or of one piece of a hub.
#include "cuda/row_sums.h"

namespace calkit::CALKIT_ISA {
namespace {

struct Product {
  static constexpr bool kActivated = false;
  Csr matrix;
  Matrix in, out;
  bool accumulate;

  CALKIT_DEVICE bool wants(int64_t, int) const { return true; }

  CALKIT_DEVICE Term term(int64_t entry, int) const {
    const int64_t column = matrix.indices[entry];
    return {in.row(column), matrix.entry_factor(entry, column)};
  }

  template <class Columns>
  CALKIT_DEVICE void store(int64_t row, int, const Columns& columns, const Quad& sum) const {
    const Quad before = accumulate ? columns.load(out.row(row)) : Quad{};
    columns.store(out.row(row), add_scaled(before, matrix.row_factor(row), sum));
  }
};

Matrix from_column(const Matrix& matrix, int64_t column) {
  return {matrix.rows ? matrix.data + column : nullptr, matrix.rows, matrix.columns - column, matrix.stride};
}

}  // namespace

template <>
void run(const SparseProduct& op, const Launch& launch) {
  for (const Segment& segment : op.segments) {
    const Matrix in = from_column(op.in, segment.from), out = from_column(op.out, segment.to);
    sum_rows(Product{op.matrix, in, out, op.accumulate}, op.matrix, 1, segment.width, {in, out}, launch);
  }
}

}  // namespace calkit::CALKIT_ISA
