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
constexpr bool kByLane = false;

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

DUNNOCK_INLINE Floats dot(Floats weights, Floats inputs, Floats sum) {
  return multiply_add(weights, inputs, sum);
}

// Integer products, as kernels/integers.h describes them.
constexpr bool kWideSums = true;
constexpr int kWeightOffset = 128;

DUNNOCK_INLINE Ints dot(Ints codes, Ints activations, Ints sum) {
#ifdef DUNNOCK_EMULATED
  sum = (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)codes, (__m512i)activations);
#else
  // Given the intrinsic, GCC copies the sum at every step.
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(activations));
#endif
  return sum;
}

// A group's sum fits 16 bits, so `dpwssd` can scale it, once the factor's upper half is zero.
DUNNOCK_INLINE Ints load_factors(const char* multipliers) {
#ifdef DUNNOCK_EMULATED
  return __builtin_convertvector(read<Bytes>(multipliers), Ints);
#else
  return (Ints)_mm512_cvtepi8_epi32(read<__m128i>(multipliers)) & 0xffff;
#endif
}

DUNNOCK_INLINE Ints add_scaled(Ints sum, Ints factors, Ints total) {
#ifdef DUNNOCK_EMULATED
  return total + ((Ints)((Bits)sum << 16) >> 16) * factors;
#else
  return (Ints)_mm512_dpwssd_epi32((__m512i)total, (__m512i)sum, (__m512i)factors);
#endif
}

}  // namespace dunnock::DUNNOCK_ISA
