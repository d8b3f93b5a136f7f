// Forward, a thread owns a range of destination rows and reads only their chosen experts' hidden states.
// Backward, it owns source rows of the transposed matrix, so no two threads write to one place.
#include "cpu/parallel.h"
#include "cpu/strips.h"

namespace calkit::CALKIT_ISA {
namespace {

constexpr int kStripVectors = 4;
template <class Array>
constexpr int kLength = std::extent_v<std::remove_reference_t<Array>>;

// out[0:width] = scale * sum over [begin, end), where add(index, column, read, sums) adds one strip of a term.
template <class Add>
CALKIT_INLINE void sum_rows(int64_t begin, int64_t end, int64_t width, float scale, float* out, Add add) {
  for (int64_t column = 0; column < width; column += kStripVectors * kLanes)
    with_constant<kStripVectors>(ceil_div(width - column, kLanes), [&](auto vectors) CALKIT_LAMBDA {
      const int last_lanes = std::min<int64_t>(kLanes, width - column - (vectors - 1) * kLanes);
      const auto read = [&](const float* row, int vector) CALKIT_LAMBDA {
        const float* from = row + column + vector * kLanes;
        return vector == vectors - 1 ? load(from, last_lanes) : load(from);
      };
      Vec sums[vectors] = {};
      sum_over(begin, end, sums, [&](int64_t index, auto& to) CALKIT_LAMBDA { add(index, column, read, to); });
      CALKIT_UNROLL
      for (int vector = 0; vector < decltype(vectors)::value; ++vector)
        store(out + column + vector * kLanes, scale * sums[vector], vector == vectors - 1 ? last_lanes : kLanes);
    });
}

// out = vector @ matrix, for a contiguous [depth, width] matrix.
void project(const float* vector, const float* matrix, int64_t depth, int64_t width, float* out) {
  sum_rows(0, depth, width, 1.f, out, [&](int64_t level, int64_t, auto read, auto& to) CALKIT_LAMBDA {
    CALKIT_UNROLL
    for (int part = 0; part < kLength<decltype(to)>; ++part) to[part] += vector[level] * read(matrix + level * width, part);
  });
}

// Requests the first entries of a row; `gather` requests the rest as it goes.
void prefetch_row(const GatedAggregate& op, int64_t row) {
  const int64_t begin = op.matrix.offsets[row], end = std::min(op.matrix.offsets[row + 1], begin + kPrefetchDistance);
  for (int64_t slot = row * op.k; slot < (row + 1) * op.k; ++slot)
    if (const int64_t expert = op.expert(slot); expert >= 0)
      for (int64_t entry = begin; entry < end; ++entry)
        __builtin_prefetch(op.hidden.row(op.matrix.indices[entry]) + expert * op.width);
}

void gather(const GatedAggregate& op, int64_t row, int64_t expert, float* out) {
  const Csr matrix = op.matrix;
  const Matrix hidden = op.hidden;
  const Activation activation = op.activation;
  const int64_t start = expert * op.width, end = matrix.offsets[row + 1];
  sum_rows(matrix.offsets[row], end, op.width, matrix.row_factor(row), out,
           [&](int64_t entry, int64_t column, auto read, auto& to) CALKIT_LAMBDA {
             const int64_t source = matrix.indices[entry];
             const float* ahead = hidden.row(matrix.indices[std::min(entry + kPrefetchDistance, end - 1)]);
             const float factor = matrix.entry_factor(entry, source);
             CALKIT_UNROLL
             for (int part = 0; part < kLength<decltype(to)>; ++part) {
               const int64_t at = start + column + part * kLanes;
               if (part * kLanes % 16 == 0) __builtin_prefetch(ahead + at);
               const Vec value = read(hidden.row(source) + start, part);
               to[part] += factor * activation.apply(value, value, count_from(source * hidden.columns + at));
             }
           });
}

// The gradients of the gates and the sums of one slot, and its share of the weight's and the bias's.
void backward_slot(const GatedAggregateBackward& op, int64_t slot, int64_t expert, const float* transposed_weight,
                   float* partial) {
  const float *grad = op.grad.row(slot / op.k), *sums = op.sums + slot * op.width;
  const float gate = op.gates[slot];
  float* grad_sums = op.grad_sums + slot * op.width;
  project(grad, transposed_weight + expert * op.width * op.outputs, op.outputs, op.width, grad_sums);
  op.grad_gates[slot] = dot(sums, grad_sums, op.width) + dot(op.bias + expert * op.outputs, grad, op.outputs);
  for_vectors(op.width, [&](int64_t at, int lanes) CALKIT_LAMBDA {
    store(grad_sums + at, gate * load(grad_sums + at, lanes), lanes);
  });
  // A row of the partial result is one output's weights, then its bias.
  const int64_t stride = padded(op.width + 1);
  for (int64_t output = 0; output < op.outputs; ++output) {
    float* to = partial + (expert * op.outputs + output) * stride;
    const float factor = gate * grad[output];
    for_vectors(op.width, [&](int64_t at, int lanes) CALKIT_LAMBDA {
      store(to + at, load(to + at) + factor * load(sums + at, lanes));
    });
    to[op.width] += factor;
  }
}

void backward_slots(const GatedAggregateBackward& op, const Launch& launch) {
  const int64_t slots = op.rows * op.k, stride = padded(op.width + 1), floats = op.count * op.outputs * stride;
  const auto for_weights = [&](auto body) {
    for (int64_t expert = 0; expert < op.count; ++expert)
      for (int64_t level = 0; level < op.width; ++level)
        for (int64_t output = 0; output < op.outputs; ++output)
          body((expert * op.width + level) * op.outputs + output, expert * op.outputs + output, level);
  };
  const Scratch transposed_weight(op.count * op.width * op.outputs);
  for_weights([&](int64_t at, int64_t row, int64_t level) { transposed_weight.data()[row * op.width + level] = op.weight[at]; });
  const int64_t parts = parts_for_sum(slots * (op.outputs + 4) * ceil_div(op.width, kLanes) * 3, floats);
  const Scratch partials(parts * floats);
  for_ranges(slots, parts, launch, [&](int64_t part, int64_t begin, int64_t end) {
    for (int64_t slot = begin; slot < end; ++slot) {
      const int64_t expert = op.expert(slot);
      if (expert < 0) op.grad_gates[slot] = 0.f;
      else backward_slot(op, slot, expert, transposed_weight.data(), partials.data() + part * floats);
    }
  });
  add_up(partials.data(), parts, floats, launch);
  for_weights([&](int64_t at, int64_t row, int64_t level) { op.grad_weight[at] = partials.data()[row * stride + level]; });
  for (int64_t row = 0; row < op.count * op.outputs; ++row) op.grad_bias[row] = partials.data()[row * stride + op.width];
}

// `sums` is [count, padded width] and `touched` is [count]; both are zero before and after.
void backward_source(const GatedAggregateBackward& op, int64_t source, float* sums, float* touched) {
  const Csr matrix = op.transposed;
  const int64_t width = op.width, stride = padded(width), k = op.k;
  for (int64_t entry = matrix.offsets[source]; entry < matrix.offsets[source + 1]; ++entry) {
    const int64_t row = matrix.indices[entry];
    const int64_t ahead = matrix.indices[std::min(entry + kPrefetchDistance / 2, matrix.entries - 1)];
    __builtin_prefetch(op.experts + ahead * k);
    for (int64_t at = 0; at < k * width; at += 16) __builtin_prefetch(op.grad_sums + ahead * k * width + at);
    const float factor = matrix.entry_factor(entry, row);
    for (int64_t slot = row * k; slot < (row + 1) * k; ++slot) {
      const int64_t expert = op.expert(slot);
      if (expert < 0) continue;
      touched[expert] = 1.f;
      float* to = sums + expert * stride;
      const float* from = op.grad_sums + slot * width;
      for_vectors(width, [&](int64_t at, int lanes) CALKIT_LAMBDA { store(to + at, load(to + at) + factor * load(from + at, lanes)); });
    }
  }
  const float factor = matrix.row_factor(source);
  const Activation activation = op.activation;
  for (int64_t expert = 0; expert < op.count; ++expert) {
    // An expert that no neighbour chose has a zero gradient whatever its states are, so they stay unread.
    const float* states = touched[expert] ? op.hidden.row(source) + expert * width : sums + expert * stride;
    float* out = op.grad_hidden.row(source) + expert * width;
    for_vectors(width, [&](int64_t at, int lanes) CALKIT_LAMBDA {
      const Bits counter = count_from(source * op.hidden.columns + expert * width + at);
      store(out + at, activation.apply(factor * load(sums + expert * stride + at), load(states + at, lanes), counter), lanes);
      store(sums + expert * stride + at, Vec{});
    });
    touched[expert] = 0.f;
  }
}

}  // namespace

template <>
void run(const GatedAggregate& op, const Launch& launch) {
  for_row_ranges(op.matrix, 2 * op.k * ceil_div(op.width, kLanes), launch, [&](int64_t begin, int64_t end) {
    const Scratch unsaved(op.width), projected(op.outputs), mixed(op.outputs);
    for (int64_t row = begin; row < end; ++row) {
      if (row + 1 < end) prefetch_row(op, row + 1);
      for (int64_t slot = row * op.k; slot < (row + 1) * op.k; ++slot) {
        const int64_t expert = op.expert(slot);
        if (expert < 0) continue;
        float* sums = op.sums ? op.sums + slot * op.width : unsaved.data();
        gather(op, row, expert, sums);
        project(sums, op.weight + expert * op.width * op.outputs, op.width, op.outputs, projected.data());
        for_vectors(op.outputs, [&](int64_t at, int lanes) CALKIT_LAMBDA {
          const Vec output = load(projected.data() + at) + load(op.bias + expert * op.outputs + at, lanes);
          store(mixed.data() + at, load(mixed.data() + at) + op.gates[slot] * output);
        });
      }
      for_vectors(op.outputs, [&](int64_t at, int lanes) CALKIT_LAMBDA {
        store(op.out.row(row) + at, load(mixed.data() + at), lanes);
        store(mixed.data() + at, Vec{});
      });
    }
  });
}

template <>
void run(const GatedAggregateBackward& op, const Launch& launch) {
  backward_slots(op, launch);
  for_row_ranges(op.transposed, 2 * op.k * ceil_div(op.width, kLanes), launch, [&](int64_t begin, int64_t end) {
    const Scratch sums(op.count * padded(op.width)), touched(op.count);
    for (int64_t source = begin; source < end; ++source) backward_source(op, source, sums.data(), touched.data());
  });
}

}  // namespace calkit::CALKIT_ISA
