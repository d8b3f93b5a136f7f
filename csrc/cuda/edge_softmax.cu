// Forward, a warp owns one row's head or one piece of a hub; backward, the same of the transposed matrix.
// A lane holds four columns of one attention head, and works out that head's weights for itself.
#include <cfloat>
#include <cmath>

#include "cuda/pieces.h"

namespace calkit::CALKIT_ISA {
namespace {

constexpr int kInFlight = 4;

// A team covers one strip of as many heads as fit into a warp.
struct HeadTeams : Teams {
  Strips strips;
  int64_t layers;

  explicit HeadTeams(const AttentionOperands& op) : strips(op.width) {
    for (team_bits = strips.team_bits; team_bits < kWarpBits && (1 << head_bits()) < op.heads;) ++team_bits;
    layers = ceil_div(op.heads, 1 << head_bits()) * strips.count;
  }
  CALKIT_INLINE int head_bits() const { return team_bits - strips.team_bits; }
  CALKIT_DEVICE int64_t head(int layer) const { return (int64_t(layer / strips.count) << head_bits()) + (member() >> strips.team_bits); }
};

// Sums under the weights exp(score - top), and under those times the score's slope.
struct Weighted {
  Quad sum, sloped;
  float top = -FLT_MAX, total, total_sloped;

  CALKIT_DEVICE Weighted under(float higher) const {
    const float factor = expf(top - higher);
    return {add_scaled({}, factor, sum), add_scaled({}, factor, sloped), higher, factor * total, factor * total_sloped};
  }
};

CALKIT_DEVICE Weighted merged(Weighted a, Weighted b) {
  const float top = fmaxf(a.top, b.top);
  a = a.under(top), b = b.under(top);
  return {merged(a.sum, b.sum), merged(a.sloped, b.sloped), top, a.total + b.total, a.total_sloped + b.total_sloped};
}

CALKIT_DEVICE Weighted across_teams(Weighted own, const Teams& teams) {
  float top = own.top;
  for (int distance = kWarp / 2; distance >= teams.team_size(); distance /= 2)
    top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, distance));
  own = own.under(top);
  return {across_teams(own.sum, teams), across_teams(own.sloped, teams), top, warp_sum(own.total, teams.team_size()),
          warp_sum(own.total_sloped, teams.team_size())};
}

CALKIT_DEVICE float edge_of(const Csr& matrix, int64_t entry) { return matrix.values ? matrix.values[entry] : 1.f; }

template <bool Aligned>
struct Attend : EdgeSoftmax {
  HeadTeams teams;

  CALKIT_DEVICE bool wants(int64_t, int) const { return true; }

  CALKIT_DEVICE Weighted scan(const Span& span, int layer) const {
    const int64_t head = least(teams.head(layer), heads - 1);
    const Columns<Aligned> columns(teams.strips, layer % teams.strips.count);
    const float own = query.row(span.row)[head];
    Weighted sums{};
    for (int64_t first = span.begin + teams.team(); first < span.end; first += kInFlight * teams.teams()) {
      Quad values[kInFlight];
      float scores[kInFlight], slopes[kInFlight], scales[kInFlight], top = sums.top;
      CALKIT_UNROLL
      for (int step = 0; step < kInFlight; ++step) {
        const int64_t entry = least(first + step * teams.teams(), span.end - 1), source = matrix.indices[entry];
        const float edge = edge_of(matrix, entry), other = key.row(source)[head];
        values[step] = columns.load(states.row(source) + head * width);
        scores[step] = first + step * teams.teams() < span.end ? score(edge, own, other) : -INFINITY;
        slopes[step] = slope(edge, scores[step], other);
        scales[step] = dropout.apply(1.f, 1.f, counter(span.row, source) + uint32_t(head));
        top = fmaxf(top, scores[step]);
      }
      sums = sums.under(top);
      CALKIT_UNROLL
      for (int step = 0; step < kInFlight; ++step) {
        const float weight = expf(scores[step] - top), kept = weight * scales[step];
        sums = {add_scaled(sums.sum, kept, values[step]), add_scaled(sums.sloped, kept * slopes[step], values[step]), top,
                sums.total + weight, sums.total_sloped + weight * slopes[step]};
      }
    }
    return sums;
  }

  CALKIT_DEVICE void store(int64_t row, int layer, const Weighted& sums) const {
    const int64_t head = teams.head(layer);
    if (head >= heads) return;
    const Columns<Aligned> columns(teams.strips, layer % teams.strips.count);
    const float share = sums.total == 0.f ? 0.f : 1.f / sums.total;
    const Quad mean = add_scaled({}, share, sums.sum);
    columns.store(out.row(row) + head * width, mean);
    if (!tangent.data) return;
    columns.store(tangent.row(row) + head * width, add_scaled({}, share, add_scaled(sums.sloped, -sums.total_sloped, mean)));
    if (columns[0] == 0) summary.row(row)[head] = sums.top, summary.row(row)[heads + head] = share;
  }
};

