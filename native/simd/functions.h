// Transcendental functions on vectors, to about 2e-7. NaN goes in, NaN comes out.
#pragma once

#include "simd/vector.h"

namespace dunnock::DUNNOCK_ISA {

// Coefficients run from the constant term up.
template <class... Rest>
DUNNOCK_INLINE Floats polynomial(Floats x, float constant, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(constant);
  } else {
    return multiply_add(polynomial(x, rest...), x, splat(constant));
  }
}

// e^x for x <= 0. Exactly 0 below -87, so a masked score weighs nothing and no subnormal arises.
DUNNOCK_INLINE Floats exp_of_negative(Floats x) {
  const Floats biased = multiply_add(x, splat(1.44269504f), splat(kRoundingBias));
  const Floats octaves = biased - kRoundingBias;
  // ln 2 in two parts, the first so short that its product is exact even without FMA.
  Floats rest = multiply_add(octaves, splat(-0.693359375f), x);
  rest = multiply_add(octaves, splat(2.12194440e-4f), rest);
  const Floats near_one =
      polynomial(rest, 1.0f, 1.0f, 0.5f, 1.0f / 6, 1.0f / 24, 1.0f / 120, 1.0f / 720, 1.0f / 5040);
  const Floats power_of_two = (Floats)(((Bits)biased + 127u) << 23);
  return x < -87.0f ? Floats{} : near_one * power_of_two;
}

DUNNOCK_INLINE Floats sigmoid(Floats x) {
  const Floats decay = exp_of_negative(-magnitude(x));
  return (x < 0.0f ? decay : splat(1.0f)) / (1.0f + decay);
}

DUNNOCK_INLINE Floats tanh(Floats x) {
  const Floats size = magnitude(x);
  const Floats decay = exp_of_negative(-2.0f * size);
  // Near zero 1 - decay cancels, so the Taylor series takes over.
  const Floats series =
      size * polynomial(x * x, 1.0f, -1.0f / 3, 2.0f / 15, -17.0f / 315, 62.0f / 2835);
  return with_sign_of(size < 0.25f ? series : (1.0f - decay) / (1.0f + decay), x);
}

// x times the normal distribution function, whose tail is Abramowitz and Stegun's formula 7.1.26.
DUNNOCK_INLINE Floats gelu(Floats x) {
  const Floats z = magnitude(x) * 0.707106781f;
  const Floats t = 1.0f / multiply_add(z, splat(0.3275911f), splat(1.0f));
  const Floats series =
      polynomial(t, 0.254829592f, -0.284496736f, 1.421413741f, -1.453152027f, 1.061405429f);
  const Floats tail = 0.5f * t * series * exp_of_negative(-z * z);
  return x * (x < 0.0f ? tail : 1.0f - tail);
}

// (1 + tanh u) / 2 is the sigmoid of 2u.
DUNNOCK_INLINE Floats gelu_tanh(Floats x) {
  constexpr float kTwiceRoot = 1.59576912f;  // 2 sqrt(2 / pi)
  return x * sigmoid(x * polynomial(x * x, kTwiceRoot, kTwiceRoot * 0.044715f));
}

}  // namespace dunnock::DUNNOCK_ISA
