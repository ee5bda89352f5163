// Passes over a whole row of logits.
#pragma once

#include "simd/functions.h"

namespace dunnock::DUNNOCK_ISA {

inline double log_sum_exp(const float* values, int count) {
  constexpr int kBlock = 512;  // float sums stay short; a double carries the total
  const float best = largest_of(values, count);
  double total = 0;
  for (int start = 0; start < count; start += kBlock) {
    const int stop = smaller(count, start + kBlock);
    Floats sum = {};
    for (int i = start; i < stop; i += kLanes) {
      sum += exp_of_negative(load(values + i, stop - i, -kInfinity) - best);
    }
    total += sum_of_lanes(sum);
  }
  return best + __builtin_log(total);
}

inline int find_above(const float* values, int start, int count, float threshold) {
  constexpr int kBlock = 4 * kLanes;
  int i = start;
  while (i + kBlock <= count && !(largest_of(values + i, kBlock) > threshold)) i += kBlock;
  while (i < count && !(values[i] > threshold)) ++i;
  return i;
}

}  // namespace dunnock::DUNNOCK_ISA
