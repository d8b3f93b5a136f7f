// A thread owns a range of rows.
#include "cpu/parallel.h"

namespace calkit::CALKIT_ISA {

template <>
void run(const Activate& shared, const Launch& launch) {
  const int64_t work = 2 * shared.in.rows * ceil_div(shared.in.columns, kLanes);
  for_ranges(shared.in.rows, parts_for(work), launch, [&](int64_t, int64_t begin, int64_t end) {
    const Activate op = shared;
    for (int64_t row = begin; row < end; ++row)
      for_vectors(op.in.columns, [&](int64_t column, int lanes) CALKIT_LAMBDA {
        const Vec value = load(op.in.row(row) + column, lanes) + (op.bias ? load(op.bias + column, lanes) : Vec{});
        const Vec at = op.at.data ? load(op.at.row(row) + column, lanes) : value;
        store(op.out.row(row) + column, op.activation.apply(value, at, count_from(row * op.in.columns + column)), lanes);
      });
  });
}

}  // namespace calkit::CALKIT_ISA
