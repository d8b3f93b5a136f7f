// A team owns one strip of one row.
#include "cuda/quads.h"

namespace calkit::CALKIT_ISA {
namespace {

template <bool Aligned>
struct ActivateRows {
  Activate op;
  Strips strips;

  // A row's strips go to neighbouring warps, so that memory is read in order.
  CALKIT_DEVICE void operator()(int64_t item, int) const {
    const int64_t row = item / strips.count * strips.teams() + strips.team();
    if (row >= op.in.rows) return;
    const Columns<Aligned> columns(strips, item % strips.count);
    Quad value = columns.load(op.in.row(row));
    if (op.bias) value = add_scaled(value, 1.f, columns.load(op.bias));
    const Quad at = op.at.data ? columns.load(op.at.row(row)) : value;
    columns.store(op.out.row(row), columns.activate(op.activation, value, at, uint32_t(row * op.in.columns)));
  }
};

}  // namespace

template <>
void run(const Activate& op, const Launch& launch) {
  const Strips strips(op.in.columns);
  with_alignment(op.in.columns, {op.in, op.at, op.out, Matrix{const_cast<float*>(op.bias)}}, [&](auto aligned) {
    const int64_t items = ceil_div(op.in.rows, strips.teams()) * strips.count;
    for_warps(ActivateRows<decltype(aligned)::value>{op, strips}, items, 1, launch);
  });
}

}  // namespace calkit::CALKIT_ISA
