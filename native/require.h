// Argument checks. Everything that Python hands over passes one before a kernel sees it.
#pragma once

#include <stdexcept>

namespace dunnock {

// Python sees a ValueError.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// An index that a model computed. Python sees the error of this name in dunnock.errors.
struct OutsideTableError : std::exception {};

// No count of rows, columns or floats may exceed this, so sums of a few of them fit an int.
constexpr int kLargestSize = 1 << 28;

constexpr bool is_size(long long value) { return value > 0 && value <= kLargestSize; }

template <class Integer>
constexpr Integer divide_up(Integer count, Integer unit) {
  return (count + unit - 1) / unit;
}

template <class Integer>
constexpr Integer round_up(Integer count, Integer unit) {
  return divide_up(count, unit) * unit;
}

}  // namespace dunnock
