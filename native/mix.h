// Keyed noise: the same keys give the same bits, on any thread and in any order.
#pragma once

#include <cstdint>

namespace dunnock {

// The output function of the SplitMix64 generator.
inline uint64_t mix(uint64_t state, uint64_t value) {
  uint64_t bits = state + (value + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

}  // namespace dunnock
