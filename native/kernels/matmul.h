// Products of two small matrices that both belong to one row.
#pragma once

#include "kernels/tile.h"

namespace dunnock::DUNNOCK_ISA {

// Both matrices run along k, so each result is one folded vector.
inline void matmul_by_dots(const MatMul& shape, const float* a, const float* b, float* output) {
  const int m = shape.m, k = shape.k, n = shape.n;
  int row = 0, column = 0;
  const auto next_dot = [&](int) DUNNOCK_INLINE_LAMBDA {
    const float* other = b + column * k;
    Floats sum = {};
    int i = 0;
    for (; i + kLanes <= k; i += kLanes) sum = multiply_add(load(a + i), load(other + i), sum);
    if (i < k) sum = multiply_add(load(a + i, k - i), load(other + i, k - i), sum);
    if (++column == n) {
      column = 0, a += k;
      if (++row == m) row = 0, b += n * k;
    }
    return sum;
  };
  fold_each(shape.batch * m * n, output, next_dot, [](Floats x, Floats y) { return x + y; });
}

// `count` columns of one row of the result, as a weighted sum of the rows of b.
template <int kVectors>
DUNNOCK_INLINE void weigh_rows(const float* weights, const float* b, int k, int n, float* output,
                               int count) {
  constexpr int kLast = kVectors - 1;
  const int tail = count - kLast * kLanes;
  Floats sums[kVectors] = {};
  for (int i = 0; i < k; ++i, b += n) {
    DUNNOCK_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Floats row = load(b + v * kLanes, v == kLast ? tail : kLanes);
      sums[v] = multiply_add(splat(weights[i]), row, sums[v]);
    }
  }
  DUNNOCK_UNROLL
  for (int v = 0; v < kVectors; ++v)
    store(output + v * kLanes, sums[v], v == kLast ? tail : kLanes);
}

inline void matmul(const MatMul& shape, const float* a, const float* b, float* output) {
  const int m = shape.m, k = shape.k, n = shape.n;
  // Where k or n is 1, b is its own transpose.
  if (n == 1 || (shape.transposed && k > 1)) return matmul_by_dots(shape, a, b, output);
  constexpr int kMostVectors = 8;  // enough sums to hide the latency of each
  for (int item = 0; item < shape.batch; ++item, b += k * n) {
    for (int row = 0; row < m; ++row, a += k, output += n) {
      for (int column = 0; column < n; column += kMostVectors * kLanes) {
        const int count = smaller(n - column, kMostVectors * kLanes);
        with_constant<kMostVectors>(
            divide_up(count, kLanes), [&]<int kVectors>(Constant<kVectors>) {
              weigh_rows<kVectors>(a, b + column, k, n, output + column, count);
            });
      }
    }
  }
}

}  // namespace dunnock::DUNNOCK_ISA
