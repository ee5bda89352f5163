#include "candidates.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <limits>
#include <numbers>

#include "require.h"

namespace dunnock {

namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// A value and its id as one integer that orders by value, and then by the lower id.
uint64_t rank_of(float value, int id) {
  const uint32_t bits = std::bit_cast<uint32_t>(value + 0.0f);  // the sum turns -0 into 0
  const uint32_t ordered = bits >> 31 ? ~bits : bits | 0x80000000u;
  return uint64_t{ordered} << 32 | ~uint32_t(id);
}

int id_of(uint64_t rank) { return static_cast<int>(~uint32_t(rank)); }

float value_of(uint64_t rank) {
  const uint32_t ordered = rank >> 32;
  return std::bit_cast<float>(ordered >> 31 ? ordered & 0x7fffffffu : ~ordered);
}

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

Candidates::Candidates(const Kernels& kernels, double temperature)
    : kernels_(kernels), temperature_(temperature) {
  require(std::isnormal(temperature) && temperature > 0, "the temperature must be positive");
}

bool Candidates::reset(std::span<const float> logits) {
  require(is_size(logits.size()), "there must be between 1 and 2^28 logits");
  original_ = logits_ = logits;
  whole_ = true;
  sorted_ = false;
  log_total_ = kernels_.log_sum_exp(logits.data(), static_cast<int>(logits.size()));
  return std::isfinite(log_total_);
}

void Candidates::replace(std::span<const float> logits) {
  require(logits.size() == logits_.size(), "there must be one logit for each candidate");
  own_logits_.assign(logits.begin(), logits.end());
  logits_ = own_logits_;
  sorted_ = false;
}

void Candidates::keep_best(int count) {
  require(count > 0, "at least one candidate must be kept");
  const int size = static_cast<int>(logits_.size());
  const size_t wanted = std::min(count, size);
  if (sorted_ || size == 0) {
    logits_ = logits_.first(wanted);
    return;
  }
  const auto drop_the_worst = [&] {
    std::nth_element(ranks_.begin(), ranks_.begin() + (wanted - 1), ranks_.end(), std::greater());
    ranks_.resize(wanted);
  };
  ranks_.clear();
  // Whenever twice too many have gathered, the worse half goes and the bar rises. It rises only
  // while ids come in order, when a later token that ties with it must lose.
  float bar = -kInfinity;
  for (int i = 0; (i = kernels_.find_above(logits_.data(), i, size, bar)) < size; ++i) {
    ranks_.push_back(rank_of(logits_[i], id(i)));
    if (whole_ && ranks_.size() == 2 * wanted) {
      drop_the_worst();
      bar = value_of(ranks_.back());
    }
  }
  if (ranks_.size() > wanted) drop_the_worst();
  std::sort(ranks_.begin(), ranks_.end(), std::greater());
  ids_.resize(ranks_.size());
  own_logits_.resize(ranks_.size());
  std::transform(ranks_.begin(), ranks_.end(), ids_.begin(), id_of);
  std::transform(ranks_.begin(), ranks_.end(), own_logits_.begin(), value_of);
  logits_ = own_logits_;
  whole_ = false;
  sorted_ = true;
}

int Candidates::draw(NoiseKey key) const {
  const uint64_t stream = mix(mix(mix(mix(0, key.seed), key.sample), key.step), kTokenPurpose);
  // Measured from the best logit, a tiny temperature cannot drown the noise that breaks ties.
  const double top = kernels_.largest(logits_.data(), static_cast<int>(logits_.size()));
  const double sharpness = 1 / temperature_;
  int winner = -1;
  double winning_score = -kInfinity;
  for (size_t i = 0; i < logits_.size(); ++i) {
    const int token = id(i);
    const double logit = (logits_[i] - top) * sharpness;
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

double Candidates::logprob(int token) const {
  require(token >= 0 && size_t(token) < original_.size(), "the token is out of range");
  return original_[token] - log_total_;
}

}  // namespace dunnock
