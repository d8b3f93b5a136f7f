// A thread owns a range of rows, and sums each row's entries in registers, a strip at a time.
#include <cstdlib>
#include <memory>
#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "cpu/parallel.h"
#include "cpu/strips.h"

namespace calkit::CALKIT_ISA {
namespace {

constexpr int64_t kFirstCacheFloats = 6 << 10, kSecondCacheFloats = 96 << 10, kLastCacheFloats = 8 << 20;
constexpr int64_t kBlockRows = 96, kEntriesPerVisit = 24;
constexpr int64_t kReadsToPack = 12;

// Room for a packed strip. The calling thread keeps it, as fresh pages would cost more than the packing.
float* table_of(int64_t floats) {
  constexpr size_t kHugePage = 2 << 20;
  thread_local std::unique_ptr<float, decltype(&std::free)> table(nullptr, std::free);
  thread_local size_t room = 0;
  if (const size_t bytes = ceil_div(floats * sizeof(float), kHugePage) * kHugePage; bytes > room) {
    table.reset(static_cast<float*>(std::aligned_alloc(kHugePage, bytes)));
    room = table ? bytes : 0;
    if (!table) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
    madvise(table.get(), bytes, MADV_HUGEPAGE);  // or random reads would wait for the page table as well
#endif
  }
  return table.get();
}

// Reads a strip of `in` where it lies.
template <int Vectors>
struct InPlace {
  Csr matrix;
  Matrix in;
  Strip strip;

  CALKIT_INLINE const float* address(int64_t entry, int vector) const {
    return in.row(matrix.indices[entry]) + strip.from[vector];
  }
  CALKIT_INLINE void add(int64_t entry, Vec (&sums)[Vectors]) const {
    const int64_t column = matrix.indices[entry];
    const float factor = matrix.entry_factor(entry, column);
    CALKIT_UNROLL
    for (int vector = 0; vector < Vectors; ++vector) sums[vector] += factor * strip.read<Vectors>(in.row(column), vector);
  }
};

// Reads a copy of the strip in whole, aligned vectors, with the column scale multiplied in.
template <int Vectors, bool Valued>
struct Packed {
  Csr matrix;
  const float* table;

