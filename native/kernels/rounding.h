// Weights and activations to integers. A value that is not finite leaves its row's scale so too,
// which spoils the product as it should.
#pragma once

#include "kernels/integers.h"
#include "kernels/rotation.h"

namespace dunnock::DUNNOCK_ISA {

constexpr int kLargestCode = 127;
// What rounding can add to the length of 16 values, and to the sum of two.
constexpr int kLengthSlack = 2, kPairSlack = 1;

// Below 1e-30 the quotient could overflow; such a row rounds to zeros.
DUNNOCK_INLINE float inverse_of(float largest) { return largest > 1e-30f ? 1 / largest : 0.0f; }

// Folds the lanes that feed the same half of a narrow sum. Lanes 0 and 2 then show the two halves.
template <int kDistance = kLanes / 2, class Vector, class Combine>
DUNNOCK_INLINE Vector fold_halves(Vector values, Combine combine) {
  if constexpr (kDistance == 2) {
    return combine(values, swap_lanes<1>(values));
  } else {
    return fold_halves<kDistance / 2>(combine(values, swap_lanes<kDistance>(values)), combine);
  }
}

DUNNOCK_INLINE Floats squared_lengths(const float* group, float factor) {
  Floats squares = {};
  DUNNOCK_UNROLL
  for (int i = 0; i < kGroup; i += kLanes) {
    const Floats values = load(group + i) * factor;
    squares = multiply_add(values, values, squares);
  }
  return fold_halves(squares, [](Floats a, Floats b) { return a + b; });
}

// Returns the sums of the codes, lane by lane.
DUNNOCK_INLINE Ints round_codes(const float* values, int count, Floats factors, int8_t* codes) {
  Bits sums = {};
  for (int i = 0; i < count; i += kLanes) {
    const Ints rounded = round_to_ints(load(values + i) * factors);
    write(codes + i, __builtin_convertvector(__builtin_convertvector(rounded, Shorts), Bytes));
    sums += (Bits)rounded;
  }
  return (Ints)sums;
}

// Every instruction set keeps to the limit of narrow sums, so that packed models suit them all.
inline float round_weights(Format format, const void* row, int columns, float* scratch,
                           int8_t* codes) {
  widen(format, row, columns, scratch);
  const float largest = rotate(scratch, columns, scratch), inverse = inverse_of(largest);
  const int count = in_whole_blocks(columns);
  Floats longest = {};
  for (int i = 0; i < count; i += kGroup) {
    longest = larger(longest, squared_lengths(scratch + i, inverse));
  }
  const float limit = smaller<float>(
      (kLongestWeights - kLengthSlack) / __builtin_sqrtf(largest_lane(longest)), kLargestCode);
  round_codes(scratch, count, splat(limit * inverse), codes);
  return largest / limit;
}

inline int rounded_floats(Format format, int columns) {
  return with_integer_codec(format, [&]<class Codec>(Codec) -> int {
    return (Codec::tail_offset(columns) + sizeof(RoundedTail)) / sizeof(float);
  });
}

constexpr int32_t as_halves(uint32_t low, uint32_t high) { return (low & 0xffff) | high << 16; }

template <class Codec>
DUNNOCK_INLINE void round_group(const float* values, Floats factors, RoundedGroup& group) {
  const Bits sums = fold_halves((Bits)round_codes(values, kGroup, factors, group.codes),
                                [](Bits a, Bits b) { return a + b; });
  const Bits first = 0u - Codec::kOffset * sums;
  group.first_sum = kWideSums ? first[0] + first[2] : as_halves(first[0], first[2]);
}

// The largest magnitude becomes the largest code.
template <class Codec>
RoundedTail round_evenly(const float* values, int count, float largest, void* rounded) {
  const Floats factor = splat(largest > 1e-30f ? kLargestCode / largest : 0.0f);
  RoundedTail tail = {largest / kLargestCode, 0};
  if constexpr (Codec::kInGroups) {
    auto* group = static_cast<RoundedGroup*>(rounded);
    for (int i = 0; i < count; i += kGroup, ++group) {
      round_group<Codec>(values + i, factor, *group);
      group->factors = as_halves(1, 1);
    }
  } else {
    const Ints sums = round_codes(values, count, factor, static_cast<int8_t*>(rounded));
    tail.first_sum = 0u - Codec::kOffset * sum_of_lanes((Bits)sums);
  }
  return tail;
}

// For narrow sums of 8-bit weights. Each half of a group takes the finest step that keeps within
// their limits, as a whole multiple of the row's scale.
inline RoundedTail round_within_limits(const float* values, int count, float largest,
                                       void* rounded) {
  constexpr float kLength = kLongestActivations - kLengthSlack, kPair = kLargestPair - kPairSlack;
  // No half needs a step coarser than 16 of the largest value do. With each half's sum under 2^15,
  // multiples up to `most` cannot overflow the total.
  const int most = (1 << 15) / (count / kGroup);
  const float finest = 4 / kLength / (most - 1), inverse = inverse_of(largest);
  auto* group = static_cast<RoundedGroup*>(rounded);
  for (int start = 0; start < count; start += kGroup, ++group) {
    Floats pairs = {};
    DUNNOCK_UNROLL
    for (int i = start; i < start + kGroup; i += kLanes) {
      const Floats scaled = load(values + i) * inverse;
      pairs = larger(pairs, magnitude(scaled + swap_lanes<1>(scaled)));
    }
    pairs = fold_halves(pairs, [](Floats a, Floats b) { return larger(a, b); });
    const Floats lengths = square_root(squared_lengths(values + start, inverse));
    const Floats needed = larger(lengths * (1 / kLength), pairs * (1 / kPair)) * (1 / finest);
    // Rounded up, with a margin for the rounding of the floats above.
    const Ints multiples = round_to_ints(needed + 0.51f);
    const Floats steps = __builtin_convertvector(multiples, Floats) * finest;
    round_group<Int8Codec>(values + start, inverse / steps, *group);
    group->factors = as_halves(multiples[0], multiples[2]);
  }
  return {largest * finest, 0};
}

// As in BitNet's training: no rotation, and the largest magnitude is at least 1e-5.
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
  const float largest = format == Format::ternary ? copy_for_ternary(row, columns, scratch)
                                                  : rotate(row, columns, scratch);
  with_integer_codec(format, [&]<class Codec>(Codec) {
    const int count = in_whole_blocks(columns);
    char* tail = reinterpret_cast<char*>(rounded) + Codec::tail_offset(columns);
    if constexpr (!kWideSums && __is_same(Codec, Int8Codec)) {
      write(tail, round_within_limits(scratch, count, largest, rounded));
    } else {
      write(tail, round_evenly<Codec>(scratch, count, largest, rounded));
    }
  });
}

}  // namespace dunnock::DUNNOCK_ISA
