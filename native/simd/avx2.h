// AVX2 with FMA and F16C: sixteen 256-bit registers.
#pragma once

#include "simd/x86.h"

namespace dunnock::DUNNOCK_ISA {
constexpr int kLanes = 8;
}

#include "simd/types.h"

namespace dunnock::DUNNOCK_ISA {

constexpr int kTileRows = 6;   // most rows of activations in a tile
constexpr int kTileSums = 12;  // most registers of sums in a tile
constexpr bool kByLane = false;

DUNNOCK_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
  return (Floats)_mm256_fmadd_ps((__m256)a, (__m256)b, (__m256)sum);
}
DUNNOCK_INLINE Floats widen_halves(Halves halves) {
  return (Floats)_mm256_cvtph_ps((__m128i)halves);
}
DUNNOCK_INLINE Halves narrow_to_halves(Floats values) {
  return (Halves)_mm256_cvtps_ph((__m256)values, _MM_FROUND_TO_NEAREST_INT);
}

DUNNOCK_INLINE Floats load_first(const float* source, int count, float filler) {
#ifdef DUNNOCK_EMULATED
  return load_by_lane(source, count, filler);
#else
  const Ints used = lane_numbers() < count;
  return used != 0 ? (Floats)_mm256_maskload_ps(source, (__m256i)used) : splat(filler);
#endif
}
DUNNOCK_INLINE void store_first(float* target, Floats values, int count) {
#ifdef DUNNOCK_EMULATED
  store_by_lane(target, values, count);
#else
  _mm256_maskstore_ps(target, (__m256i)(lane_numbers() < count), (__m256)values);
#endif
}

// A tile uses all sixteen registers. Given the intrinsics, GCC moves sums between them and spills
// some, which costs up to a third; the instructions are spelled out to keep each sum in place.
DUNNOCK_INLINE Floats dot(Floats weights, Floats inputs, Floats sum) {
#ifdef DUNNOCK_EMULATED
  sum = multiply_add(weights, inputs, sum);
#else
  __asm__("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(inputs));
#endif
  return sum;
}

// Integer products, as kernels/integers.h describes them.
constexpr bool kWideSums = false;
constexpr int kWeightOffset = 128;

DUNNOCK_INLINE Ints dot(Ints codes, Ints activations, Ints sum) {
#ifdef DUNNOCK_EMULATED
  sum =
      (Ints)((PairBits)sum + (PairBits)_mm256_maddubs_epi16((__m256i)codes, (__m256i)activations));
#else
  Ints product;
  __asm__("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
          : "+x"(sum), "=x"(product)
          : "x"(codes), "x"(activations));
#endif
  return sum;
}

DUNNOCK_INLINE Ints load_factors(const char* multipliers) {
  const __m128i bytes = _mm_cvtsi64_si128(read<int64_t>(multipliers));
  return (Ints)_mm256_cvtepi8_epi16(_mm_unpacklo_epi8(bytes, bytes));
}

DUNNOCK_INLINE Ints add_scaled(Ints sum, Ints factors, Ints total) {
  return (Ints)((Bits)total + (Bits)_mm256_madd_epi16((__m256i)sum, (__m256i)factors));
}

}  // namespace dunnock::DUNNOCK_ISA
