// The arguments of each op. The bindings check and fill these; each device implements `run` for them.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "activation.h"

namespace calkit {

// A float32 matrix with contiguous rows. `data` is null for an optional argument that was left out.
struct Matrix {
  float* data = nullptr;
  int64_t rows = 0, columns = 0, stride = 0;

  CALKIT_INLINE float* row(int64_t index) const { return data + index * stride; }
};

struct Layouts;

// Entry (r, indices[e]) is row_scale[r] * values[e] * column_scale[indices[e]]; a null array stands for ones.
struct Csr {
  const int64_t* offsets;
  const int32_t* indices;
  const float *values, *row_scale, *column_scale;
  int64_t rows, columns, entries;
  Layouts* layouts;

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

// Every grad_* array is written whole. grad_sums is scratch space: [rows, k, the width rounded up to 16].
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

// For each head h, over the entries e = (r, j) of a row, of a matrix without scales:
//   score = leaky_relu(matrix.values[e] * (query[r, h] + key[j, h])), or the same with * for + if `product`
//   out[r, h] = sum_e dropout(softmax(score)) * states[j, h], which is zero for an empty row
// A query is one number, so the forward pass also sums d out / d query, and backward needs only the transpose.
struct AttentionOperands {
  Matrix query, key;  // [rows, heads], [sources, heads]
  Matrix states;      // [sources, heads * width]
  Matrix out;         // [rows, heads * width]
  // The forward pass writes these two for the backward pass, unless they are left out (both or neither).
  Matrix tangent;  // [rows, heads * width]: d out / d query
  Matrix summary;  // [rows, 3 * heads]: the top score, 1 / sum exp(score - top), and room for <grad, out>
  int64_t heads, width;
  bool product;
  Activation dropout;

  static constexpr float kSlope = 0.2f;

  // Ends in a maximum, which cannot fuse into a later subtraction, so that every pass rounds it alike.
  template <class Real>
  CALKIT_INLINE Real score(float edge, Real q, Real k) const {
    const Real raw = edge * (product ? q * k : q + k), leaked = kSlope * raw;
    return raw > leaked ? raw : leaked;
  }

  // The score's derivative by the query, where `other` is the key, and the other way round.
  template <class Real>
  CALKIT_INLINE Real slope(float edge, Real score, Real other) const {
    const Real inner = product ? edge * other : edge + Real{};
    return score > 0.f ? inner : kSlope * inner;
  }

  // The dropout counter of an entry's head 0.
  CALKIT_INLINE uint32_t counter(int64_t row, int64_t source) const {
    return (uint32_t(row) * uint32_t(key.rows) + uint32_t(source)) * uint32_t(heads);
  }
};

struct EdgeSoftmax : AttentionOperands {
  Csr matrix;
};

// By rows: grad_query = <grad, tangent>, and <grad, out> goes to the summary. Then by sources, with p the softmax:
//   grad_states[j] = sum_r dropout(p) * grad[r]
//   grad_key[j] = <states[j], sum_r dropout(p) * slope * grad[r]> - sum_r p * slope * <grad[r], out[r]>
struct EdgeSoftmaxBackward : AttentionOperands {
  Csr transposed;
  Matrix grad, grad_query, grad_key, grad_states;
};

// out[e] = <left[r], right[j]> for each entry e = (r, j); the matrix's values and scales are unused.
struct SampledProduct {
  Csr matrix;
  Matrix left, right;
  float* out;
};

// For each pair (u, v) = (heavy[p], light[p]) of rows of a matrix A with rising rows and no scales:
//   out[p, 0] = sum_c A[u, c] A[v, c]
// With `scale` s, A is symmetric with an empty diagonal, and out has three more columns:
//   out[p, 1] = sum_c A[u, c] A[v, c] s[c]^2
//   out[p, 2] = sum of A[u, a] s[a] A[a, b] s[b] A[b, v] over a != v and b != u
//   out[p, 3] = A[u, v]
// It is fastest if equal `heavy` rows come together, and each is the longer row of its pair.
struct PairSums {
  Csr matrix;
  const int32_t *heavy, *light;
  const float* scale;
  Matrix out;

  CALKIT_INLINE int64_t length(int64_t row) const { return matrix.offsets[row + 1] - matrix.offsets[row]; }
  CALKIT_INLINE float value(int64_t entry) const { return matrix.values ? matrix.values[entry] : 1.f; }

  // The first entry in [begin, end) whose column is at least `column`, or `end`.
  CALKIT_INLINE int64_t first_from(int64_t begin, int64_t end, int32_t column) const {
    if (begin == end) return end;
    for (int64_t count = end - begin; count > 1; count -= count / 2)
      begin += matrix.indices[begin + count / 2 - 1] < column ? count / 2 : 0;
    return begin + (matrix.indices[begin] < column);
  }

  CALKIT_INLINE float at(int64_t row, int32_t column) const {
    const int64_t end = matrix.offsets[row + 1], entry = first_from(matrix.offsets[row], end, column);
    return entry < end && matrix.indices[entry] == column ? value(entry) : 0.f;
  }
};

struct Launch {
  int device;  // a CUDA device, or -1 for the CPU
  uintptr_t stream;
  int threads;
  // For CUDA kernels: scratch space of so many bytes from torch's allocator, theirs until they have run.
  std::function<void*(int64_t)> allocate;
};

// clang-format off
namespace generic { template <class Op> void run(const Op&, const Launch&); }
namespace avx2 { template <class Op> void run(const Op&, const Launch&); }
namespace avx512 { template <class Op> void run(const Op&, const Launch&); }
namespace cuda { template <class Op> void run(const Op&, const Launch&); const char* obstacle(); }
namespace emulated { template <class Op> void run(const Op&, const Launch&); }  // csrc/cuda, on the CPU
// clang-format on

}  // namespace calkit
