// What every instruction set shares, written over the few primitives that each one defines.
#pragma once

#include DUNNOCK_ISA_HEADER

namespace dunnock::DUNNOCK_ISA {

constexpr float kInfinity = __builtin_inff();

// Works on numbers and on vectors. If either side is NaN the result is `b`.
template <class Value>
constexpr DUNNOCK_INLINE Value larger(Value a, Value b) {
  return a > b ? a : b;
}
template <class Value>
DUNNOCK_INLINE Value smaller(Value a, Value b) {
  return a < b ? a : b;
}

constexpr int divide_up(int count, int unit) { return (count + unit - 1) / unit; }

DUNNOCK_INLINE Floats load(const float* source) { return read<Floats>(source); }
DUNNOCK_INLINE void store(float* target, Floats values) { write(target, values); }

// A tail goes through the same vector code as the rest, so an element's value never depends on
// where it lies. Lanes from `count` on hold `filler`.
DUNNOCK_INLINE Floats load(const float* source, int count, float filler = 0) {
  if (__builtin_expect(count >= kLanes, 1)) return load(source);
  return load_first(source, larger(count, 0), filler);
}

DUNNOCK_INLINE void store(float* target, Floats values, int count) {
  if (__builtin_expect(count >= kLanes, 1)) return store(target, values);
  store_first(target, values, larger(count, 0));
}

// Lane i takes the value of lane `sources[i]`, which is known at compile time.
template <class Vector>
DUNNOCK_INLINE Vector shuffle(Vector values, Ints sources) {
#ifdef __clang__
  Vector shuffled;
  DUNNOCK_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) shuffled[lane] = values[sources[lane]];
  return shuffled;
#else
  return __builtin_shuffle(values, sources);
#endif
}

template <int kDistance, class Vector>
DUNNOCK_INLINE Vector swap_lanes(Vector values) {
  return shuffle(values, lane_numbers() ^ kDistance);
}

// Folds the lanes pairwise, always in the same order.
template <int kDistance = kLanes / 2, class Vector, class Combine>
DUNNOCK_INLINE auto fold_lanes(Vector values, Combine combine) {
  if constexpr (kDistance == 0) {
    return +values[0];
  } else {
    return fold_lanes<kDistance / 2>(combine(values, swap_lanes<kDistance>(values)), combine);
  }
}

template <class Vector>
DUNNOCK_INLINE auto sum_of_lanes(Vector values) {
  return fold_lanes(values, [](Vector a, Vector b) { return a + b; });
}
template <class Vector>
DUNNOCK_INLINE auto largest_lane(Vector values) {
  return fold_lanes(values, [](Vector a, Vector b) { return larger(a, b); });
}

// Lane i is `parts[i]` folded. Together the parts take a third of the work that they would singly.
template <int kDistance = kLanes / 2, class Combine>
DUNNOCK_INLINE Floats fold_parts(const Floats* parts, Combine combine) {
  if constexpr (kDistance == 0) {
    return parts[0];
  } else {
    const Floats low = fold_parts<kDistance / 2>(parts, combine);
    const Floats high = fold_parts<kDistance / 2>(parts + kDistance, combine);
    const Ints upper = lane_numbers() & kDistance;
    return combine(upper != 0 ? high : low, swap_lanes<kDistance>(upper != 0 ? low : high));
  }
}

// results[i] is `part(i)` folded. Parts are asked for in order.
template <class Part, class Combine>
DUNNOCK_INLINE void fold_each(int count, float* results, Part part, Combine combine) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    Floats parts[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) parts[lane] = part(i + lane);
    store(results + i, fold_parts(parts, combine));
  }
  for (; i < count; ++i) results[i] = fold_lanes(part(i), combine);
}

// Of each byte, `count` bits from bit `first` on. Arm can shift bytes, so the top ones need no
// mask.
DUNNOCK_INLINE Bits bits_of_bytes(Bits words, int first, int count) {
#ifdef __ARM_NEON
  typedef uint8_t Octets __attribute__((vector_size(sizeof(Bits))));
  if (first + count == 8) return (Bits)((Octets)words >> first);
#endif
  return words >> first & ((1u << count) - 1) * 0x01010101u;
}

DUNNOCK_INLINE Floats magnitude(Floats values) { return (Floats)((Bits)values & 0x7fffffffu); }

// The compiler makes one instruction of this loop.
DUNNOCK_INLINE Floats square_root(Floats values) {
  Floats roots;
  for (int lane = 0; lane < kLanes; ++lane) roots[lane] = __builtin_sqrtf(values[lane]);
  return roots;
}

DUNNOCK_INLINE Floats with_sign_of(Floats positive, Floats signed_values) {
  return (Floats)((Bits)positive | ((Bits)signed_values & 0x80000000u));
}

// Adding this pushes the fraction out of a float of magnitude under 2^22, rounding ties to even.
constexpr float kRoundingBias = 0x1.8p23f;

DUNNOCK_INLINE Ints round_to_ints(Floats values) {
  return (Ints)((Bits)(values + kRoundingBias) - (Bits)splat(kRoundingBias));
}

// The largest of `count` values, passing over NaN.
DUNNOCK_INLINE float largest_of(const float* values, int count) {
  constexpr int kChains = 4;
  Floats best[kChains];
  for (Floats& chain : best) chain = splat(-kInfinity);
  int i = 0;
  for (; i + kChains * kLanes <= count; i += kChains * kLanes) {
    DUNNOCK_UNROLL
    for (int c = 0; c < kChains; ++c) best[c] = larger(load(values + i + c * kLanes), best[c]);
  }
  for (; i < count; i += kLanes) best[0] = larger(load(values + i, count - i, -kInfinity), best[0]);
  return largest_lane(larger(larger(best[0], best[1]), larger(best[2], best[3])));
}

}  // namespace dunnock::DUNNOCK_ISA
