// Any CPU: 128-bit vectors that the compiler lowers to whatever the baseline offers.
#pragma once

namespace dunnock::DUNNOCK_ISA {
constexpr int kLanes = 4;
}

#include "simd/types.h"

namespace dunnock::DUNNOCK_ISA {

constexpr int kTileRows = 4;  // most rows of activations in a tile
constexpr int kTileSums = 8;  // most registers of sums in a tile
constexpr bool kByLane = false;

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

DUNNOCK_INLINE Floats dot(Floats weights, Floats inputs, Floats sum) {
  return multiply_add(weights, inputs, sum);
}

// Integer products, as kernels/integers.h describes them. Every baseline multiplies 16-bit words.
constexpr bool kWideSums = false;
constexpr int kWeightOffset = 128;

DUNNOCK_INLINE Ints dot(Ints codes, Ints activations, Ints sum) {
  const PairBits weights = (PairBits)codes;
  const PairBits even = (PairBits)((Pairs)((PairBits)activations << 8) >> 8);
  const PairBits odd = (PairBits)((Pairs)activations >> 8);
  return (Ints)((PairBits)sum + (weights & 0xff) * even + (weights >> 8) * odd);
}

DUNNOCK_INLINE Ints load_factors(const char* multipliers) {
  const Bits factors = (Bits) __builtin_convertvector(read<Bytes>(multipliers), Ints);
  return (Ints)(factors << 16 | (factors & 0xffff));
}

DUNNOCK_INLINE Ints add_scaled(Ints sum, Ints factors, Ints total) {
  const auto low = [](Ints pairs) { return (Ints)((Bits)pairs << 16) >> 16; };
  return (Ints)((Bits)total + (Bits)(low(sum) * low(factors)) +
                (Bits)((sum >> 16) * (factors >> 16)));
}

}  // namespace dunnock::DUNNOCK_ISA
