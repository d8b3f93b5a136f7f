// A thread owns a range of rows, and sums each row's entries in registers, a strip at a time.
#include "cpu/parallel.h"
#include "cpu/strips.h"

namespace calkit::CALKIT_ISA {
namespace {

constexpr int64_t kBlockRows = 96;
constexpr int64_t kFirstCacheFloats = 6 << 10, kSecondCacheFloats = 96 << 10;
constexpr int64_t kEntriesPerVisit = 16;

template <int Vectors>
CALKIT_INLINE void add_entry(const Csr& matrix, const Matrix& in, const Strip& strip, int64_t entry,
                             Vec (&sums)[Vectors]) {
  const int64_t column = matrix.indices[entry];
  const float factor = matrix.entry_factor(entry, column);
  CALKIT_UNROLL
  for (int vector = 0; vector < Vectors; ++vector) sums[vector] += factor * strip.read<Vectors>(in.row(column), vector);
}

template <int Vectors>
CALKIT_INLINE void write_row(const SparseProduct& op, const Strip& strip, int64_t row, const Vec (&sums)[Vectors]) {
  const float factor = op.matrix.row_factor(row);
  CALKIT_UNROLL
  for (int vector = 0; vector < Vectors; ++vector) {
    float* out = op.out.row(row) + strip.to[vector];
    const int lanes = strip.lanes<Vectors>(vector);
    store(out, (op.accumulate ? load(out, lanes) : Vec{}) + factor * sums[vector], lanes);
  }
}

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
      add_entry(matrix, in, strip, entry, to);
    });
    write_row(op, strip, row, sums);
  }
}

// For long rows: a block of them takes `in` a tile of rows at a time, so that each tile is used while in cache.
// The tile only sets the order of the work, so rows need not be sorted.
template <int Vectors>
void multiply_block(const SparseProduct& op, const Strip strip, int64_t tile, int64_t first, int64_t count) {
  const Csr matrix = op.matrix;
  const Matrix in = op.in;
  Vec totals[kBlockRows][Vectors] = {};
  int64_t cursors[kBlockRows];
  std::copy_n(matrix.offsets + first, count, cursors);
  for (int64_t limit = tile; limit < matrix.columns + tile; limit += tile)
    for (int64_t row = 0; row < count; ++row) {
      constexpr int kChains = Vectors <= 2 ? 4 : Vectors <= 4 && kRegisters > 16 ? 2 : 1;
      Vec sums[kChains][Vectors] = {};
      int64_t entry = cursors[row];
      for (const int64_t last = matrix.offsets[first + row + 1] - 4; entry <= last && matrix.indices[entry] < limit;) {
        CALKIT_UNROLL
        for (int step = 0; step < 4; ++step) add_entry(matrix, in, strip, entry++, sums[step % kChains]);
      }
      cursors[row] = entry;
      for (int64_t ahead = 16; ahead <= 32; ahead += 16) {
        __builtin_prefetch(matrix.indices + std::min(entry + ahead, matrix.entries), 0, 2);
        if (matrix.values) __builtin_prefetch(matrix.values + std::min(entry + ahead, matrix.entries), 0, 2);
      }
      CALKIT_UNROLL
      for (int at = 0; at < kChains * Vectors; ++at) totals[row][at % Vectors] += sums[at / Vectors][at % Vectors];
    }
  for (int64_t row = 0; row < count; ++row) {
    for (int64_t entry = cursors[row]; entry < matrix.offsets[first + row + 1]; ++entry)
      add_entry(matrix, in, strip, entry, totals[row]);
    write_row(op, strip, first + row, totals[row]);
  }
}

// How many rows of `in` make a tile, or 0 if the matrix is too sparse for tiles to pay.
int64_t tile_rows(const Csr& matrix, const Strip& strip) {
  const int64_t floats = strip.vectors * kLanes;
  const double density = double(matrix.entries) / double(std::max<int64_t>(matrix.rows * matrix.columns, 1));
  if (density * kBlockRows < 2) return 0;
  const int64_t tile = std::max<int64_t>(kFirstCacheFloats / floats, kEntriesPerVisit / density);
  return tile * floats <= kSecondCacheFloats && 2 * tile < matrix.columns ? tile : 0;
}

}  // namespace

template <>
void run(const SparseProduct& op, const Launch& launch) {
  const bool prefetch = op.in.rows * op.in.columns > kCacheFloats;
  for (const Strip& strip : strips_of(op.segments, kMostVectors))
    with_constant<kMostVectors>(strip.vectors, [&](auto vectors) {
      if (const int64_t tile = tile_rows(op.matrix, strip))
        return for_ranges(op.matrix.rows, ceil_div(op.matrix.rows, kBlockRows), launch,
                          [&](int64_t, int64_t begin, int64_t end) { multiply_block<vectors>(op, strip, tile, begin, end - begin); });
      for_row_ranges(op.matrix, vectors, launch, [&](int64_t begin, int64_t end) {
        (prefetch ? multiply_rows<vectors, true> : multiply_rows<vectors, false>)(op, strip, begin, end);
      });
    });
}

}  // namespace calkit::CALKIT_ISA
