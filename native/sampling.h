// The whole-vocabulary passes of sampling. What to do with them is decided in Python.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/kernels.h"

namespace dunnock {

// Writes the best `k` values and their indices, best first and the lower index first among equals.
// Returns how many there are: -infinity and NaN never count.
int top_k(const Kernels& kernels, std::span<const float> values, int k, int32_t* indices,
          float* best);

// What a draw's noise depends on, besides the token.
struct NoiseKey {
  uint64_t seed, sample, step;
};

// Draws a token with probability softmax(logits / temperature), by the Gumbel-max trick. A token's
// noise depends only on the key and its id, so the draw does not depend on the order of the
// candidates, or on those that lose. `ids` may be null for 0, 1, 2 and so on. Returns -1 if every
// logit is -infinity.
int draw(const Kernels& kernels, const int32_t* ids, std::span<const float> logits,
         double temperature, NoiseKey key);

}  // namespace dunnock
