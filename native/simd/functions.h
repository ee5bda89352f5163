// Functions on vectors, to a few units in the last place. NaN goes in, NaN comes out, and
// infinities and other edges are as in NumPy.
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

DUNNOCK_INLINE Floats maximum(Floats a, Floats b) { return a != a ? a : larger(a, b); }
DUNNOCK_INLINE Floats minimum(Floats a, Floats b) { return a != a ? a : smaller(a, b); }

// Ties go to even. From 2^23 on, every float is whole.
DUNNOCK_INLINE Floats round(Floats x) {
  const Floats size = magnitude(x);
  return size < 0x1p23f ? with_sign_of((size + 0x1p23f) - 0x1p23f, x) : x;
}

DUNNOCK_INLINE Floats floor(Floats x) {
  const Floats nearest = round(x);
  return nearest > x ? nearest - 1.0f : nearest;
}

// Towards zero. Whatever does not fit becomes the most negative integer, which no table accepts.
DUNNOCK_INLINE Ints truncate(Floats x) {
  return __builtin_convertvector(magnitude(x) < 0x1p31f ? x : splat(-0x1p31f), Ints);
}

// ln 2 in two parts, the first so short that its products are exact even without FMA.
constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;

// x = octaves * ln 2 + rest
struct Octaves {
  Ints octaves;
  Floats rest;

  DUNNOCK_INLINE explicit Octaves(Floats x) {
    const Floats biased = multiply_add(x, splat(1.44269504f), splat(kRoundingBias));
    const Floats whole = biased - kRoundingBias;
    octaves = (Ints)((Bits)biased - (Bits)splat(kRoundingBias));
    rest = multiply_add(whole, splat(-kLn2Low), multiply_add(whole, splat(-kLn2High), x));
  }

  DUNNOCK_INLINE Floats exp_of_rest() const {
    return polynomial(rest, 1.0f, 1.0f, 0.5f, 1.0f / 6, 1.0f / 24, 1.0f / 120, 1.0f / 720,
                      1.0f / 5040);
  }
};

// For exponents from -126 to 127.
DUNNOCK_INLINE Floats power_of_two(Ints exponent) {
  return (Floats)(((Bits)exponent + 127u) << 23);
}

// e^x for x <= 0. Exactly 0 below -87, so a masked score weighs nothing and no subnormal arises.
DUNNOCK_INLINE Floats exp_of_negative(Floats x) {
  const Octaves split(x);
  return x < -87.0f ? Floats{} : split.exp_of_rest() * power_of_two(split.octaves);
}

// Scaled in two steps, which reach subnormals and infinity. What vanishes is set to 0 and not
// computed, as an underflow costs a hundred cycles.
DUNNOCK_INLINE Floats exp(Floats x) {
  const Ints vanishes = x < -104.0f;
  const Octaves split(vanishes ? Floats{} : smaller(splat(89.0f), x));
  const Ints half = split.octaves >> 1;
  const Floats result =
      split.exp_of_rest() * power_of_two(half) * power_of_two(split.octaves - half);
  return vanishes ? Floats{} : result;
}

DUNNOCK_INLINE Floats expm1(Floats x) {
  const Octaves split(larger(splat(-20.0f), smaller(splat(89.0f), x)));
  const Floats rest = split.rest;
  const Floats series =
      polynomial(rest, 0.5f, 1.0f / 6, 1.0f / 24, 1.0f / 120, 1.0f / 720, 1.0f / 5040);
  const Floats small = multiply_add(rest * rest, series, rest);
  const Floats half = power_of_two(split.octaves - 1);  // of the scale, which may be 2^128
  return split.octaves == 0 ? small : 2.0f * multiply_add(half, small, half - 0.5f);
}

// x = 2^octaves * (1 + f), and log(1 + f) = 2 atanh(s) where s = f / (2 + f).
DUNNOCK_INLINE Floats log(Floats x) {
  const Ints subnormal = x < 0x1p-126f;
  const Bits bits = (Bits)(subnormal ? x * 0x1p24f : x);
  const Ints exponent = (Ints)(bits - (Bits)splat(0.707106781f)) >> 23;
  const Floats f = (Floats)(bits - ((Bits)exponent << 23)) - 1.0f;
  const Floats octaves = __builtin_convertvector(exponent - (subnormal & 24), Floats);
  const Floats s = f / (2.0f + f), square = s * s;
  const Floats series = square * polynomial(square, 2.0f / 3, 2.0f / 5, 2.0f / 7, 2.0f / 9);
  const Floats near_one = multiply_add(s, series - f, f);  // as 2s = f - sf
  const Floats finite =
      multiply_add(octaves, splat(kLn2High), multiply_add(octaves, splat(kLn2Low), near_one));
  const Floats edge = x == 0.0f ? splat(-kInfinity) : x < 0.0f ? splat(__builtin_nanf("")) : x;
  return ((x > 0.0f) & (x < kInfinity)) ? finite : edge;
}

// The second term restores what rounding 1 + x lost.
DUNNOCK_INLINE Floats log1p(Floats x) {
  const Floats sum = 1.0f + x, lost = (x - (sum - 1.0f)) / sum;
  return log(sum) + (lost == lost ? lost : Floats{});
}

DUNNOCK_INLINE Floats softplus(Floats x) { return larger(x, Floats{}) + log1p(exp(-magnitude(x))); }

// Least-squares fits: of erf(x) / x below 1, and of log erfc(x) from 1 to 4, where erf becomes 1.
DUNNOCK_INLINE Floats erf(Floats x) {
  const Floats size = smaller(splat(4.0f), magnitude(x));
  const Floats small =
      size * polynomial(size * size, 1.12837917f, -0.376126269f, 0.112835974f, -0.0268543264f,
                        0.00518930726f, -0.000801881168f, 7.8823458e-05f);
  const Floats log_tail =
      polynomial(size - 1.0f, -1.84960552f, -2.63896686f, -0.8431178f, -0.0415030449f,
                 0.00989524044f, -0.00182962738f, 0.000186549712f);
  return with_sign_of(size < 1.0f ? small : 1.0f - exp_of_negative(log_tail), x);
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
