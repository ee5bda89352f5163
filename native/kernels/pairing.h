// Winograd's inner product, for CPUs with one integer multiplier and several adders (Zen 1 and 2).
//
// ax + by = (a + y)(b + x) - ab - xy. The sums of ab are packed with the weights, and those of xy
// are rounded with the activations, so a product of several rows needs half the multiplications.
// Sums wrap around in 32 bits and end up exact: the bits are the same as without it.
#pragma once

#include "kernels/codecs.h"

namespace dunnock::DUNNOCK_ISA {

#ifdef DUNNOCK_PAIRS_PRODUCTS
constexpr bool kPairsProducts = true;

// Two steps of Int8Codec at once. Each panel's corrections follow its scales.
struct PairedCodec : Int8Codec {
  static constexpr int kStepInputs = 2 * Int8Codec::kStepInputs;
  static constexpr int kStepBytes = 2 * Int8Codec::kStepBytes;

  struct Pair {
    Ints first, second;
  };

  static DUNNOCK_INLINE Pair load_half(const char* step, int half) {
    return {Int8Codec::load_half(step, half), Int8Codec::load_half(step + kStepBytes / 2, half)};
  }
  static DUNNOCK_INLINE Pair splat_input(const Input* input) {
    return {splat_activations(input), splat_activations(input + kStepInputs / 2)};
  }
};

DUNNOCK_INLINE Ints dot(PairedCodec::Pair weights, PairedCodec::Pair inputs, Ints sum) {
  return dot_crossed(weights.first, weights.second, inputs.first, inputs.second, sum);
}
#else
constexpr bool kPairsProducts = false;
struct PairedCodec : Int8Codec {};
#endif

constexpr int kPairedTileRows = 4;  // its operands take eight of the sixteen registers
constexpr size_t kCorrectionBytes = kPairsProducts ? kPanelWidth * sizeof(int32_t) : 0;

constexpr size_t corrections_offset(int columns) {
  return Int8Codec::scales_offset(columns) + kPanelWidth * sizeof(float);
}

// Minus the sum of the products of a row's codes that are paired.
template <class Code>
int32_t pairing_correction(const Code* codes, int count) {
  uint32_t sum = 0;
  for (int step = 0; step < count; step += 2 * kDotInputs) {
    for (int i = step; i < step + kDotInputs; ++i) sum -= codes[i] * codes[i + kDotInputs];
  }
  return static_cast<int32_t>(sum);
}

}  // namespace dunnock::DUNNOCK_ISA
