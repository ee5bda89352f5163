// The steps of a map: one function of whole runs of floats, and broadcasting.
#pragma once

#include "kernels/kernels.h"
#include "simd/functions.h"

namespace dunnock::DUNNOCK_ISA {

template <class Apply, class... Inputs>
DUNNOCK_INLINE void map_vectors(Apply apply, float* output, int count, Inputs... inputs) {
  int i = 0;
  _Pragma("GCC unroll 2") for (; i + kLanes <= count; i += kLanes) {
    store(output + i, apply(load(inputs + i)...));
  }
  const int left = count - i;
  if (left > 0) store(output + i, apply(load(inputs + i, left)...), left);
}

DUNNOCK_INLINE Floats as_number(Ints truth) { return (Floats)(truth & (Ints)splat(1.0f)); }

inline void elementwise(Function function, const float* a, const float* b, const float* c,
                        float* output, int count) {
  const auto unary = [&](auto apply) { map_vectors(apply, output, count, a); };
  const auto binary = [&](auto apply) { map_vectors(apply, output, count, a, b); };
  // Angles reach the length of the context, and only the C library reduces those exactly. Powers
  // likewise need more than a float's precision on the way.
  const auto scalar = [&](auto apply) {
    for (int i = 0; i < count; ++i) output[i] = apply(i);
  };
  switch (function) {
    case Function::add: return binary([](Floats x, Floats y) { return x + y; });
    case Function::subtract: return binary([](Floats x, Floats y) { return x - y; });
    case Function::multiply: return binary([](Floats x, Floats y) { return x * y; });
    case Function::divide: return binary([](Floats x, Floats y) { return x / y; });
    case Function::power: return scalar([=](int i) { return __builtin_powf(a[i], b[i]); });
    case Function::maximum: return binary([](Floats x, Floats y) { return maximum(x, y); });
    case Function::minimum: return binary([](Floats x, Floats y) { return minimum(x, y); });
    case Function::atan2: return scalar([=](int i) { return __builtin_atan2f(a[i], b[i]); });
    case Function::less: return binary([](Floats x, Floats y) { return as_number(x < y); });
    case Function::less_equal: return binary([](Floats x, Floats y) { return as_number(x <= y); });
    case Function::equal: return binary([](Floats x, Floats y) { return as_number(x == y); });
    case Function::where:
      return map_vectors([](Floats test, Floats x, Floats y) { return test != 0.0f ? x : y; },
                         output, count, a, b, c);
    case Function::copy: return unary([](Floats x) { return x; });
    case Function::to_float:
      return unary([](Floats x) { return __builtin_convertvector((Ints)x, Floats); });
    case Function::to_int: return unary([](Floats x) { return (Floats)truncate(x); });
    case Function::abs: return unary([](Floats x) { return magnitude(x); });
    case Function::round: return unary([](Floats x) { return round(x); });
    case Function::floor: return unary([](Floats x) { return floor(x); });
    // Exactly rounded, so the compiler's vectors give the same bits as its scalars.
    case Function::sqrt: return scalar([=](int i) { return __builtin_sqrtf(a[i]); });
    case Function::exp: return unary([](Floats x) { return exp(x); });
    case Function::expm1: return unary([](Floats x) { return expm1(x); });
    case Function::log: return unary([](Floats x) { return log(x); });
    case Function::log1p: return unary([](Floats x) { return log1p(x); });
    case Function::erf: return unary([](Floats x) { return erf(x); });
    case Function::softplus: return unary([](Floats x) { return softplus(x); });
    case Function::cos: return scalar([=](int i) { return __builtin_cosf(a[i]); });
    case Function::sin: return scalar([=](int i) { return __builtin_sinf(a[i]); });
    case Function::relu: return unary([](Floats x) { return larger(Floats{}, x); });
    case Function::sigmoid: return unary([](Floats x) { return sigmoid(x); });
    case Function::tanh: return unary([](Floats x) { return tanh(x); });
    case Function::silu: return unary([](Floats x) { return x * sigmoid(x); });
    case Function::gelu: return unary([](Floats x) { return gelu(x); });
    case Function::gelu_tanh: return unary([](Floats x) { return gelu_tanh(x); });
  }
}

// Each run is written in whole vectors, and the next run overwrites what spilled.
inline void spread(const Spread& shape, const float* input, int start, int count, float* output) {
  const auto [width, cycles, block, repeat] = shape;
  const float* const end = output + count;
  int first = 0, cycle = 0, element = 0, copy = 0;  // where `start` lies, on each of the four axes
  if (start > 0) {
    copy = start % repeat, start /= repeat;
    element = start % block, start /= block;
    cycle = start % cycles, start /= cycles;
    first = start * block % width;
  }
  while (output < end) {
    if (repeat == 1) {
      const int run = smaller<int>(block - element, end - output);
      const float* source = input + first + element;
      for (int i = 0; i < run; i += kLanes) store(output + i, load(source + i, run - i));
      output += run;
    } else {
      for (; element < block && output < end; ++element, copy = 0) {
        const int run = smaller<int>(repeat - copy, end - output);
        const Ints bits = splat(read<int32_t>(input + first + element));  // it may be an integer
        for (int i = 0; i < run; i += kLanes) write(output + i, bits);
        output += run;
      }
    }
    element = 0;
    if (++cycle < cycles) continue;
    cycle = 0;
    first = first + block == width ? 0 : first + block;
  }
}

}  // namespace dunnock::DUNNOCK_ISA
