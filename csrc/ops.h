// The arguments of each op. The bindings check and fill these; each device implements `run` for them.
#pragma once

#include <cstdint>
#include <vector>

#include "activation.h"

namespace calkit {

// A float32 matrix with contiguous rows. `data` is null for an optional argument that was left out.
struct Matrix {
  float* data = nullptr;
  int64_t rows = 0, columns = 0, stride = 0;

  CALKIT_INLINE float* row(int64_t index) const { return data + index * stride; }
};

// Entry (r, indices[e]) is row_scale[r] * values[e] * column_scale[indices[e]]; a null array stands for ones.
struct Csr {
  const int64_t* offsets;
  const int32_t* indices;
  const float *values, *row_scale, *column_scale;
  int64_t rows, columns, entries;

  CALKIT_INLINE float row_factor(int64_t row) const { return row_scale ? row_scale[row] : 1.f; }
  CALKIT_INLINE float entry_factor(int64_t entry, int64_t column) const {
    const float scale = column_scale ? column_scale[column] : 1.f;
    return values ? values[entry] * scale : scale;
  }
};

// `width` columns of a product: read from column `from` of its right operand, written at column `to`.
struct Segment {
  int64_t from, to, width;
};

// out = matrix @ in, or out += that.
struct SparseProduct {
  Csr matrix;
  Matrix in, out;
  std::vector<Segment> segments;
  bool accumulate;
};

struct DenseTerm {
  Matrix left, right;
  std::vector<Segment> segments;
};

// out = bias + the sum over terms of left @ right, for tall `left`. CPU only: torch's own is as fast on a GPU.
struct DenseSum {
  std::vector<DenseTerm> terms;
  const float* bias;
  Matrix out;
};

// Writes each term's gradient, left^T @ grad, to its `right`. The segments lead from `grad` to `right`.
struct DenseSumBackward {
  std::vector<DenseTerm> terms;
  float* grad_bias;
  Matrix grad;
};

// out = (in + bias) * the activation's slope at `at`, or at in + bias if `at` is left out.
struct Activate {
  Matrix in, at, out;
  const float* bias;
  Activation activation;
};

// With e = experts[r, s] - first, and leaving out the slots s whose e is not in [0, count):
//   sums[r, s] = sum_j matrix[r, j] * activation(hidden[j, e])
//   out[r] = sum_s gates[r, s] * (sums[r, s] @ weight[e] + bias[e])
struct GatedOperands {
  Matrix hidden;           // [sources, count * width]
  const float* weight;     // [count, width, outputs]
  const float* bias;       // [count, outputs]
  const int64_t* experts;  // [rows, k]
  const float* gates;      // [rows, k]
  float* sums;             // [rows, k, width]; the forward pass writes it unless it is null
  int64_t rows, k, first, count, width, outputs;
  Activation activation;

  // The expert of a slot (r * k + s), or -1 if it is none of these.
  CALKIT_INLINE int64_t expert(int64_t slot) const {
    const uint64_t index = uint64_t(experts[slot]) - uint64_t(first);
    return index < uint64_t(count) ? int64_t(index) : -1;
  }
};

struct GatedAggregate : GatedOperands {
  Csr matrix;
  Matrix out;
};

// Every grad_* array is written whole. grad_sums is scratch space.
struct GatedAggregateBackward : GatedOperands {
  Csr transposed;
  Matrix grad, grad_hidden;
  float *grad_weight, *grad_bias, *grad_gates, *grad_sums;
};

// Top-k routing of score + noise * (softplus(spread) + kNoiseFloor); ties go to the lower index.
struct RoutingOperands {
  Matrix scores;       // [rows, 2 * count]: the scores, then the spreads
  const float* noise;  // [count, rows], or null for none
  int64_t count, k;
};
constexpr float kNoiseFloor = 0.01f;

// usage[0] sums each expert's weights over the rows. usage[1] sums its chance of being chosen under
// fresh noise; with no noise, or with k == count, it counts the choices and has no gradient.
struct Route : RoutingOperands {
  int64_t* experts;  // [rows, k]
  float* gates;      // [rows, k]
  float* usage;      // [2, count]
};

struct RouteBackward : RoutingOperands {
  const float *grad_gates, *grad_usage;
  Matrix grad_scores;
};

struct Launch {
  int device;  // a CUDA device, or -1 for the CPU
  uintptr_t stream;
  int threads;
};

// clang-format off
namespace generic { template <class Op> void run(const Op&, const Launch&); }
namespace avx2 { template <class Op> void run(const Op&, const Launch&); }
namespace avx512 { template <class Op> void run(const Op&, const Launch&); }
namespace cuda { template <class Op> void run(const Op&, const Launch&); }
// clang-format on

}  // namespace calkit
