// Weights and activations to integers. A value that is not finite leaves its row's scale so too,
// which spoils the product as it should.
#pragma once

#include "kernels/integers.h"
#include "kernels/rotation.h"

namespace dunnock::DUNNOCK_ISA {

constexpr int kLargestCode = 127;
// More than rounding can add to the length of 8 values, and what it can add to the sum of two.
constexpr float kLengthSlack = 1.5f, kPairSlack = 1;

// Below 1e-30 the quotient could overflow; such a row rounds to zeros.
DUNNOCK_INLINE float inverse_of(float largest) { return largest > 1e-30f ? 1 / largest : 0.0f; }

// Lanes 4i and 4i + 1 of a group's vectors feed one half of a narrow sum, and the others the other.
// A vector has room for a figure of each half of this many groups.
constexpr int kGroupsAtOnce = kLanes / 2;
constexpr int lane_of(int group, int half) { return group % 2 + 2 * half + group / 2 * 4; }

// Folds each half of `part(group)` into its own lane.
template <int kGroups = kGroupsAtOnce, class Part, class Combine>
DUNNOCK_INLINE auto fold_halves(Part part, Combine combine, int first = 0) {
  if constexpr (kGroups == 1) {
    return part(first);
  } else {
    constexpr int kDistance = lane_of(kGroups / 2, 0);
    const auto low = fold_halves<kGroups / 2>(part, combine, first);
    const auto high = fold_halves<kGroups / 2>(part, combine, first + kGroups / 2);
    const Ints upper = lane_numbers() & kDistance;
    return combine(upper != 0 ? high : low, swap_lanes<kDistance>(upper != 0 ? low : high));
  }
}

// Of the halves of up to `groups` groups for 8-bit weights.
DUNNOCK_INLINE Floats squared_lengths(const float* values, float factor, int groups) {
  const auto squares = [&](int group) DUNNOCK_INLINE_LAMBDA {
    Floats sum = {};
    for (int i = 0; i < kInt8Group && group < groups; i += kLanes) {
      const Floats scaled = load(values + group * kInt8Group + i) * factor;
      sum = multiply_add(scaled, scaled, sum);
    }
    return sum;
  };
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
  for (int i = 0; i < count; i += kGroupsAtOnce * kInt8Group) {
    longest = larger(longest, squared_lengths(scratch + i, inverse, (count - i) / kInt8Group));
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

DUNNOCK_INLINE Bits as_halves(Bits folded) {
  return (folded & 0xffff) | swap_lanes<2>(folded) << 16;
}

// Rounds up to `count` groups. `factors(group)` multiplies their values.
template <class Codec, class Factors>
DUNNOCK_INLINE void round_groups(const float* values, int count, Factors factors, Ints multiples,
                                 typename Codec::Group* groups) {
  const auto round = [&](int group) DUNNOCK_INLINE_LAMBDA {
    if (group >= count) return Ints{};
    constexpr int kInputs = Codec::kGroupInputs;
    return round_codes(values + group * kInputs, kInputs, factors(group), groups[group].codes);
  };
  const Bits sums =
      (Bits)fold_halves(round, [](Ints a, Ints b) { return (Ints)((Bits)a + (Bits)b); });
  const Bits first = 0u - Codec::kOffset * sums;
  // Each half meets the other, two lanes on.
  const Bits first_sums = kWideSums ? first + swap_lanes<2>(first) : as_halves(first);
  const Bits steps = as_halves((Bits)multiples);
  DUNNOCK_UNROLL
  for (int group = 0; group < kGroupsAtOnce; ++group) {
    if (group >= count) break;
    groups[group].first_sum = first_sums[lane_of(group, 0)];
    groups[group].factors = steps[lane_of(group, 0)];
  }
}

// The largest magnitude becomes the largest code.
template <class Codec>
RoundedTail round_evenly(const float* values, int count, float largest, void* rounded) {
  const Floats factor = splat(largest > 1e-30f ? kLargestCode / largest : 0.0f);
  RoundedTail tail = {largest / kLargestCode, 0};
  if constexpr (Codec::kInGroups) {
    const int groups = Codec::groups(count);
    for (int group = 0; group < groups; group += kGroupsAtOnce) {
      round_groups<Codec>(
          values + group * Codec::kGroupInputs, groups - group, [&](int) { return factor; },
          splat(1), static_cast<typename Codec::Group*>(rounded) + group);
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
  constexpr float kCoarsest = 2.83f / kLength;  // for 8 of the largest value
  // With each half's sum under 2^15, multiples up to `most` cannot overflow the total.
  const int most = (1 << 15) / Int8Codec::groups(count);
  const float finest = kCoarsest / (most - 1), inverse = inverse_of(largest);
  auto* groups = static_cast<Int8Codec::Group*>(rounded);
  static_assert(kWideSums || kRotationBlock % (kGroupsAtOnce * kInt8Group) == 0);
  for (const float* end = values + count; values < end;
       values += kGroupsAtOnce * kInt8Group, groups += kGroupsAtOnce) {
    const auto most_of = [](Floats a, Floats b) { return larger(a, b); };
    const auto largest_pairs = [&](int group) DUNNOCK_INLINE_LAMBDA {
      Floats pairs = {};  // or single values, which have to fit a byte
      for (int i = 0; i < kInt8Group; i += kLanes) {
        const Floats scaled = load(values + group * kInt8Group + i) * inverse;
        pairs = larger(pairs, larger(magnitude(scaled), magnitude(scaled + swap_lanes<1>(scaled))));
      }
      return pairs;
    };
    const Floats lengths = square_root(squared_lengths(values, inverse, kGroupsAtOnce));
    const Floats needed = larger(lengths * (1 / kLength / finest),
                                 fold_halves(largest_pairs, most_of) * (1 / kPair / finest));
    // Rounded up, with a margin for the rounding of the floats above.
    const Ints multiples = round_to_ints(needed + 0.51f);
    const Floats factors = inverse / (__builtin_convertvector(multiples, Floats) * finest);
    const auto factors_of = [&](int group) DUNNOCK_INLINE_LAMBDA {
      return shuffle(factors, (lane_numbers() & 2) + lane_of(group, 0));
    };
    round_groups<Int8Codec>(values, kGroupsAtOnce, factors_of, multiples, groups);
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
