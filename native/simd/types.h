// Vector types for one instruction set, whose header defines kLanes before it includes this one.
//
// These are the compiler's own vector types, not __m256 and its kin: operators work on them, and
// GCC keeps arrays of them in registers, where it spills arrays of the intrinsic types.
#pragma once

#include <stddef.h>
#include <stdint.h>

#define DUNNOCK_INLINE inline __attribute__((always_inline))
#define DUNNOCK_INLINE_LAMBDA __attribute__((always_inline))
#if defined(DUNNOCK_EMULATED) || defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define DUNNOCK_UNROLL  // unrolled, such code takes minutes to compile
#else
#define DUNNOCK_UNROLL _Pragma("GCC unroll 32")
#endif

namespace dunnock::DUNNOCK_ISA {

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef int16_t Pairs __attribute__((vector_size(4 * kLanes)));  // two to a lane
typedef uint16_t PairBits __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
typedef int16_t Shorts __attribute__((vector_size(2 * kLanes)));
typedef int8_t Bytes __attribute__((vector_size(kLanes)));

// Reads or writes any type at any alignment.
template <class Value>
DUNNOCK_INLINE Value read(const void* source) {
  Value value;
  __builtin_memcpy(&value, source, sizeof value);
  return value;
}

template <class Value>
DUNNOCK_INLINE void write(void* target, Value value) {
  __builtin_memcpy(target, &value, sizeof value);
}

// Subtracting zero changes no value, not even -0, so this compiles to a bare broadcast.
DUNNOCK_INLINE Floats splat(float value) { return value - Floats{}; }
DUNNOCK_INLINE Ints splat(int32_t value) { return value - Ints{}; }

DUNNOCK_INLINE Ints lane_numbers() {
  Ints numbers;
  DUNNOCK_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// The first `count` lanes, where there are no masked loads and stores. No other memory is touched.
DUNNOCK_INLINE Floats load_by_lane(const float* source, int count, float filler) {
  Floats values;
  DUNNOCK_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = lane < count ? source[lane] : filler;
  return values;
}

DUNNOCK_INLINE void store_by_lane(float* target, Floats values, int count) {
  DUNNOCK_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) {
    if (lane < count) target[lane] = values[lane];
  }
}

}  // namespace dunnock::DUNNOCK_ISA
