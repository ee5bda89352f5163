// What the passes over the candidates share.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>

#include "kernels/kernels.h"

namespace dunnock::passes {

// Every CPU has vectors of this size, so these passes need no copy for each instruction set.
typedef float Floats __attribute__((vector_size(16)));
typedef int32_t Ints __attribute__((vector_size(16)));

constexpr float kInfinity = std::numeric_limits<float>::infinity();
// A changed logit stays within this, so that the difference of two is finite.
constexpr float kLargestLogit = std::numeric_limits<float>::max() / 4;
constexpr int kBlock = 256;  // logits that a pass works on at once; float sums stay this short
constexpr int kRun = 64;     // logits that are taken or passed over together

// A value and its id as one integer that orders by value, and then by the lower id.
inline uint64_t rank_of(float value, int id) {
  const uint32_t bits = std::bit_cast<uint32_t>(value + 0.0f);  // the sum turns -0 into 0
  const uint32_t ordered = bits >> 31 ? ~bits : bits | 0x80000000u;
  return uint64_t{ordered} << 32 | ~uint32_t(id);
}

inline int id_of(uint64_t rank) { return static_cast<int>(~uint32_t(rank)); }

inline float value_of(uint64_t rank) {
  const uint32_t ordered = rank >> 32;
  return std::bit_cast<float>(ordered >> 31 ? ordered & 0x7fffffffu : ~ordered);
}

inline float bounded(double logit) {
  return std::clamp<double>(logit, -kLargestLogit, kLargestLogit);
}

// e^-gap. Larger gaps than this weigh next to nothing, and would give slow subnormals.
constexpr float kWidestGap = 80;

inline void weigh(const Kernels& kernels, const float* logits, int count, float top,
                  float sharpness, float* exponents, float* weights) {
  for (int i = 0; i < count; ++i) {
    const float exponent = (logits[i] - top) * sharpness;
    exponents[i] = exponent > -kWidestGap ? exponent : -kWidestGap;
  }
  kernels.elementwise(Function::exp, exponents, exponents, exponents, weights, count);
}

// The next float down from one that is not -infinity, without a call into a cold library.
inline float just_below(float value) {
  if (value == 0) return -std::numeric_limits<float>::denorm_min();
  return std::bit_cast<float>(std::bit_cast<int32_t>(value) + (value > 0 ? -1 : 1));
}

}  // namespace dunnock::passes
