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

// The integer dot product. Weights widen to 16 bits: that is as fast as multiplying bytes here,
// cannot saturate as `maddubs` does, and leaves activations far more than 8 bits.
using Activation = int16_t;
constexpr int kDotInputs = 2;
constexpr int kWeightOffset = 0;

DUNNOCK_INLINE Ints load_codes(const char* codes) {
  return (Ints)_mm256_cvtepi8_epi16(read<__m128i>(codes));
}
DUNNOCK_INLINE Ints splat_activations(const Activation* source) {
  return splat(read<int32_t>(source));
}

// A tile uses all sixteen registers. Given the intrinsics, GCC moves sums between them and spills
// some, which costs up to a third; the instructions are spelled out to keep each sum in place.
DUNNOCK_INLINE Ints dot(Ints codes, Ints activations, Ints sum) {
#ifdef DUNNOCK_EMULATED
  sum += (Ints)_mm256_madd_epi16((__m256i)codes, (__m256i)activations);
#else
  Ints product;
  __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
          : "+x"(sum), "=x"(product)
          : "x"(codes), "x"(activations));
#endif
  return sum;
}

#ifdef DUNNOCK_PAIRS_PRODUCTS
// (a + y)(b + x) in place of ax + by: one product, and two additions more.
DUNNOCK_INLINE Ints dot_crossed(Ints a, Ints b, Ints x, Ints y, Ints sum) {
  Ints left, right;
  __asm__("vpaddw %6, %3, %1\n\tvpaddw %5, %4, %2\n\tvpmaddwd %2, %1, %1\n\tvpaddd %1, %0, %0"
          : "+x"(sum), "=&x"(left), "=&x"(right)
          : "x"(a), "x"(b), "x"(x), "x"(y));
  return sum;
}
#endif

DUNNOCK_INLINE Floats dot(Floats weights, Floats inputs, Floats sum) {
#ifdef DUNNOCK_EMULATED
  sum = multiply_add(weights, inputs, sum);
#else
  __asm__("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(inputs));
#endif
  return sum;
}

// Four planes of unsigned bytes, each at most 2, times four groups of signed bytes.
// Such small products cannot saturate, so they are added in 16 bits and widened once.
DUNNOCK_INLINE Ints dot_planes(const Bits (&planes)[4], const Ints (&groups)[4], Ints sum) {
  const auto product = [&](int plane) {
    return _mm256_maddubs_epi16((__m256i)planes[plane], (__m256i)groups[plane]);
  };
  const __m256i shorts = _mm256_add_epi16(_mm256_add_epi16(product(0), product(1)),
                                          _mm256_add_epi16(product(2), product(3)));
  return dot((Ints)shorts, splat(0x00010001), sum);
}

}  // namespace dunnock::DUNNOCK_ISA
