// Elementary functions on vectors, accurate to a few parts in ten million.
#pragma once

#include "cpu/simd.h"

namespace calkit::CALKIT_ISA {

CALKIT_INLINE Vec magnitude(Vec x) { return Vec(Bits(x) & 0x7FFFFFFFu); }

// e^x for x <= 0. It is 0 below e^-60, so that products of it do not become slow subnormal numbers.
CALKIT_INLINE Vec exp_of_negative(Vec x) {
  constexpr float kRounder = 12582912.f;  // adding 1.5 * 2^23 leaves the nearest integer in the low bits
  const Vec shifted = x * 1.44269504f + kRounder, power = shifted - kRounder;
  const Vec r = x - power * 0.693359375f + power * 2.12194440e-4f;
  const Vec series = 1.f + r * (1.f + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f))))));
  return x < -60.f ? Vec{} : series * Vec((Bits(shifted) + 127u) << 23);
}

// ln(1 + x) for x in [0, 1], as 2 artanh(x / (2 + x)).
CALKIT_INLINE Vec log1p_of_unit(Vec x) {
  const Vec t = x / (2.f + x), s = t * t;
  return 2.f * t * (1.f + s * (1 / 3.f + s * (1 / 5.f + s * (1 / 7.f + s * (1 / 9.f + s * (1 / 11.f + s * (1 / 13.f)))))));
}

CALKIT_INLINE Vec softplus(Vec x) { return (x > 0.f ? x : Vec{}) + log1p_of_unit(exp_of_negative(-magnitude(x))); }

CALKIT_INLINE Vec sigmoid(Vec x) {
  const Vec small = exp_of_negative(-magnitude(x));
  return (x > 0.f ? splat(1.f) : small) / (1.f + small);
}

CALKIT_INLINE Vec normal_density(Vec x) { return 0.39894228f * exp_of_negative(-0.5f * x * x); }

// Abramowitz and Stegun's formula 26.2.17.
CALKIT_INLINE Vec normal_cdf(Vec x) {
  const Vec t = 1.f / (1.f + 0.2316419f * magnitude(x));
  const Vec tail = normal_density(x) * t *
                   (0.319381530f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
  return x > 0.f ? 1.f - tail : tail;
}

}  // namespace calkit::CALKIT_ISA
