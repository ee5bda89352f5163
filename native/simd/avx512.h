// AVX-512 with VNNI: thirty-two 512-bit registers.
#pragma once

#include "simd/x86.h"

namespace dunnock::DUNNOCK_ISA {
constexpr int kLanes = 16;
}

#include "simd/types.h"

namespace dunnock::DUNNOCK_ISA {

constexpr int kTileRows = 6;   // most rows of activations in a tile
constexpr int kTileSums = 24;  // most registers of sums in a tile

DUNNOCK_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
  return (Floats)_mm512_fmadd_ps((__m512)a, (__m512)b, (__m512)sum);
}
DUNNOCK_INLINE Floats widen_halves(Halves halves) {
  return (Floats)_mm512_cvtph_ps((__m256i)halves);
}
DUNNOCK_INLINE Halves narrow_to_halves(Floats values) {
  return (Halves)_mm512_cvtps_ph((__m512)values, _MM_FROUND_TO_NEAREST_INT);
}

DUNNOCK_INLINE Floats load_first(const float* source, int count, float filler) {
#ifdef DUNNOCK_EMULATED
  return load_by_lane(source, count, filler);
#else
  return (Floats)_mm512_mask_loadu_ps((__m512)splat(filler), (1u << count) - 1, source);
#endif
}
DUNNOCK_INLINE void store_first(float* target, Floats values, int count) {
#ifdef DUNNOCK_EMULATED
  store_by_lane(target, values, count);
#else
  _mm512_mask_storeu_ps(target, (1u << count) - 1, (__m512)values);
#endif
}

// The integer dot product. `dpbusd` multiplies unsigned by signed bytes, so weights are stored
// offset by 128, and each sum starts from -128 times the sum of its activations.
using Activation = int8_t;
constexpr int kDotInputs = 4;
constexpr int kWeightOffset = 128;

DUNNOCK_INLINE Ints load_codes(const char* codes) { return read<Ints>(codes); }
DUNNOCK_INLINE Ints splat_activations(const Activation* source) {
  return splat(read<int32_t>(source));
}
DUNNOCK_INLINE Ints dot(Ints codes, Ints activations, Ints sum) {
  sum = (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)codes, (__m512i)activations);
#ifndef DUNNOCK_EMULATED
  __asm__("" : "+v"(sum));  // keeps GCC from copying the sum at every step
#endif
  return sum;
}

DUNNOCK_INLINE Floats dot(Floats weights, Floats inputs, Floats sum) {
  return multiply_add(weights, inputs, sum);
}

// Four planes of unsigned bytes, each at most 2, times four groups of signed bytes.
DUNNOCK_INLINE Ints dot_planes(const Bits (&planes)[4], const Ints (&groups)[4], Ints sum) {
  DUNNOCK_UNROLL
  for (int plane = 0; plane < 4; ++plane) sum = dot((Ints)planes[plane], groups[plane], sum);
  return sum;
}

}  // namespace dunnock::DUNNOCK_ISA
