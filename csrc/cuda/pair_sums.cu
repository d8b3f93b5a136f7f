// A warp owns one pair. Where two rows meet, its lanes share the shorter and search the longer, so no hub is walked
// unless it meets another.
#include "cuda/warps.h"

namespace calkit::CALKIT_ISA {
namespace {

struct SumPair : PairSums {
  // This lane's part of sum_a A[u, a] s[a] A[a, b], over a != v.
  CALKIT_DEVICE float two_steps(int32_t u, int32_t b, int32_t v) const {
    const int32_t walked = length(b) < length(u) ? b : u, searched = walked == b ? u : b;
    float sum = 0.f;
    for (int64_t entry = matrix.offsets[walked] + lane(); entry < matrix.offsets[walked + 1]; entry += kWarp)
      if (const int32_t a = matrix.indices[entry]; a != v) sum += value(entry) * scale[a] * at(searched, a);
    return sum;
  }

  CALKIT_DEVICE void operator()(int64_t pair, int) const {
    const int32_t u = heavy[pair], v = light[pair];
    const int64_t begin = matrix.offsets[v], end = matrix.offsets[v + 1];
    float common = 0.f, shared = 0.f, paths = 0.f;
    for (int64_t entry = begin + lane(); entry < end; entry += kWarp) {
      const int32_t c = matrix.indices[entry];
      const float both = value(entry) * at(u, c);
      common += both;
      if (scale) shared += both * scale[c] * scale[c];
    }
    common = warp_sum(common);
    if (lane() == 0) out.row(pair)[0] = common;
    if (!scale) return;
    for (int64_t entry = begin; entry < end; ++entry)
      if (const int32_t b = matrix.indices[entry]; b != u) paths += two_steps(u, b, v) * scale[b] * value(entry);
    shared = warp_sum(shared), paths = warp_sum(paths);
    if (float* row = out.row(pair); lane() == 0) row[1] = shared, row[2] = paths, row[3] = at(v, u);
  }
};

}  // namespace

template <>
void run(const PairSums& op, const Launch& launch) {
  for_warps(SumPair{op}, op.out.rows, 1, launch);
}

}  // namespace calkit::CALKIT_ISA