// A thread owns one head of one row.
struct QueryGradients : EdgeSoftmaxBackward {
  CALKIT_DEVICE void operator()(int64_t item) const {
    const int64_t row = item / heads, head = item % heads;
    float along_tangent = 0.f, along_out = 0.f;
    for (int64_t column = head * width; column < (head + 1) * width; ++column) {
      along_tangent += grad.row(row)[column] * tangent.row(row)[column];
      along_out += grad.row(row)[column] * out.row(row)[column];
    }
    grad_query.row(row)[head] = along_tangent;
    summary.row(row)[2 * heads + head] = along_out;
  }
};

// The weights are known by now, so `top` stays as it is, and `total` is not needed.
template <bool Aligned>
struct SourceGradients : EdgeSoftmaxBackward {
  HeadTeams teams;
  float* key_parts;  // [sources, heads, quads]: each lane's share of a key's gradient
  int64_t quads;

  CALKIT_DEVICE bool wants(int64_t, int) const { return true; }

  CALKIT_DEVICE Weighted scan(const Span& span, int layer) const {
    const int64_t head = least(teams.head(layer), heads - 1);
    const Columns<Aligned> columns(teams.strips, layer % teams.strips.count);
    const float own = key.row(span.row)[head];
    Weighted sums{};
    for (int64_t first = span.begin + teams.team(); first < span.end; first += kInFlight * teams.teams()) {
      CALKIT_UNROLL
      for (int step = 0; step < kInFlight; ++step) {
        const int64_t entry = least(first + step * teams.teams(), span.end - 1), row = transposed.indices[entry];
        const float edge = edge_of(transposed, entry), other = query.row(row)[head], *known = summary.row(row) + head;
        const Quad value = columns.load(grad.row(row) + head * width);
        const float scored = score(edge, other, own), sloped = slope(edge, scored, other);
        const float weight = expf(scored - known[0]) * known[heads] * (first + step * teams.teams() < span.end);
        const float kept = dropout.apply(weight, weight, counter(row, span.row) + uint32_t(head));
        sums.sum = add_scaled(sums.sum, kept, value);
        sums.sloped = add_scaled(sums.sloped, kept * sloped, value);
        sums.total_sloped += weight * sloped * known[2 * heads];
      }
    }
    return sums;
  }

  CALKIT_DEVICE void store(int64_t source, int layer, const Weighted& sums) const {
    const int64_t head = teams.head(layer), strip = layer % teams.strips.count;
    if (head >= heads) return;
    const Columns<Aligned> columns(teams.strips, strip);
    columns.store(grad_states.row(source) + head * width, sums.sum);
    key_parts[(source * heads + head) * quads + strip * teams.strips.team_size() + teams.strips.member()] =
        dot(columns.load(states.row(source) + head * width), sums.sloped) - (columns[0] == 0 ? sums.total_sloped : 0.f);
  }
};

// A thread owns one head of one source.
struct KeyGradients {
  const float* parts;
  int64_t quads;
  Matrix grad_key;

  CALKIT_DEVICE void operator()(int64_t item) const {
    float sum = 0.f;
    for (int64_t quad = 0; quad < quads; ++quad) sum += parts[item * quads + quad];
    grad_key.row(item / grad_key.columns)[item % grad_key.columns] = sum;
  }
};

}  // namespace

template <>
void run(const EdgeSoftmax& op, const Launch& launch) {
  const HeadTeams teams(op);
  with_alignment(op.width, {op.states, op.out, op.tangent}, [&](auto aligned) {
    reduce_rows<Weighted>(Attend<decltype(aligned)::value>{op, teams}, op.matrix, teams, teams.layers, launch);
  });
}

template <>
void run(const EdgeSoftmaxBackward& op, const Launch& launch) {
  const HeadTeams teams(op);
  const int64_t keys = op.key.rows * op.heads, quads = teams.strips.count * teams.strips.team_size();
  float* key_parts = scratch<float>(launch, keys * quads);
  for_threads(QueryGradients{op}, op.query.rows * op.heads, launch);
  with_alignment(op.width, {op.states, op.grad, op.grad_states}, [&](auto aligned) {
    const SourceGradients<decltype(aligned)::value> reduction{op, teams, key_parts, quads};
    reduce_rows<Weighted>(reduction, op.transposed, teams, teams.layers, launch);
  });
  for_threads(KeyGradients{key_parts, quads, op.grad_key}, keys, launch);
}

}  // namespace calkit::CALKIT_ISA
