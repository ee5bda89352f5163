// 64-bit Arm with the dot-product extension: thirty-two 128-bit registers.
#pragma once

#include <arm_neon.h>

namespace dunnock::DUNNOCK_ISA {
constexpr int kLanes = 4;
}

#include "simd/types.h"

namespace dunnock::DUNNOCK_ISA {

// Each row also holds a register of inputs, so a sixth would leave too few to unpack weights in.
constexpr int kTileRows = 5;    // most rows of activations in a tile
constexpr int kTileSums = 24;   // most registers of sums in a tile
constexpr bool kByLane = true;  // see `dot_by_lane`

DUNNOCK_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return vfmaq_f32(sum, a, b); }
DUNNOCK_INLINE Floats widen_halves(Halves halves) { return vcvt_f32_f16((float16x4_t)halves); }
DUNNOCK_INLINE Halves narrow_to_halves(Floats values) { return (Halves)vcvt_f16_f32(values); }

DUNNOCK_INLINE Floats load_first(const float* source, int count, float filler) {
  return load_by_lane(source, count, filler);
}
DUNNOCK_INLINE void store_first(float* target, Floats values, int count) {
  store_by_lane(target, values, count);
}

DUNNOCK_INLINE Floats dot(Floats weights, Floats inputs, Floats sum) {
  return multiply_add(weights, inputs, sum);
}

// Integer products, as kernels/integers.h describes them. `sdot` takes signed bytes on both sides.
constexpr bool kWideSums = true;
constexpr int kWeightOffset = 0;

DUNNOCK_INLINE Ints dot(Ints codes, Ints activations, Ints sum) {
  return vdotq_s32(sum, (int8x16_t)codes, (int8x16_t)activations);
}

// A tile uses nearly every register. Given the intrinsics, GCC and Clang both reorder its products
// and then spill sums; the instructions are spelled out, and volatile, to keep them as written.
template <int kLane>
DUNNOCK_INLINE Floats dot_lane(Floats weights, Floats inputs, Floats sum) {
  __asm__ volatile("fmla %0.4s, %1.4s, %2.s[%3]"
                   : "+w"(sum)
                   : "w"(weights), "w"(inputs), "n"(kLane));
  return sum;
}
template <int kLane>
DUNNOCK_INLINE Ints dot_lane(Ints codes, Ints activations, Ints sum) {
  __asm__ volatile("sdot %0.4s, %1.16b, %2.4b[%3]"
                   : "+w"(sum)
                   : "w"(codes), "w"(activations), "n"(kLane));
  return sum;
}

// `dot` with one lane of the inputs in every lane. Callers unroll until only one case is left.
template <class Vector>
DUNNOCK_INLINE Vector dot_by_lane(Vector weights, Vector inputs, int lane, Vector sum) {
  switch (lane) {
    case 0: return dot_lane<0>(weights, inputs, sum);
    case 1: return dot_lane<1>(weights, inputs, sum);
    case 2: return dot_lane<2>(weights, inputs, sum);
    default: return dot_lane<3>(weights, inputs, sum);
  }
}

DUNNOCK_INLINE Ints load_factors(const char* multipliers) {
  const int8x8_t bytes = vcreate_s8(read<uint32_t>(multipliers));
  return vmovl_s16(vget_low_s16(vmovl_s8(bytes)));
}

DUNNOCK_INLINE Ints add_scaled(Ints sum, Ints factors, Ints total) {
  return (Ints)((Bits)total + (Bits)sum * (Bits)factors);
}

}  // namespace dunnock::DUNNOCK_ISA
