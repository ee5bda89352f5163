// Rotation and rounding to integers.
//
// A few huge channels would take all of a row's integer range. Flipping fixed signs and applying a
// Hadamard matrix to each block spreads them out. The map is orthogonal and applied to weights and
// activations alike, so products are unchanged. `dunnock/plan/weights.py` defines the same map.
#pragma once

#include "kernels/pairing.h"

namespace dunnock::DUNNOCK_ISA {

// Bit i flips input i of each block. Without the flips, an all-positive block would become one
// huge coefficient.
constexpr uint64_t kSignFlips = 0x6a09e667f3bcc908;
constexpr int kBlockVectors = kRotationBlock / kLanes;

// What follows the codes of a row of rounded activations.
struct RoundedTail {
  float scale;
  int32_t initial_sum;  // cancels the offset of the stored weights, or the pairs of activations
};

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

// Rounds `count` values, a whole number of vectors, so that `largest` becomes `limit`. A value
// that is not finite leaves the scale so too, which spoils the product as it should.
template <class Code>
RoundedTail round_row(const float* values, int count, float largest, int limit, int weight_offset,
                      Code* codes) {
  // Below 1e-30 the reciprocal could overflow; such a row rounds to zeros.
  const float factor = largest > 1e-30f ? limit / largest : 0.0f;
  Bits sum = {};
  for (int i = 0; i < count; i += kLanes) {
    const Ints rounded = round_to_ints(load(values + i) * factor);
    const Shorts shorts = __builtin_convertvector(rounded, Shorts);
    if constexpr (sizeof(Code) == 1) {
      write(codes + i, __builtin_convertvector(shorts, Bytes));
    } else {
      write(codes + i, shorts);
    }
    sum += (Bits)rounded;
  }
  return {largest / limit, static_cast<int32_t>(0u - weight_offset * sum_of_lanes(sum))};
}

inline float round_weights(Format format, const void* row, int columns, float* scratch,
                           int8_t* codes) {
  with_float_codec(format, [&]<class Codec>(Codec) {
    widen_row<Codec>(static_cast<const typename Codec::Element*>(row), columns, scratch);
  });
  const float largest = rotate(scratch, columns, scratch);
  return round_row(scratch, in_whole_blocks(columns), largest, 127, 0, codes).scale;
}

// As many levels as the type holds, while a whole row's sum cannot overflow 32 bits.
inline int activation_limit(int columns) {
  // A word leaves room for a weight, which pairing adds to it.
  constexpr int kLargestCode = sizeof(Activation) == 1 ? INT8_MAX : INT16_MAX - 128;
  return smaller(kLargestCode, INT32_MAX / 128 / in_whole_blocks(columns));
}

template <class Codec>
constexpr int rounded_code_floats(int columns) {
  return in_whole_blocks(columns) * sizeof(typename Codec::Input) / sizeof(float);
}

inline int rounded_floats(Format format, int columns) {
  return sizeof(RoundedTail) / sizeof(float) + (format == Format::ternary
                                                    ? rounded_code_floats<TernaryCodec>(columns)
                                                    : rounded_code_floats<Int8Codec>(columns));
}

// As in BitNet's training: no rotation, and the largest magnitude, or 1e-5, becomes 127.
inline float copy_for_ternary(const float* row, int columns, float* padded) {
  Ints largest = (Ints)splat(1e-5f);
  for (int i = 0; i < in_whole_blocks(columns); i += kLanes) {
    const Floats values = i < columns ? load(row + i, columns - i) : Floats{};
    store(padded + i, values);
    largest = larger(largest, (Ints)magnitude(values));
  }
  const int32_t bits = largest_lane(largest);
  return read<float>(&bits);
}

inline void round_activations(Format format, const float* row, int columns, float* scratch,
                              float* rounded) {
  const auto round = [&]<class Codec>(Codec, float largest, int limit) {
    auto* codes = reinterpret_cast<typename Codec::Input*>(rounded);
    const int count = in_whole_blocks(columns);
    RoundedTail tail = round_row(scratch, count, largest, limit, Codec::kOffset, codes);
    if (kPairsProducts && format == Format::int8)
      tail.initial_sum = pairing_correction(codes, count);
    write(rounded + rounded_code_floats<Codec>(columns), tail);
  };
  if (format == Format::ternary)
    return round(TernaryCodec{}, copy_for_ternary(row, columns, scratch), 127);
  round(Int8Codec{}, rotate(row, columns, scratch), activation_limit(columns));
}

}  // namespace dunnock::DUNNOCK_ISA