  CALKIT_INLINE const float* address(int64_t entry, int vector) const {
    return table + (int64_t(matrix.indices[entry]) * Vectors + vector) * kLanes;
  }
  CALKIT_INLINE void add(int64_t entry, Vec (&sums)[Vectors]) const {
    CALKIT_UNROLL
    for (int vector = 0; vector < Vectors; ++vector)
      sums[vector] += (Valued ? matrix.values[entry] : 1.f) * load(address(entry, vector));
  }
};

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

template <int Vectors, class Reader>
void multiply_rows(const SparseProduct& op, const Strip& strip, const Reader& shared, const Launch& launch) {
  for_row_ranges(op.matrix, Vectors, launch, [&](int64_t begin, int64_t end) {
    const Reader reader = shared;
    const Csr& matrix = reader.matrix;
    const bool prefetch = matrix.columns * Vectors * kLanes > kCacheFloats;
    for (int64_t row = begin; row < end; ++row) {
      Vec sums[Vectors] = {};
      sum_over(matrix.offsets[row], matrix.offsets[row + 1], sums, [&](int64_t entry, auto& to) CALKIT_LAMBDA {
        if (prefetch) {
          const int64_t ahead = std::min(entry + kPrefetchDistance, matrix.entries - 1);
          CALKIT_UNROLL
          for (int vector = 0; vector < Vectors; vector += 16 / kLanes) __builtin_prefetch(reader.address(ahead, vector));
        }
        reader.add(entry, to);
      });
      write_row(op, strip, row, sums);
    }
  });
}

// For long rows: a block of them takes `in` a tile of rows at a time, so that each tile is used while in cache.
// The tile only sets the order of the work, so rows need not be sorted.
template <int Vectors, class Reader>
void multiply_block(const SparseProduct& op, const Strip& strip, const Reader reader, int64_t tile, int64_t first,
                    int64_t count) {
  const Csr& matrix = reader.matrix;
  Vec totals[kBlockRows][Vectors] = {};
  int64_t cursors[kBlockRows];
  std::copy_n(matrix.offsets + first, count, cursors);
  for (int64_t limit = tile; limit < matrix.columns + tile; limit += tile)
    for (int64_t row = 0; row < count; ++row) {
      constexpr int kChains = Vectors <= 2 ? 4 : Vectors <= 4 ? 2 : 1;
      Vec sums[kChains][Vectors] = {};
      int64_t entry = cursors[row];
      for (const int64_t last = matrix.offsets[first + row + 1] - 4; entry <= last && matrix.indices[entry] < limit;) {
        CALKIT_UNROLL
        for (int step = 0; step < 4; ++step) reader.add(entry++, sums[step % kChains]);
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
    for (int64_t entry = cursors[row]; entry < matrix.offsets[first + row + 1]; ++entry) reader.add(entry, totals[row]);
    write_row(op, strip, first + row, totals[row]);
  }
}

// How many rows of `floats` make a tile, or 0 if the matrix is too sparse for tiles to pay.
int64_t tile_rows(const Csr& matrix, int64_t floats) {
  const double density = double(matrix.entries) / double(matrix.rows * matrix.columns);
  if (density * kBlockRows < 2) return 0;
  const int64_t tile = std::max<int64_t>(kFirstCacheFloats / floats, kEntriesPerVisit / density);
  return tile * floats <= kSecondCacheFloats && 3 * tile < matrix.columns ? tile : 0;
}

template <int Vectors, bool Valued>
void multiply_packed(const SparseProduct& op, const Strip& strip, const Launch& launch) {
  const Csr& matrix = op.matrix;
  float* const table = table_of(matrix.columns * Vectors * kLanes);
  for_ranges(matrix.columns, parts_for(matrix.columns * Vectors), launch, [&](int64_t, int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row)
      for (int vector = 0; vector < Vectors; ++vector)
        store(table + (row * Vectors + vector) * kLanes,
              (matrix.column_scale ? matrix.column_scale[row] : 1.f) * strip.read<Vectors>(op.in.row(row), vector));
  });
  const Packed<Vectors, Valued> reader{matrix, table};
  const int64_t tile = tile_rows(matrix, Vectors * kLanes);
  if (!tile) return multiply_rows<Vectors>(op, strip, reader, launch);
  for_ranges(matrix.rows, ceil_div(matrix.rows, kBlockRows), launch, [&](int64_t, int64_t begin, int64_t end) {
    multiply_block<Vectors>(op, strip, reader, tile, begin, end - begin);
  });
}

}  // namespace

template <>
void run(const SparseProduct& op, const Launch& launch) {
  const Csr& matrix = op.matrix;
  const bool read_often = matrix.entries > kReadsToPack * matrix.columns;
  // Narrow strips keep the copy of a tall `in` within the last cache.
  const int64_t fitting = std::max(kLastCacheFloats / std::max<int64_t>(matrix.columns, 1), int64_t(32)) / kLanes;
  for (const Strip& strip : strips_of(op.segments, read_often ? std::min<int64_t>(fitting, kMostVectors) : kMostVectors))
    with_constant<kMostVectors>(strip.vectors, [&](auto vectors) {
      const bool mostly_padding = vectors == 1 && 2 * strip.last_lanes < kLanes && matrix.columns * kLanes > kCacheFloats;
      if (!read_often || mostly_padding)
        return multiply_rows<vectors>(op, strip, InPlace<vectors>{matrix, op.in, strip}, launch);
      (matrix.values ? multiply_packed<vectors, true> : multiply_packed<vectors, false>)(op, strip, launch);
    });
}

}  // namespace calkit::CALKIT_ISA
