// A warp's weighted sum of rows that lie anywhere in memory.
#pragma once

#include "cuda/quads.h"

namespace calkit::CALKIT_ISA {

// factor * row. A null row adds nothing. `counter` is the dropout counter of its column 0.
struct alignas(16) Term {
  const float* row;
  float factor;
  uint32_t counter;
};

// Each lane looks up one term, and the terms that count are packed into shared memory. Then the teams take
// them in turn, with several loads in flight. The result is one team's share: finish with `across_teams`.
template <bool Activated = false, bool Aligned, class TermAt>
CALKIT_DEVICE Quad gather(int64_t begin, int64_t end, const Strips& strips, const Columns<Aligned>& columns,
                          TermAt term_at, const Activation& activation = {}) {
  constexpr int kInFlight = 4;
  __shared__ Term terms_by_warp[kMostWarps][kWarp];
  Term* const terms = terms_by_warp[threadIdx.y];
  Quad sum{};
  for (; begin < end; begin += kWarp) {
    const Term own = begin + lane() < end ? term_at(begin + lane()) : Term{};
    const unsigned live = __ballot_sync(kAllLanes, own.row != nullptr);
    if (own.row) terms[__popc(live & ((1u << lane()) - 1))] = own;
    __syncwarp();
    const int count = __popc(live), teams = strips.teams();
    for (int first = strips.team(); first < count; first += kInFlight * teams) {
      Term term[kInFlight];
      Quad value[kInFlight];
      CALKIT_UNROLL
      for (int step = 0; step < kInFlight; ++step) {
        const bool exists = first + step * teams < count;
        term[step] = exists ? terms[first + step * teams] : Term{};
        value[step] = exists ? columns.load(term[step].row) : Quad{};
      }
      CALKIT_UNROLL
      for (int step = 0; step < kInFlight; ++step) {
        if constexpr (Activated) value[step] = columns.activate(activation, value[step], value[step], term[step].counter);
        sum = add_scaled(sum, term[step].factor, value[step]);
      }
    }
    __syncwarp();
  }
  return sum;
}

}  // namespace calkit::CALKIT_ISA
