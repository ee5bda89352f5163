// Any CPU: 128-bit vectors that the compiler lowers to whatever the baseline offers.
#pragma once

namespace dunnock::DUNNOCK_ISA {
constexpr int kLanes = 4;
}

#include "simd/types.h"

namespace dunnock::DUNNOCK_ISA {

constexpr int kTileRows = 4;  // most rows of activations in a tile
constexpr int kTileSums = 8;  // most registers of sums in a tile

// Rounded twice: a fused one would be a library call on the CPUs that need this file.
DUNNOCK_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return a * b + sum; }

DUNNOCK_INLINE Floats widen_halves(Halves halves) {
  const Bits bits = __builtin_convertvector(halves, Bits);
  const Bits magnitude = (bits & 0x7fffu) << 13;
  // The product moves the exponent's bias from 15 to 127, and normalises subnormals on the way.
  const Bits finite = (Bits)((Floats)magnitude * 0x1p112f);
  const Bits result = (bits & 0x7c00u) == 0x7c00u ? magnitude | 0x7f800000u : finite;
  return (Floats)(result | (bits & 0x8000u) << 16);
}

// Rounds to nearest even. Values are NaN or within float16's range.
DUNNOCK_INLINE Halves narrow_to_halves(Floats values) {
  const Bits magnitude = (Bits)values & 0x7fffffffu;
  // The last place of 0.5 is 2^-24, the spacing of subnormal halves, so the addition rounds to it.
  const Bits subnormal = (Bits)((Floats)magnitude + 0.5f) - (Bits)splat(0.5f);
  const Bits normal = (magnitude - (112u << 23) + 0xfffu + (magnitude >> 13 & 1u)) >> 13;
  Bits result = (Floats)magnitude < 0x1p-14f ? subnormal : normal;
  result = values != values ? Bits{} + 0x7e00u : result;
  return __builtin_convertvector(result | ((Bits)values >> 16 & 0x8000u), Halves);
}

DUNNOCK_INLINE Floats load_first(const float* source, int count, float filler) {
  return load_by_lane(source, count, filler);
}
DUNNOCK_INLINE void store_first(float* target, Floats values, int count) {
  store_by_lane(target, values, count);
}

// The integer dot product. One step multiplies kDotInputs inputs into every lane.
using Activation = int16_t;
constexpr int kDotInputs = 1;
constexpr int kWeightOffset = 0;

DUNNOCK_INLINE Ints load_codes(const char* codes) {
  return __builtin_convertvector(read<Bytes>(codes), Ints);
}
DUNNOCK_INLINE Ints splat_activations(const Activation* source) { return splat(int32_t{*source}); }
DUNNOCK_INLINE Ints dot(Ints codes, Ints activations, Ints sum) {
  return sum + codes * activations;
}

DUNNOCK_INLINE Floats dot(Floats weights, Floats inputs, Floats sum) {
  return multiply_add(weights, inputs, sum);
}

// Four planes of unsigned bytes, each at most 2, times four groups of signed bytes.
DUNNOCK_INLINE Ints dot_planes(const Bits (&planes)[4], const Ints (&groups)[4], Ints sum) {
  DUNNOCK_UNROLL
  for (int plane = 0; plane < 4; ++plane) {
    DUNNOCK_UNROLL
    for (int shift = 24; shift >= 0; shift -= 8) {
      sum += (Ints)(planes[plane] << shift >> 24) * ((Ints)((Bits)groups[plane] << shift) >> 24);
    }
  }
  return sum;
}

}  // namespace dunnock::DUNNOCK_ISA
