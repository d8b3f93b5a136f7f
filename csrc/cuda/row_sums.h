// Weighted sums over each row of a sparse matrix. A warp owns one strip of one group of columns, for one row's
// head or one piece of a hub. `Sums` says what is summed:
//   wants(row, group)   whether this sum is needed at all
//   term(entry, group)  the entry's Term
//   store(row, group, columns, sum)
// and, if its kActivated is true, the `activation` that the terms' rows pass through.
#pragma once

#include "cuda/gather.h"
#include "cuda/pieces.h"

namespace calkit::CALKIT_ISA {

template <class Sums, bool Aligned>
struct StripSums {
  Sums sums;
  Strips strips;

  CALKIT_DEVICE bool wants(int64_t row, int layer) const { return sums.wants(row, layer / strips.count); }

  CALKIT_DEVICE Quad scan(const Span& span, int layer) const {
    const Columns<Aligned> columns(strips, layer % strips.count);
    const auto term_at = [&, group = layer / strips.count](int64_t entry) { return sums.term(entry, group); };
    if constexpr (Sums::kActivated) return gather<true>(span.begin, span.end, strips, columns, term_at, sums.activation);
    else return gather(span.begin, span.end, strips, columns, term_at);
  }

  CALKIT_DEVICE void store(int64_t row, int layer, const Quad& sum) const {
    sums.store(row, layer / strips.count, Columns<Aligned>(strips, layer % strips.count), sum);
  }
};

// `operands` are the dense matrices that `sums` reads and writes, in `groups` groups of `width` columns.
template <class Sums>
void sum_rows(const Sums& sums, const Csr& matrix, int64_t groups, int64_t width,
              std::initializer_list<Matrix> operands, const Launch& launch) {
  const Strips strips(width);
  with_alignment(width, operands, [&](auto aligned) {
    reduce_rows<Quad>(StripSums<Sums, decltype(aligned)::value>{sums, strips}, matrix, strips, groups * strips.count, launch);
  });
}

}  // namespace calkit::CALKIT_ISA
