// A warp owns one row's head or one piece of a hub, and each of its teams takes an entry at a time.
#include "cuda/pieces.h"

namespace calkit::CALKIT_ISA {
namespace {

template <bool Aligned>
struct Dots : SampledProduct {
  Strips strips;

  CALKIT_DEVICE void operator()(const Span& span, int, int64_t) const {
    for (int64_t first = span.begin; first < span.end; first += strips.teams()) {
      const int64_t entry = first + strips.team();
      const float* other = right.row(matrix.indices[least(entry, span.end - 1)]);
      float sum = 0.f;
      for (int strip = 0; strip < strips.count; ++strip) {
        const Columns<Aligned> columns(strips, strip);
        sum += dot(columns.load(left.row(span.row)), columns.load(other));
      }
      for (int distance = 1; distance < strips.team_size(); distance *= 2) sum += __shfl_xor_sync(kAllLanes, sum, distance);
      if (entry < span.end && strips.member() == 0) out[entry] = sum;
    }
  }
};

}  // namespace

template <>
void run(const SampledProduct& op, const Launch& launch) {
  constexpr int kCacheLineBits = 3;  // a team of 8 reads a whole line, and a wider one only adds shuffles
  with_alignment(op.left.columns, {op.left, op.right}, [&](auto aligned) {
    for_spans(Dots<decltype(aligned)::value>{op, Strips(op.left.columns, kCacheLineBits)}, Pieces(op.matrix), 1, launch);
  });
}

}  // namespace calkit::CALKIT_ISA
