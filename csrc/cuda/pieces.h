// Splits hubs across warps, with no plan to build or keep. The entries of a matrix are cut into equal pieces.
// A row's own warp takes its head, which ends with the first whole piece in the row. Each further piece has a
// warp of its own in an earlier launch, and leaves a partial result that the row's warp adds in order.
#pragma once

#include "cuda/quads.h"

namespace calkit::CALKIT_ISA {

// Entries [begin, end) of a row. Its other entries are in the pieces [first_piece, end_piece).
struct Span {
  int64_t row, begin, end, first_piece, end_piece;
};

constexpr int64_t kHead = -1, kMostPieces = 1 << 16;

struct Pieces {
  Csr matrix;
  int bits = 7;
  int64_t count;

  // The number of pieces is bounded, and so are the scratch space and the work of adding up.
  explicit Pieces(const Csr& matrix) : matrix(matrix) {
    while (matrix.entries >> bits > kMostPieces) ++bits;
    count = matrix.entries > 1 << bits ? after(matrix.entries) : 0;
  }

  // The first piece that starts at or after `entry`.
  CALKIT_INLINE int64_t after(int64_t entry) const { return (entry + (int64_t(1) << bits) - 1) >> bits; }

  CALKIT_DEVICE Span head(int64_t row) const {
    const int64_t begin = matrix.offsets[row], end = matrix.offsets[row + 1], first = after(begin) + 1;
    return {row, begin, least(end, first << bits), first, after(end)};
  }

  // What a piece holds of the row in which it starts; nothing if that is within the row's head.
  CALKIT_DEVICE Span tail(int64_t piece) const {
    const int64_t begin = piece << bits, row = row_of(begin);
    const bool is_head = piece <= after(matrix.offsets[row]);
    return {row, begin, is_head ? begin : least(matrix.offsets[row + 1], (piece + 1) << bits), 0, 0};
  }

  // A search in which each lane tries one row, so that a step narrows the range 32 times.
  CALKIT_DEVICE int64_t row_of(int64_t entry) const {
    int64_t low = 0;
    for (int64_t range = matrix.rows; range > 1;) {
      range = ceil_div(range, kWarp);
      const bool starts_by = matrix.offsets[least(low + lane() * range, matrix.rows)] <= entry;
      low += (__popc(__ballot_sync(kAllLanes, starts_by)) - 1) * range;
    }
    return low;
  }
};

template <class Task>
struct EachSpan {
  Task task;
  Pieces pieces;
  bool heads;

  CALKIT_DEVICE void operator()(int64_t item, int layer) const {
    const Span span = heads ? pieces.head(item) : pieces.tail(item);
    if (heads || span.begin < span.end) task(span, layer, heads ? kHead : item);
  }
};

// Runs task(span, layer, piece) on a warp each: first for the hubs' pieces, then for all heads.
template <class Task>
void for_spans(const Task& task, const Pieces& pieces, int64_t layers, const Launch& launch) {
  // A block keeps its registers until its last warp is done, so long and uneven rows get a block each.
  const int warps = pieces.matrix.entries > 128 * pieces.matrix.rows ? 1 : kMostWarps;
  for_warps(EachSpan<Task>{task, pieces, false}, pieces.count, layers, launch, warps);
  for_warps(EachSpan<Task>{task, pieces, true}, pieces.matrix.rows, layers, launch, warps);
}

template <class Reduction, class State>
struct ReduceSpan {
  Reduction reduction;
  Teams teams;
  int64_t pieces;
  State* partials;  // [layers, pieces, team size]

  CALKIT_DEVICE void operator()(const Span& span, int layer, int64_t piece) const {
    if (!reduction.wants(span.row, layer)) return;
    const auto partial = [&](int64_t at) -> State& { return partials[((layer * pieces + at) << teams.team_bits) + teams.member()]; };
    State state = reduction.scan(span, layer);
    for (int64_t other = span.first_piece + teams.team(); other < span.end_piece; other += teams.teams())
      state = merged(state, partial(other));
    state = across_teams(state, teams);
    if (teams.team() > 0) return;
    if (piece == kHead) reduction.store(span.row, layer, state);
    else partial(piece) = state;
  }
};

// Reduces each row of `matrix`, once for each layer. A lane's State has `merged` and `across_teams`, and `reduction`:
//   wants(row, layer)         whether this result is needed at all
//   scan(span, layer)         the State of the lane's team's share of the span
//   store(row, layer, state)  called on the first team's lanes
template <class State, class Reduction>
void reduce_rows(const Reduction& reduction, const Csr& matrix, Teams teams, int64_t layers, const Launch& launch) {
  const Pieces pieces(matrix);
  State* partials = scratch<State>(launch, layers * pieces.count * teams.team_size());
  for_spans(ReduceSpan<Reduction, State>{reduction, teams, pieces.count, partials}, pieces, layers, launch);
}

}  // namespace calkit::CALKIT_ISA
