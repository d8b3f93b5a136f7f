// A thread owns a range of rows, and sums each row's entries in registers, a strip at a time.
#include "cpu/parallel.h"
#include "cpu/strips.h"

namespace calkit::CALKIT_ISA {
namespace {

template <int Vectors, bool Prefetch>
void multiply_rows(const SparseProduct& op, const Strip strip, int64_t begin, int64_t end) {
  const Csr matrix = op.matrix;
  const Matrix in = op.in;
  for (int64_t row = begin; row < end; ++row) {
    Vec sums[Vectors] = {};
    sum_over(matrix.offsets[row], matrix.offsets[row + 1], sums, [&](int64_t entry, auto& to) CALKIT_LAMBDA {
      if constexpr (Prefetch) {
        const float* ahead = in.row(matrix.indices[std::min(entry + kPrefetchDistance, matrix.entries - 1)]);
        CALKIT_UNROLL
        for (int vector = 0; vector < Vectors; vector += 16 / kLanes) __builtin_prefetch(ahead + strip.from[vector]);
      }
      const int64_t column = matrix.indices[entry];
      const float factor = matrix.entry_factor(entry, column);
      CALKIT_UNROLL
      for (int vector = 0; vector < Vectors; ++vector) to[vector] += factor * strip.read<Vectors>(in.row(column), vector);
    });
    const float factor = matrix.row_factor(row);
    CALKIT_UNROLL
    for (int vector = 0; vector < Vectors; ++vector) {
      float* out = op.out.row(row) + strip.to[vector];
      const int lanes = strip.lanes<Vectors>(vector);
      store(out, (op.accumulate ? load(out, lanes) : Vec{}) + factor * sums[vector], lanes);
    }
  }
}

}  // namespace

template <>
void run(const SparseProduct& op, const Launch& launch) {
  const bool prefetch = op.in.rows * op.in.columns > kCacheFloats;
  for (const Strip& strip : strips_of(op.segments, kMostVectors))
    for_row_ranges(op.matrix, strip.vectors, launch, [&](int64_t begin, int64_t end) {
      with_constant<kMostVectors>(strip.vectors, [&](auto vectors) {
        (prefetch ? multiply_rows<vectors, true> : multiply_rows<vectors, false>)(op, strip, begin, end);
      });
    });
}

}  // namespace calkit::CALKIT_ISA
