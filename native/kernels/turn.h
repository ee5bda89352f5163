// Turns a vector towards a random direction. `dunnock/plan/turning.py` says the same in NumPy.
#pragma once

#include "kernels/kernels.h"
#include "kernels/rowwise.h"
#include "simd/functions.h"

namespace dunnock::DUNNOCK_ISA {

// Draws `first` to `first + kLanes` of a stream, strictly between 0 and 1. The hash is the
// finaliser of MurmurHash3.
DUNNOCK_INLINE Floats uniforms(uint32_t stream, int first) {
  Bits bits = stream + (Bits)(lane_numbers() + first) * 0x9e3779b9u;
  bits = (bits ^ bits >> 16) * 0x85ebca6bu;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
  bits ^= bits >> 16;
  return (__builtin_convertvector((Ints)(bits >> 9), Floats) + 0.5f) * 0x1p-23f;
}

// The Box-Muller transform. Pair i is elements i and i + pairs, whatever the width of a vector.
inline void fill_gaussian(uint64_t key, int pairs, float* output) {
  for_each_vector(pairs, [&](int i, int count) DUNNOCK_INLINE_LAMBDA {
    const Floats radius = square_root(-2.0f * log(uniforms(uint32_t(key), i)));
    // Half the bearing is within a right angle of 0, where short series are enough.
    const Floats half = (uniforms(uint32_t(key >> 32), i) - 0.5f) * 3.14159265f;
    const Floats square = half * half;
    const Floats sin = half * polynomial(square, 1.0f, -1.0f / 6, 1.0f / 120, -1.0f / 5040,
                                         1.0f / 362880, -1.0f / 39916800);
    const Floats cos = polynomial(square, 1.0f, -0.5f, 1.0f / 24, -1.0f / 720, 1.0f / 40320,
                                  -1.0f / 3628800, 1.0f / 479001600);
    store(output + i, radius * (cos * cos - sin * sin), count);
    store(output + pairs + i, radius * (2.0f * sin * cos), count);
  });
}

DUNNOCK_INLINE float inner_product(const float* a, const float* b, int size) {
  Floats sum = {};
  for_each_vector(size, [&](int i, int count) DUNNOCK_INLINE_LAMBDA {
    sum = multiply_add(load(a + i, count), load(b + i, count), sum);
  });
  return sum_of_lanes(sum);
}

// output = a * x + b * y
DUNNOCK_INLINE void blend(float a, const float* x, float b, const float* y, int size,
                          float* output) {
  for_each_vector(size, [&](int i, int count) DUNNOCK_INLINE_LAMBDA {
    store(output + i, multiply_add(splat(a), load(x + i, count), b * load(y + i, count)), count);
  });
}

inline void turn(uint64_t key, float angle, float* vector, int size, float* scratch) {
  const float squares = inner_product(vector, vector, size);
  if (!(squares >= 0x1p-126f && squares < kInfinity)) return;
  float* aside = scratch;
  fill_gaussian(key, divide_up(size, 2), aside);
  blend(-inner_product(aside, vector, size) / squares, vector, 1.0f, aside, size, aside);
  const float aside_squares = inner_product(aside, aside, size);
  if (aside_squares == 0) return;
  const float stretch = __builtin_sqrtf(squares) / __builtin_sqrtf(aside_squares);
  blend(__builtin_cosf(angle), vector, __builtin_sinf(angle) * stretch, aside, size, vector);
}

}  // namespace dunnock::DUNNOCK_ISA
