// A warp is cut into teams. A team covers one strip of a row's columns, and each of its lanes holds four floats.
#pragma once

#include <initializer_list>
#include <type_traits>

#include "cuda/warps.h"

namespace calkit::CALKIT_ISA {

struct alignas(16) Quad {
  float at[4];
};

struct Teams {
  int team_bits = 0;

  CALKIT_INLINE int team_size() const { return 1 << team_bits; }
  CALKIT_INLINE int teams() const { return kWarp >> team_bits; }
  CALKIT_DEVICE int team() const { return lane() >> team_bits; }
  CALKIT_DEVICE int member() const { return lane() & (team_size() - 1); }
};

// How `width` columns are cut: the narrowest team that covers them, or else several strips.
struct Strips : Teams {
  int64_t width;
  int count;

  explicit Strips(int64_t width, int most_bits = kWarpBits) : width(width) {
    while (team_bits < most_bits && (4 << team_bits) < width) ++team_bits;
    count = ceil_div(width, 4 << team_bits);
  }
};

// A lane's columns. If rows are aligned they are adjacent and move as 16 bytes; if not, they lie a team apart,
// so that a team's accesses still coalesce.
template <bool Aligned>
class Columns {
 public:
  CALKIT_DEVICE Columns(const Strips& strips, int strip)
      : first_(int64_t(strip) * 4 * strips.team_size() + strips.member() * (Aligned ? 4 : 1)),
        step_(Aligned ? 1 : strips.team_size()),
        room_(least(strips.width - first_, 4 * kWarp)) {}

  CALKIT_DEVICE int64_t operator[](int index) const { return first_ + index * step_; }
  CALKIT_DEVICE bool has(int index) const { return (Aligned ? 0 : index * step_) < room_; }

  CALKIT_DEVICE Quad load(const float* row) const {
    Quad quad{};
    if constexpr (Aligned) {
      if (has(0)) {
        const float4 whole = *reinterpret_cast<const float4*>(row + first_);
        quad = {{whole.x, whole.y, whole.z, whole.w}};
      }
    } else {
      CALKIT_UNROLL
      for (int index = 0; index < 4; ++index)
        if (has(index)) quad.at[index] = row[(*this)[index]];
    }
    return quad;
  }

  CALKIT_DEVICE void store(float* row, const Quad& quad) const {
    if constexpr (Aligned) {
      if (has(0)) *reinterpret_cast<float4*>(row + first_) = {quad.at[0], quad.at[1], quad.at[2], quad.at[3]};
    } else {
      CALKIT_UNROLL
      for (int index = 0; index < 4; ++index)
        if (has(index)) row[(*this)[index]] = quad.at[index];
    }
  }

  // `value` times the activation's slope at `at`; `counter` is that of the row's column 0.
  CALKIT_DEVICE Quad activate(const Activation& activation, Quad value, const Quad& at, uint32_t counter) const {
    const auto apply = [&](const Activation& known) {
      CALKIT_UNROLL
      for (int index = 0; index < 4; ++index)
        value.at[index] = known.apply(value.at[index], at.at[index], counter + uint32_t((*this)[index]));
    };
    // One branch for the four; nvcc would make one for each.
    if (activation.threshold) apply(activation);
    else apply({activation.relu, 0, 0, 1.f});
    return value;
  }

 private:
  int64_t first_;
  int step_, room_;
};

// to + factor * from
CALKIT_DEVICE Quad add_scaled(Quad to, float factor, const Quad& from) {
  CALKIT_UNROLL
  for (int index = 0; index < 4; ++index) to.at[index] += factor * from.at[index];
  return to;
}

CALKIT_DEVICE float dot(const Quad& a, const Quad& b) {
  return a.at[0] * b.at[0] + a.at[1] * b.at[1] + a.at[2] * b.at[2] + a.at[3] * b.at[3];
}

CALKIT_DEVICE Quad merged(Quad a, Quad b) { return add_scaled(a, 1.f, b); }

CALKIT_DEVICE Quad across_teams(Quad sum, const Teams& teams) {
  CALKIT_UNROLL
  for (int index = 0; index < 4; ++index) sum.at[index] = warp_sum(sum.at[index], teams.team_size());
  return sum;
}

// Calls body with whether `width` columns of each matrix can move 16 bytes at a time, as a compile-time constant.
template <class Body>
void with_alignment(int64_t width, std::initializer_list<Matrix> matrices, Body body) {
  const auto is_aligned = [](const Matrix& matrix) { return uintptr_t(matrix.data) % 16 == 0 && matrix.stride % 4 == 0; };
  if (width % 4 == 0 && std::all_of(matrices.begin(), matrices.end(), is_aligned)) body(std::true_type{});
  else body(std::false_type{});
}

}  // namespace calkit::CALKIT_ISA
