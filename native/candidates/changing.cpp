// Starting from a row of logits, and changing or masking them.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "candidates/candidates.h"
#include "candidates/numerics.h"
#include "candidates/selection.h"
#include "require.h"

namespace dunnock {

namespace {

using namespace passes;

void require_temperature(double temperature) {
  require(temperature >= 1e-30 && temperature <= 1e30, "a temperature is from 1e-30 to 1e30");
}

}  // namespace

Candidates::Candidates(const Kernels& kernels, double temperature)
    : kernels_(kernels), first_temperature_(temperature), temperature_(temperature) {
  require_temperature(temperature);
}

bool Candidates::reset(std::span<const float> logits) {
  require(is_size(logits.size()), "there must be between 1 and 2^28 logits");
  original_ = logits_ = logits;
  temperature_ = first_temperature_;
  whole_ = true;
  sorted_ = false;
  log_total_ = kernels_.log_sum_exp(logits.data(), size());
  return std::isfinite(log_total_);
}

float* Candidates::own(int count) {
  if (own_logits_.size() < size_t(count)) own_logits_.resize(count);
  return own_logits_.data();
}

float* Candidates::own_whole_row() {
  const int vocabulary = static_cast<int>(original_.size());
  if (!whole_) {
    const std::vector<float> kept(logits_.begin(), logits_.end());
    std::fill_n(own(vocabulary), vocabulary, -kInfinity);
    for (size_t i = 0; i < kept.size(); ++i) own_logits_[ids_[i]] = kept[i];
  } else if (logits_.data() != own_logits_.data()) {
    std::copy(logits_.begin(), logits_.end(), own(vocabulary));
  }
  logits_ = {own_logits_.data(), original_.size()};
  whole_ = true;
  sorted_ = false;
  return own_logits_.data();
}

void Candidates::divide(double temperature) {
  require_temperature(temperature_ * temperature);
  temperature_ *= temperature;
}

float Candidates::replace(std::span<const float> logits) {
  require(logits.size() == original_.size(), "there must be one logit for each token");
  float* row = own_whole_row();
  for (size_t i = 0; i < logits.size(); ++i) {
    const float given = logits[i];
    row[i] = row[i] == -kInfinity ? -kInfinity : given;
  }
  temperature_ = 1;
  float best;
  kernels_.reduce(Reduction::max, row, &best, size(), 1);
  return best;
}

template <class Change>
void Candidates::change(std::span<const int> tokens, Change changed) {
  if (tokens.empty()) return;
  float* row = own_whole_row();
  for (size_t i = 0; i < tokens.size(); ++i) {
    const size_t token = tokens[i];
    if (token < logits_.size() && row[token] > -kInfinity) row[token] = changed(row[token], i);
  }
}

void Candidates::add(std::span<const int> tokens, std::span<const double> amounts) {
  require(tokens.size() == amounts.size(), "there must be one amount for each token");
  change(tokens, [&](float logit, size_t i) { return bounded(logit + amounts[i] * temperature_); });
}

void Candidates::scale(std::span<const int> tokens, double positive, double negative) {
  const double factors[] = {negative, positive};  // signs are too random for a branch
  change(tokens, [&](float logit, size_t) { return bounded(logit * factors[logit > 0]); });
}

void Candidates::bend(double square, double cube) {
  const float best = top(), sharpness = 1 / temperature_, a = bounded(square), b = bounded(cube);
  const int count = size();
  float* row = own(count);
  for (int i = 0; i < count; i += 4) {
    const int lanes = std::min(count - i, 4);
    Floats logits = {};
    lanes == 4 ? std::memcpy(&logits, &logits_[i], 16)
               : std::memcpy(&logits, &logits_[i], 4 * lanes);
    const Floats drop = best - logits, gap = drop * sharpness;
    Floats bent = best - drop * gap * (a + b * gap);
    bent = bent > -kLargestLogit ? bent : Floats{} - kLargestLogit;  // which NaN also takes
    bent = logits > -kInfinity ? bent : logits;
    lanes == 4 ? std::memcpy(row + i, &bent, 16) : std::memcpy(row + i, &bent, 4 * lanes);
  }
  logits_ = {row, logits_.size()};
  sorted_ = false;
}

bool Candidates::restrict(std::span<const int32_t> words) {
  const int vocabulary = static_cast<int>(original_.size());
  require(words.size() == size_t(divide_up(vocabulary, 32)), "a mask has one bit for each token");
  float* row = own_whole_row();
  copy_allowed({row, original_.size()},
               {reinterpret_cast<const uint32_t*>(words.data()), words.size()}, row);
  return kernels_.find_above(row, 0, vocabulary, -kInfinity) < vocabulary;
}

void Candidates::remove(std::span<const int> tokens) {
  std::vector<float> before(tokens.size(), -kInfinity);
  change(tokens, [&](float logit, size_t i) {
    before[i] = logit;
    return -kInfinity;
  });
  if (kernels_.find_above(logits_.data(), 0, size(), -kInfinity) < size()) return;
  for (size_t i = 0; i < tokens.size(); ++i) {
    if (before[i] > -kInfinity) own_logits_[tokens[i]] = before[i];
  }
}

}  // namespace dunnock
