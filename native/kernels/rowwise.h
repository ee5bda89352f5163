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
    const auto factor_of = [&](float sum) {
      return 1 / __builtin_sqrtf(sum / size + norm.epsilon);
    };
    if (batch == 1) {
      factors[0] = factor_of(factors[0]);  // a vector would wait for that store to land
    } else {
      for (float& factor : factors) factor = factor_of(factor);
    }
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

DUNNOCK_INLINE void turn_halves(const Rope& rope, const float* input, float* output) {
  const int pairs = rope.pairs;
  for_each_vector(pairs, [&](int i, int count) DUNNOCK_INLINE_LAMBDA {
    const Floats a = load(input + i, count), b = load(input + pairs + i, count);
    const Floats cos = load(rope.cos + i, count), sin = load(rope.sin + i, count);
    store(output + i, a * cos - b * sin, count);
    store(output + pairs + i, a * sin + b * cos, count);
  });
}

DUNNOCK_INLINE void turn_neighbours(const Rope& rope, const float* input, float* output) {
  const Floats signs = (lane_numbers() & 1) != 0 ? splat(1.0f) : splat(-1.0f);
  for_each_vector(2 * rope.pairs, [&](int i, int count) DUNNOCK_INLINE_LAMBDA {
    const auto each_twice = [&](const float* angles) DUNNOCK_INLINE_LAMBDA {
      return shuffle(load(angles + i / 2, count / 2), lane_numbers() >> 1);
    };
    const Floats own = load(input + i, count), partners = swap_lanes<1>(own) * signs;
    store(output + i, own * each_twice(rope.cos) + partners * each_twice(rope.sin), count);
  });
}

inline void rope(const Rope& rope, const float* input, float* output, int heads) {
  for (int head = 0; head < heads; ++head, input += rope.size, output += rope.size) {
    rope.adjacent ? turn_neighbours(rope, input, output) : turn_halves(rope, input, output);
    for (int i = 2 * rope.pairs; i < rope.size; ++i) output[i] = input[i];
  }
}

}  // namespace dunnock::DUNNOCK_ISA
