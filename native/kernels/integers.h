// One codec per integer format, and the rounded activations that they multiply.
//
// A lane is a row of the matrix, and `dot` adds the products of four of its bytes with four of the
// activations. The weights' bytes are stored with an offset, as x86 wants them unsigned, so each
// sum starts from minus that offset times its activations.
//
// With wide sums (kWideSums), a lane adds all four products in 32 bits. Otherwise it is two 16-bit
// halves, each of which adds two products and wraps around. That needs half the instructions of
// widening them, and is exact if each half's true sum fits. So narrow sums cover one group of
// inputs, and `add_scaled` then adds both halves, times their factors, to a 32-bit total.
#pragma once

#include "kernels/codecs.h"

namespace dunnock::DUNNOCK_ISA {

constexpr int kLaneInputs = 4;

// What keeps narrow sums of 8-bit weights exact. The 8 products of a half add up to no more than
// the length of its weights times that of its activations, which is less than 2^15. AVX2 also
// saturates each pair of products, whose weights are at most 255, hence the limit on a pair.
// Groups of 32 would be a tenth faster, but leave activations so coarse that the KL rises by a
// third.
constexpr int kInt8Group = 16;
constexpr int kLongestWeights = 229, kLongestActivations = 143, kLargestPair = 128;
static_assert(kLongestWeights * kLongestActivations < 1 << 15);

// Of a row of rounded activations, which is its codes, or groups of them, and then this.
struct RoundedTail {
  float scale;
  int32_t first_sum;  // if the codes are not in groups
};

template <int kInputs>
struct RoundedGroup {
  int32_t first_sum;
  int32_t factors;  // for narrow sums: the steps of each half's codes, as multiples of the scale
  int8_t codes[kInputs];
};

// A panel is the codes of whole rotation blocks, and then the scales of its rows.
template <int kBits, int kStoredOffset, int kInputsInGroup, int kMultiplierBytes = 0>
struct IntegerCodec {
  using Input = int8_t;
  using Vector = Ints;
  using Group = RoundedGroup<kInputsInGroup>;
  static constexpr int kGroupInputs = kInputsInGroup;
  static constexpr int kOffset = kStoredOffset;
  static constexpr bool kInGroups = !kWideSums || kMultiplierBytes > 0;

  // A step gives each row a 32-bit word. Input 4p + b lies in byte b, from bit p * kBits, so that
  // one shift and one mask give a plane of four consecutive inputs.
  static constexpr int kPlanes = 8 / kBits;
  static constexpr int kStepInputs = kPlanes * kLaneInputs;
  static constexpr int kStepBytes = kPanelWidth * kLaneInputs;
  static constexpr int kGroupSteps = kGroupInputs / kStepInputs;
  static constexpr int kGroupBytes = kGroupSteps * kStepBytes + kMultiplierBytes;

  static constexpr size_t groups(int columns) { return in_whole_blocks(columns) / kGroupInputs; }
  static constexpr size_t scales_offset(int columns) { return groups(columns) * kGroupBytes; }
  static constexpr size_t tail_offset(int columns) {
    return groups(columns) * (kInGroups ? sizeof(Group) : kGroupInputs);
  }

  static DUNNOCK_INLINE Ints load_half(const char* step, int half, int plane) {
    const Bits words = read<Bits>(step + half * kStepBytes / 2);
    return (Ints)bits_of_bytes(words, plane * kBits, kBits);
  }
  static DUNNOCK_INLINE Ints splat_input(const Input* input, int plane) {
    return splat(read<int32_t>(input + plane * kLaneInputs));
  }
  static DUNNOCK_INLINE Ints factors(const char*, int, const Group& inputs) {
    return splat(inputs.factors);
  }
};

struct Int8Codec : IntegerCodec<8, kWeightOffset, kInt8Group> {};

struct TernaryCodec : IntegerCodec<2, 1, kRotationBlock> {};

// The codes of each group are followed by its multipliers.
struct Int4Codec : IntegerCodec<4, 8, kGroup, kPanelWidth> {
  static constexpr int kMultipliersOffset = kGroupSteps * kStepBytes;

  static DUNNOCK_INLINE Ints factors(const char* group, int half, const Group&) {
    return load_factors(group + kMultipliersOffset + half * kLanes);
  }
};

// Calls `visit` with the codec of an integer format.
template <class Visit>
DUNNOCK_INLINE auto with_integer_codec(Format format, Visit visit) {
  if (format == Format::int4) return visit(Int4Codec{});
  if (format == Format::ternary) return visit(TernaryCodec{});
  return visit(Int8Codec{});
}

}  // namespace dunnock::DUNNOCK_ISA
