// Reading the candidates, and their statistics.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "candidates/candidates.h"
#include "candidates/numerics.h"
#include "require.h"

namespace dunnock {

namespace {

using namespace passes;

float sum_of(const Kernels& kernels, const float* values, int count) {
  float sum;
  kernels.reduce(Reduction::sum, values, &sum, count, 1);
  return sum;
}

}  // namespace

float Candidates::top() const { return kernels_.largest(logits_.data(), size()); }

int Candidates::count() const { return count_within(kInfinity); }

int Candidates::count_within(double gap) const {
  const float bar = bar_for(gap);
  int count = 0;
  for (const float logit : logits_) count += logit > bar;
  return count;
}

std::vector<Candidates::Ranked> Candidates::best(int count) {
  rank_best(count);
  std::vector<Ranked> ranked;
  ranked.reserve(ranks_.size());
  for (const uint64_t rank : ranks_) {
    ranked.push_back({id_of(rank), (double{value_of(ranks_[0])} - value_of(rank)) / temperature_});
  }
  return ranked;
}

Candidates::Moments Candidates::moments() const {
  const float best = top(), sharpness = 1 / temperature_;
  double total = 0, weighted = 0;
  float exponents[kBlock], weights[kBlock];
  for (int start = 0; start < size(); start += kBlock) {
    const int length = std::min(kBlock, size() - start);
    weigh(kernels_, &logits_[start], length, best, sharpness, exponents, weights);
    total += sum_of(kernels_, weights, length);
    kernels_.elementwise(Function::multiply, weights, exponents, weights, weights, length);
    weighted -= sum_of(kernels_, weights, length);
  }
  return {total, weighted / total};
}

Candidates::Totals Candidates::totals() const {
  const auto [total, mean_gap] = moments();
  return {std::log(total), std::log(total) + mean_gap};
}

double Candidates::deviation() const {
  // In doubles, as a penalised logit's square can overflow a float. Measured from the best, which
  // lies within sqrt(count) deviations of the mean, little cancels.
  constexpr int kChains = 8;
  const float best = top();
  double sums[kChains] = {}, squares[kChains] = {};
  float logits[kBlock];
  for (int start = 0; start < size(); start += kBlock) {
    const int length = std::min(kBlock, size() - start);
    const float* source = &logits_[start];
    for (int i = 0; i < length; ++i) logits[i] = source[i] > -kInfinity ? source[i] : best;
    std::fill(logits + length, logits + round_up(length, kChains), best);
    for (int i = 0; i < length; i += kChains) {
      for (int chain = 0; chain < kChains; ++chain) {
        const double drop = double{best} - logits[i + chain];
        sums[chain] += drop;
        squares[chain] += drop * drop;
      }
    }
  }
  const double finite = count(), mean = std::accumulate(sums, sums + kChains, 0.0) / finite;
  const double variance = std::accumulate(squares, squares + kChains, 0.0) / finite - mean * mean;
  return std::sqrt(std::max(variance, 0.0)) / temperature_;
}

float Candidates::stored(int token) const {
  require(token >= 0 && size_t(token) < original_.size(), "the token is out of range");
  if (whole_) return logits_[token];
  const int index = std::find(ids_.begin(), ids_.begin() + size(), token) - ids_.begin();
  return index < size() ? logits_[index] : -kInfinity;
}

double Candidates::gap(int token) const { return (double{top()} - stored(token)) / temperature_; }

void Candidates::write_gaps(std::span<float> gaps) const {
  const float best = top(), sharpness = 1 / temperature_;
  std::transform(logits_.begin(), logits_.end(), gaps.begin(),
                 [=](float logit) { return (best - logit) * sharpness; });
}

void Candidates::write_row(std::span<float> row) const {
  require(row.size() == original_.size(), "there is no row before the first reset");
  if (whole_ && temperature_ == 1) {
    std::copy(logits_.begin(), logits_.end(), row.begin());
    return;
  }
  std::fill(row.begin(), row.end(), -kInfinity);
  for (int i = 0; i < size(); ++i) {
    if (logits_[i] > -kInfinity) row[id(i)] = bounded(logits_[i] / temperature_);
  }
}

double Candidates::logprob(int token) const {
  require(token >= 0 && size_t(token) < original_.size(), "the token is out of range");
  return original_[token] - log_total_;
}

double Candidates::score(int token) const { return stored(token) - log_total_; }

}  // namespace dunnock
