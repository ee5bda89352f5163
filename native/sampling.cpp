#include "sampling.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <limits>
#include <numbers>
#include <vector>

namespace dunnock {

namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// A value and its index as one integer that orders by value, and then by the lower index.
uint64_t rank_of(float value, int index) {
  const uint32_t bits = std::bit_cast<uint32_t>(value + 0.0f);  // the sum turns -0 into 0
  const uint32_t ordered = bits >> 31 ? ~bits : bits | 0x80000000u;
  return uint64_t{ordered} << 32 | ~uint32_t(index);
}

int index_of(uint64_t rank) { return static_cast<int>(~uint32_t(rank)); }

// The output function of the SplitMix64 generator.
uint64_t mix(uint64_t state, uint64_t value) {
  uint64_t bits = state + (value + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

// Keeps the noise of token draws apart from any other use of the same key.
constexpr uint64_t kTokenPurpose = 0;

}  // namespace

int top_k(const Kernels& kernels, std::span<const float> values, int k, int32_t* indices,
          float* best) {
  const int count = static_cast<int>(values.size());
  const size_t wanted = k;
  std::vector<uint64_t> ranks;
  ranks.reserve(2 * wanted);
  const auto keep_best = [&] {
    std::nth_element(ranks.begin(), ranks.begin() + (k - 1), ranks.end(), std::greater());
    ranks.resize(wanted);
  };
  // Whenever twice too many have gathered, the worse half goes and the bar rises.
  float bar = -kInfinity;
  for (int i = 0; (i = kernels.find_above(values.data(), i, count, bar)) < count; ++i) {
    ranks.push_back(rank_of(values[i], i));
    if (ranks.size() == 2 * wanted) {
      keep_best();
      bar = values[index_of(ranks.back())];
    }
  }
  if (ranks.size() > wanted) keep_best();
  std::sort(ranks.begin(), ranks.end(), std::greater());
  for (size_t i = 0; i < ranks.size(); ++i) {
    indices[i] = index_of(ranks[i]);
    best[i] = values[indices[i]];
  }
  return static_cast<int>(ranks.size());
}

int draw(const Kernels& kernels, const int32_t* ids, std::span<const float> logits,
         double temperature, NoiseKey key) {
  const uint64_t stream = mix(mix(mix(mix(0, key.seed), key.sample), key.step), kTokenPurpose);
  // Measured from the best logit, a tiny temperature cannot drown the noise that breaks ties.
  const double top = kernels.largest(logits.data(), static_cast<int>(logits.size()));
  const double sharpness = 1 / temperature;
  int winner = -1;
  double winning_score = -kInfinity;
  for (size_t i = 0; i < logits.size(); ++i) {
    const int token = ids ? ids[i] : static_cast<int>(i);
    const double logit = (logits[i] - top) * sharpness;
    const uint64_t bits = mix(stream, token) | 1 << 11;
    // The noise is -ln(-ln(1 - u)), at most -ln u, which the leading zeros of u bound. That
    // spares nearly every loser its two logarithms.
    if (!(logit + (std::countl_zero(bits) + 1) * std::numbers::ln2 >= winning_score)) continue;
    const double uniform = (bits >> 11) * 0x1p-53;
    const double score = logit - std::log(-std::log1p(-uniform));
    if (score > winning_score || (score == winning_score && token < winner)) {
      winner = token;
      winning_score = score;
    }
  }
  return winner;
}

}  // namespace dunnock
