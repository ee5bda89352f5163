// Kernels that work within one row.
#pragma once

#include "kernels/kernels.h"
#include "simd/functions.h"

namespace dunnock::DUNNOCK_ISA {

template <class Apply>
DUNNOCK_INLINE void map_vectors(const float* a, const float* b, float* output, int count,
                                Apply apply) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) store(output + i, apply(load(a + i), load(b + i)));
  const int left = count - i;
  if (left > 0) store(output + i, apply(load(a + i, left), load(b + i, left)), left);
}

inline void elementwise(Function function, const float* a, const float* b, float* output,
                        int count) {
  const auto binary = [&](auto apply) { map_vectors(a, b, output, count, apply); };
  const auto unary = [&](auto apply) {
    map_vectors(a, a, output, count, [&](Floats x, Floats) { return apply(x); });
  };
  // Angles reach the length of the context, and only the C library reduces those exactly.
  const auto scalar = [&](auto apply) {
    for (int i = 0; i < count; ++i) output[i] = apply(a[i]);
  };
  switch (function) {
    case Function::add: return binary([](Floats x, Floats y) { return x + y; });
    case Function::subtract: return binary([](Floats x, Floats y) { return x - y; });
    case Function::multiply: return binary([](Floats x, Floats y) { return x * y; });
    case Function::divide: return binary([](Floats x, Floats y) { return x / y; });
    case Function::copy: return unary([](Floats x) { return x; });
    case Function::to_float:
      return unary([](Floats x) { return __builtin_convertvector((Ints)x, Floats); });
    case Function::cos: return scalar([](float x) { return __builtin_cosf(x); });
    case Function::sin: return scalar([](float x) { return __builtin_sinf(x); });
    case Function::relu: return unary([](Floats x) { return larger(Floats{}, x); });
    case Function::sigmoid: return unary([](Floats x) { return sigmoid(x); });
    case Function::tanh: return unary([](Floats x) { return tanh(x); });
    case Function::silu: return unary([](Floats x) { return x * sigmoid(x); });
    case Function::gelu: return unary([](Floats x) { return gelu(x); });
    case Function::gelu_tanh: return unary([](Floats x) { return gelu_tanh(x); });
  }
}

inline void normalise(const Norm& norm, const float* input, float* output, int groups) {
  const int size = norm.size;
  for (int group = 0; group < groups; ++group, input += size, output += size) {
    float mean = 0;
    if (norm.centred) {
      Floats sum = {};
      for (int i = 0; i < size; i += kLanes) sum += load(input + i, size - i);
      mean = sum_of_lanes(sum) / size;
    }
    Floats squares = {};
    for (int i = 0; i < size; i += kLanes) {
      const Floats deviation = load(input + i, size - i, mean) - mean;
      squares = multiply_add(deviation, deviation, squares);
    }
    const float factor = 1.0f / __builtin_sqrtf(sum_of_lanes(squares) / size + norm.epsilon);
    for (int i = 0; i < size; i += kLanes) {
      const int left = size - i;
      Floats result = (load(input + i, left) - mean) * factor;
      if (norm.gain) result *= load(norm.gain + i, left);
      if (norm.bias) result += load(norm.bias + i, left);
      store(output + i, result, left);
    }
  }
}

inline void softmax(const float* input, float* output, int size, int groups) {
  for (int group = 0; group < groups; ++group, input += size, output += size) {
    const float best = largest_of(input, size);
    Floats sum = {};
    for (int i = 0; i < size; i += kLanes) {
      const Floats weights = exp_of_negative(load(input + i, size - i, -kInfinity) - best);
      store(output + i, weights, size - i);
      sum += weights;
    }
    const float total = sum_of_lanes(sum);
    for (int i = 0; i < size; i += kLanes)
      store(output + i, load(output + i, size - i) / total, size - i);
  }
}

// Plain loops: nothing is summed across lanes, so the compiler's vectors give the same bits.
template <int kStride>
DUNNOCK_INLINE void turn_pairs(const Rope& rope, const float* input, float* output, int partner) {
  const float *cos = rope.cos, *sin = rope.sin;
  for (int pair = 0, pairs = rope.pairs; pair < pairs; ++pair) {
    const float a = input[pair * kStride], b = input[pair * kStride + partner];
    output[pair * kStride] = a * cos[pair] - b * sin[pair];
    output[pair * kStride + partner] = a * sin[pair] + b * cos[pair];
  }
}

inline void rope(const Rope& rope, const float* input, float* output, int heads) {
  for (int head = 0; head < heads; ++head, input += rope.size, output += rope.size) {
    if (rope.adjacent) {
      turn_pairs<2>(rope, input, output, 1);
    } else {
      turn_pairs<1>(rope, input, output, rope.pairs);
    }
    for (int i = 2 * rope.pairs; i < rope.size; ++i) output[i] = input[i];
  }
}

}  // namespace dunnock::DUNNOCK_ISA
