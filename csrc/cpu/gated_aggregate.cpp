// A thread owns a range of destination rows, and reads only their chosen experts' hidden states.
#include "cpu/gated.h"

namespace calkit::CALKIT_ISA {
namespace {

constexpr int64_t kChunkRows = 128;

// Runs ahead of a gather, across the ends of rows, and requests the states that it will need.
template <class Span>
struct Scout {
  const GatedAggregate& op;
  const Span span;
  int64_t row, entry;
  const int64_t end;

  CALKIT_INLINE void advance() {
    if (entry >= end) return;
    while (entry >= op.matrix.offsets[row + 1]) ++row;
    const float* states = op.hidden.row(op.matrix.indices[entry++]);
    for (int64_t slot = row * op.k; slot < (row + 1) * op.k; ++slot)
      if (const int64_t expert = op.expert(slot); expert >= 0) span.prefetch(states + expert * op.width);
  }
};

// Writes a span of the sums of `Slots` slots of a row, in one pass over its entries.
template <int Slots, class Span>
CALKIT_INLINE void gather(const GatedAggregate& op, Span span, int64_t row, int64_t slot, float* out,
                          Scout<Span>* scout) {
  int64_t starts[Slots];
  for (int each = 0; each < Slots; ++each) starts[each] = op.expert(slot + each) * op.width;
  Vec sums[Slots * Span::kVectors] = {};
  for (int64_t entry = op.matrix.offsets[row], end = op.matrix.offsets[row + 1]; entry < end; ++entry) {
    if (scout) scout->advance();
    const int64_t source = op.matrix.indices[entry];
    const float factor = op.matrix.entry_factor(entry, source);
    CALKIT_UNROLL
    for (int part = 0; part < Slots * Span::kVectors; ++part) {
      const int64_t start = starts[part / Span::kVectors];
      const Vec value = span.read(op.hidden.row(source) + start, part % Span::kVectors);
      const Bits counter = count_from(source * op.hidden.columns + start + span.at(part % Span::kVectors));
      sums[part] += factor * op.activation.apply(value, value, counter);
    }
  }
  const float factor = op.matrix.row_factor(row);
  CALKIT_UNROLL
  for (int part = 0; part < Slots * Span::kVectors; ++part)
    span.write(out + part / Span::kVectors * op.width, part % Span::kVectors, factor * sums[part]);
}

// `sums` is [end - begin, k, width]. The op is copied so that no store can be taken to change it.
template <class Span>
void gather_rows(const GatedAggregate op, Span span, int64_t begin, int64_t end, float* sums) {
  Scout<Span> scout{op, span, begin, op.matrix.offsets[begin], op.matrix.offsets[end]};
  const bool cached = op.hidden.rows * op.hidden.columns <= kCacheFloats;
  for (int64_t lead = 0; !cached && lead < 2 * kPrefetchDistance / Span::kVectors; ++lead) scout.advance();
  for (int64_t row = begin; row < end; ++row) {
    Scout<Span>* scouting = cached ? nullptr : &scout;
    for (int64_t slot = row * op.k, last = slot + op.k - 1; slot <= last; ++slot) {
      if (op.expert(slot) < 0) continue;
      float* out = sums + (slot - begin * op.k) * op.width;
      if (slot < last && op.expert(slot + 1) >= 0) gather<2>(op, span, row, slot++, out, scouting);
      else gather<1>(op, span, row, slot, out, scouting);
      scouting = nullptr;
    }
  }
}

// Writes a span of each row's outputs.
template <class Span>
void project_rows(const GatedAggregate op, Span span, int64_t begin, int64_t end, const float* sums) {
  for (int64_t row = begin; row < end; ++row) {
    Vec mixed[Span::kVectors] = {};
    for (int64_t slot = row * op.k; slot < (row + 1) * op.k; ++slot, sums += op.width) {
      const int64_t expert = op.expert(slot);
      if (expert < 0) continue;
      const float* weight = op.weight + expert * op.width * op.outputs;
      Vec output[Span::kVectors] = {};
      sum_over(0, op.width, output, [&](int64_t level, auto& to) CALKIT_LAMBDA {
        CALKIT_UNROLL
        for (int part = 0; part < Span::kVectors; ++part) to[part] += sums[level] * span.read(weight + level * op.outputs, part);
      });
      CALKIT_UNROLL
      for (int part = 0; part < Span::kVectors; ++part)
        mixed[part] += op.gates[slot] * (output[part] + span.read(op.bias + expert * op.outputs, part));
    }
    CALKIT_UNROLL
    for (int part = 0; part < Span::kVectors; ++part) span.write(op.out.row(row), part, mixed[part]);
  }
}

}  // namespace

template <>
void run(const GatedAggregate& op, const Launch& launch) {
  for_row_ranges(op.matrix, 4 * op.k * ceil_div(op.width, kLanes), launch, [&](int64_t first, int64_t last) {
    const Scratch unsaved(op.sums ? 0 : std::min(kChunkRows, last - first) * op.k * op.width);
    for (int64_t begin = first; begin < last; begin += kChunkRows) {
      const int64_t end = std::min(begin + kChunkRows, last);
      float* sums = op.sums ? op.sums + begin * op.k * op.width : unsaved.data();
      for_spans(op.width, [&](auto span) { gather_rows(op, span, begin, end, sums); });
      for_spans(op.outputs, [&](auto span) { project_rows(op, span, begin, end, sums); });
    }
  });
}

}  // namespace calkit::CALKIT_ISA
