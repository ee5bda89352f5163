// Kernels that work within one row.
#pragma once

#include "kernels/kernels.h"
#include "simd/functions.h"

namespace dunnock::DUNNOCK_ISA {

// Calls `visit(i, count)` for each vector of a run. `count` is a constant in all but the tail.
template <class Visit>
DUNNOCK_INLINE void for_each_vector(int size, Visit visit) {
  int i = 0;
  for (; i + kLanes <= size; i += kLanes) visit(i, kLanes);
  if (i < size) visit(i, size - i);
}

constexpr auto kAdd = [](Floats a, Floats b) { return a + b; };

// `neutral` changes nothing that it is combined with.
template <class Combine>
DUNNOCK_INLINE void reduce_with(Combine combine, float neutral, const float* input, float* output,
                                int size, int groups) {
  const auto part = [=](int group) DUNNOCK_INLINE_LAMBDA {
    Floats result = splat(neutral);
    for_each_vector(size, [&](int i, int count) DUNNOCK_INLINE_LAMBDA {
      result = combine(load(input + group * size + i, count, neutral), result);
    });
    return result;
  };
  fold_each(groups, output, part, combine);
}

inline void reduce(Reduction reduction, const float* input, float* output, int size, int groups) {
  const auto with = [&](auto combine, float neutral) {
    reduce_with(combine, neutral, input, output, size, groups);
  };
  switch (reduction) {
    case Reduction::sum: return with(kAdd, 0);
    case Reduction::max: return with([](Floats a, Floats b) { return maximum(a, b); }, -kInfinity);
    case Reduction::min: return with([](Floats a, Floats b) { return minimum(a, b); }, kInfinity);
  }
}

// Norms and softmaxes take kLanes groups at a time, so that short ones share their folds.
inline void normalise(const Norm& norm, const float* input, float* output, int groups) {
  const int size = norm.size;
  const float *gain = norm.gain, *bias = norm.bias;
  for (; groups > 0; groups -= kLanes) {
    const int batch = smaller(groups, kLanes);
    float means[kLanes] = {}, factors[kLanes] = {};
    if (norm.centred) {
      reduce(Reduction::sum, input, means, size, batch);
      for (float& mean : means) mean /= size;
    }
    const auto squares = [&](int group) DUNNOCK_INLINE_LAMBDA {
      Floats sum = {};
      for_each_vector(size, [&](int i, int count) DUNNOCK_INLINE_LAMBDA {
        const Floats deviation = load(input + group * size + i, count, means[group]) - means[group];
        sum = multiply_add(deviation, deviation, sum);
      });
      return sum;
    };
    fold_each(batch, factors, squares, kAdd);
    for (float& factor : factors) factor = 1.0f / __builtin_sqrtf(factor / size + norm.epsilon);
    for (int group = 0; group < batch; ++group, input += size, output += size) {
      const float mean = means[group], factor = factors[group];
      for_each_vector(size, [&](int i, int count) DUNNOCK_INLINE_LAMBDA {
        Floats result = (load(input + i, count) - mean) * factor;
        if (gain) result *= load(gain + i, count);
        if (bias) result += load(bias + i, count);
        store(output + i, result, count);
      });
    }
  }
}

inline void softmax(const float* input, float* output, int size, int groups) {
  for (; groups > 0; groups -= kLanes) {
    const int batch = smaller(groups, kLanes);
    float best[kLanes], totals[kLanes];
    reduce(Reduction::max, input, best, size, batch);
    const auto weights = [&](int group) DUNNOCK_INLINE_LAMBDA {
      Floats sum = {};
      for_each_vector(size, [&](int i, int count) DUNNOCK_INLINE_LAMBDA {
        const int at = group * size + i;
        const Floats weight = exp_of_negative(load(input + at, count, -kInfinity) - best[group]);
        store(output + at, weight, count);
        sum += weight;
      });
      return sum;
    };
    fold_each(batch, totals, weights, kAdd);
    for (int group = 0; group < batch; ++group, input += size, output += size) {
      for_each_vector(size, [&](int i, int count) DUNNOCK_INLINE_LAMBDA {
        store(output + i, load(output + i, count) / totals[group], count);
      });
    }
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
