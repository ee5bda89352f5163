// The rotation that comes before rounding to integers.
//
// A few huge channels would take all of a row's integer range. Flipping fixed signs and applying a
// Hadamard matrix to each block spreads them out. The map is orthogonal and applied to weights and
// activations alike, so products are unchanged. `dunnock/plan/weights.py` defines the same map.
#pragma once

#include "kernels/codecs.h"

namespace dunnock::DUNNOCK_ISA {

// Bit i flips input i of each block. Without the flips, an all-positive block would become one
// huge coefficient.
constexpr uint64_t kSignFlips = 0x6a09e667f3bcc908;
constexpr int kBlockVectors = kRotationBlock / kLanes;

// 1/8 makes the 64 x 64 Hadamard matrix orthogonal.
DUNNOCK_INLINE Floats signed_eighths(int vector) {
  const Ints flips = splat(static_cast<int32_t>(kSignFlips >> vector * kLanes & 0xffff));
  return (flips >> lane_numbers() & 1) != 0 ? splat(-0.125f) : splat(0.125f);
}

template <int kDistance = 1>
DUNNOCK_INLINE Floats mix_lanes(Floats values) {
  if constexpr (kDistance == kLanes) {
    return values;
  } else {
    const Floats signs = (lane_numbers() & kDistance) != 0 ? splat(-1.0f) : splat(1.0f);
    return mix_lanes<2 * kDistance>(multiply_add(values, signs, swap_lanes<kDistance>(values)));
  }
}

DUNNOCK_INLINE void hadamard(Floats (&block)[kBlockVectors]) {
  DUNNOCK_UNROLL
  for (Floats& vector : block) vector = mix_lanes(vector);
  DUNNOCK_UNROLL
  for (int distance = 1; distance < kBlockVectors; distance *= 2) {
    DUNNOCK_UNROLL
    for (int low = 0; low < kBlockVectors; ++low) {
      if (low & distance) continue;
      const Floats a = block[low], b = block[low + distance];
      block[low] = a + b;
      block[low + distance] = a - b;
    }
  }
}

// Writes whole blocks, and returns the largest magnitude, or NaN if there is one. `rotated` may be
// `row`.
inline float rotate(const float* row, int columns, float* rotated) {
  Ints largest = {};  // magnitudes compare as integers, where NaN ranks highest
  for (int start = 0; start < columns; start += kRotationBlock) {
    const float* source = row + start;
    float padded[kRotationBlock];
    if (const int left = columns - start; left < kRotationBlock) {
      __builtin_memset(padded, 0, sizeof padded);
      __builtin_memcpy(padded, source, left * sizeof(float));
      source = padded;
    }
    Floats block[kBlockVectors];
    DUNNOCK_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) {
      block[v] = load(source + v * kLanes) * signed_eighths(v);
    }
    hadamard(block);
    DUNNOCK_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) {
      store(rotated + start + v * kLanes, block[v]);
      largest = larger(largest, (Ints)magnitude(block[v]));
    }
  }
  const int32_t bits = largest_lane(largest);
  return read<float>(&bits);
}

// Undoes `rotate` on whole blocks, in place.
inline void rotate_back(float* row, int columns) {
  for (int start = 0; start < columns; start += kRotationBlock) {
    Floats block[kBlockVectors];
    DUNNOCK_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) block[v] = load(row + start + v * kLanes);
    hadamard(block);
    DUNNOCK_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) {
      store(row + start + v * kLanes, block[v] * signed_eighths(v));
    }
  }
}

}  // namespace dunnock::DUNNOCK_ISA
