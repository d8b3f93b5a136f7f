// The gated aggregation's gradients. The hidden states' are sums over the transposed rows, and the weights' are
// sums over fixed ranges of rows that are then added up, so no two warps write to one place.
#include "cuda/row_sums.h"

namespace calkit::CALKIT_ISA {
namespace {

struct Backward : GatedAggregateBackward {
  int32_t* ranks;            // [count, rows]: the first of a row's k choices that is this expert, or -1
  float* transposed_weight;  // [count, outputs, width]

  // A row may choose an expert twice; its first slot then stands for all.
  CALKIT_DEVICE float share(int64_t row, int64_t wanted) const {
    float sum = 0.f;
    for (int64_t slot = row * k; slot < (row + 1) * k; ++slot) sum += expert(slot) == wanted ? gates[slot] : 0.f;
    return sum;
  }
};

// A thread owns an element of `ranks`, and one of `transposed_weight`.
struct Prepare : Backward {
  CALKIT_DEVICE void operator()(int64_t item) const {
    if (item < count * rows) {
      int32_t rank = k - 1, found = -1;
      for (; rank >= 0; --rank) found = expert(item % rows * k + rank) == item / rows ? rank : found;
      ranks[item] = found;
    }
    if (item < count * outputs * width) {
      const int64_t level = item % width, output = item / width % outputs, chosen = item / width / outputs;
      transposed_weight[item] = weight[(chosen * width + level) * outputs + output];
    }
  }
};

// A warp owns a slot: its gate's gradient, and that of its sums.
struct SlotGradients : Backward {
  CALKIT_DEVICE void operator()(int64_t slot, int) const {
    const int64_t row = slot / k, chosen = expert(slot);
    float grad_gate = 0.f;
    if (chosen >= 0) {
      const float factor = share(row, chosen) * (transposed.column_scale ? transposed.column_scale[row] : 1.f);
      for (int64_t level = lane(); level < width; level += kWarp) {
        float sum = 0.f;
        for (int64_t output = 0; output < outputs; ++output)
          sum += grad.row(row)[output] * transposed_weight[(chosen * outputs + output) * width + level];
        grad_gate += sum * sums[slot * width + level];
        grad_sums[slot * width + level] = factor * sum;
      }
      for (int64_t output = lane(); output < outputs; output += kWarp)
        grad_gate += grad.row(row)[output] * bias[chosen * outputs + output];
    }
    grad_gate = warp_sum(grad_gate);
    if (lane() == 0) grad_gates[slot] = grad_gate;
  }
};

// A warp owns, for one range of rows, a strip of one row of an expert's weight, or of its bias.
struct WeightGradients : Backward {
  Strips strips;
  int64_t parts;
  float *weight_partials, *bias_partials;  // the gradients' shapes, then [parts]

  CALKIT_DEVICE void operator()(int64_t item, int strip) const {
    const int64_t level = item % (width + 1), chosen = item / (width + 1) % count, part = item / (width + 1) / count;
    const Columns<false> columns(strips, strip);
    const auto term_at = [&](int64_t row) {
      const int32_t rank = ranks[chosen * rows + row];
      if (rank < 0) return Term{};
      return Term{grad.row(row), share(row, chosen) * (level < width ? sums[(row * k + rank) * width + level] : 1.f)};
    };
    const Quad sum = across_teams(gather(rows * part / parts, rows * (part + 1) / parts, strips, columns, term_at), strips);
    float* partials = level < width ? weight_partials + (chosen * width + level) * outputs * parts
                                    : bias_partials + chosen * outputs * parts;
    CALKIT_UNROLL
    for (int index = 0; index < 4; ++index)
      if (strips.team() == 0 && columns.has(index)) partials[columns[index] * parts + part] = sum.at[index];
  }
};

// A warp owns one expert's states of one source, and sums over the rows that read them and chose that expert.
struct HiddenGradients : Backward {
  static constexpr bool kActivated = false;

  CALKIT_DEVICE bool wants(int64_t, int) const { return true; }

  CALKIT_DEVICE Term term(int64_t entry, int chosen) const {
    const int64_t row = transposed.indices[entry];
    const int32_t rank = ranks[chosen * rows + row];
    if (rank < 0) return {};
    return {grad_sums + (row * k + rank) * width, transposed.values ? transposed.values[entry] : 1.f};
  }

  template <class Columns>
  CALKIT_DEVICE void store(int64_t source, int chosen, const Columns& columns, const Quad& sum) const {
    const int64_t start = chosen * width;
    const Quad states = activation.relu ? columns.load(hidden.row(source) + start) : Quad{};
    const Quad scaled = add_scaled({}, transposed.row_factor(source), sum);
    columns.store(grad_hidden.row(source) + start,
                  columns.activate(activation, scaled, states, uint32_t(source * hidden.columns + start)));
  }
};

void weight_gradients(const Backward& op, const Launch& launch) {
  constexpr int64_t kRowsPerPart = 256, kEnoughWarps = 1 << 15;
  const int64_t lines = op.count * (op.width + 1), biases = op.count * op.outputs, weights = biases * op.width;
  const int64_t parts = least(op.rows / kRowsPerPart, kEnoughWarps / (lines + 1)) + 1;
  float* partials = scratch<float>(launch, (weights + biases) * parts);
  const WeightGradients task{op, Strips(op.outputs), parts, partials, partials + weights * parts};
  for_warps(task, lines * parts, task.strips.count, launch);
  for_warps(AddUp{task.weight_partials, parts, op.grad_weight}, weights, 1, launch);
  for_warps(AddUp{task.bias_partials, parts, op.grad_bias}, biases, 1, launch);
}

}  // namespace

template <>
void run(const GatedAggregateBackward& given, const Launch& launch) {
  const int64_t ranks = given.count * given.rows, weights = given.count * given.width * given.outputs;
  const Backward op{given, scratch<int32_t>(launch, ranks), scratch<float>(launch, weights)};
  for_threads(Prepare{op}, std::max(ranks, weights), launch);
  for_warps(SlotGradients{op}, op.rows * op.k, 1, launch);
  weight_gradients(op, launch);
  sum_rows(HiddenGradients{op}, op.transposed, op.count, op.width, {op.hidden, op.grad_hidden, Matrix{op.grad_sums}}, launch);
}

}  // namespace calkit::CALKIT_ISA
