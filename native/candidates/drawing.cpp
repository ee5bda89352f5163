// The draw, by the Gumbel-max trick, and its keyed noise.
#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>

#include "candidates/candidates.h"
#include "candidates/numerics.h"
#include "mix.h"
#include "require.h"

namespace dunnock {

namespace {

using namespace passes;

// Keeps the uses of one key apart.
enum class Purpose : uint64_t { token, coin };

uint64_t stream_of(NoiseKey key, Purpose purpose) {
  return mix(mix(mix(mix(0, key.seed), key.sample), key.step), uint64_t(purpose));
}

}  // namespace

double coin(NoiseKey key) { return (stream_of(key, Purpose::coin) >> 11) * 0x1p-53; }

int Candidates::draw(NoiseKey key) const {
  const uint64_t stream = stream_of(key, Purpose::token);
  // Measured from the best logit, a tiny temperature cannot drown the noise that breaks ties.
  const float best = top();
  if (best == -kInfinity) return -1;
  const double sharpness = 1 / temperature_;
  int winner = -1;
  double winning_score = -kInfinity;
  // The noise is -ln(-ln(1 - u)), at most -ln u, which the leading zeros of u bound. That spares
  // nearly every loser its two logarithms.
  const auto enter = [&](int index, uint64_t bits) {
    const double logit = (logits_[index] - double{best}) * sharpness;
    bits |= 1 << 11;
    if (!(logit + (std::countl_zero(bits) + 1) * std::numbers::ln2 >= winning_score)) return;
    const double uniform = (bits >> 11) * 0x1p-53;
    const double score = logit - std::log(-std::log1p(-uniform));
    if (score > winning_score || (score == winning_score && id(index) < winner)) {
      winner = id(index);
      winning_score = score;
    }
  };
  // The favourite goes first, to set a high mark. A run's best logit then says how many leading
  // zeros any of its tokens would need.
  const int favourite = kernels_.find_above(logits_.data(), 0, size(), just_below(best));
  enter(favourite, mix(stream, id(favourite)));
  for (int start = 0; start < size(); start += kRun) {
    const int stop = std::min(start + kRun, size());
    const double nearest = kernels_.largest(&logits_[start], stop - start);
    const double zeros = (winning_score - (nearest - best) * sharpness) * std::numbers::log2e - 1;
    if (!(zeros < 53)) continue;
    const uint64_t most = ~uint64_t{0} >> static_cast<int>(std::max(zeros, 0.0));
    const auto enter_each = [&](auto id_at) {
      for (int i = start; i < stop; ++i) {
        const uint64_t bits = mix(stream, id_at(i));
        if (__builtin_expect(bits <= most, 0)) enter(i, bits);
      }
    };
    whole_ ? enter_each([](int i) { return i; }) : enter_each([&](int i) { return ids_[i]; });
  }
  return winner;
}

}  // namespace dunnock
