// First a warp sums one expert's hidden states for one row that chose it. Each expert is a layer of the grid,
// so the cache holds one expert's states at a time. Then a thread projects and mixes one output of one row.
#include "cuda/row_sums.h"

namespace calkit::CALKIT_ISA {
namespace {

struct ChosenSums : GatedAggregate {
  static constexpr bool kActivated = true;

  CALKIT_DEVICE bool wants(int64_t row, int wanted) const {
    bool chosen = false;
    for (int64_t slot = row * k; slot < (row + 1) * k; ++slot) chosen |= expert(slot) == wanted;
    return chosen;
  }

  CALKIT_DEVICE Term term(int64_t entry, int wanted) const {
    const int64_t source = matrix.indices[entry], start = wanted * width;
    return {hidden.row(source) + start, matrix.entry_factor(entry, source), uint32_t(source * hidden.columns + start)};
  }

  template <class Columns>
  CALKIT_DEVICE void store(int64_t row, int wanted, const Columns& columns, const Quad& sum) const {
    for (int64_t slot = row * k; slot < (row + 1) * k; ++slot)
      if (expert(slot) == wanted) columns.store(sums + slot * width, add_scaled({}, matrix.row_factor(row), sum));
  }
};

struct Mix : GatedAggregate {
  CALKIT_DEVICE void operator()(int64_t item) const {
    const int64_t row = item / outputs, output = item % outputs;
    float mixed = 0.f;
    for (int64_t slot = row * k; slot < (row + 1) * k; ++slot) {
      const int64_t chosen = expert(slot);
      if (chosen < 0) continue;
      float projected = bias[chosen * outputs + output];
      for (int64_t level = 0; level < width; ++level)
        projected += sums[slot * width + level] * weight[(chosen * width + level) * outputs + output];
      mixed += gates[slot] * projected;
    }
    out.row(row)[output] = mixed;
  }
};

}  // namespace

template <>
void run(const GatedAggregate& given, const Launch& launch) {
  GatedAggregate op = given;
  if (!op.sums) op.sums = scratch<float>(launch, op.rows * op.k * op.width);
  sum_rows(ChosenSums{op}, op.matrix, op.count, op.width, {op.hidden, Matrix{op.sums}}, launch);
  for_threads(Mix{op}, op.rows * op.outputs, launch);
}

}  // namespace calkit::CALKIT_ISA
