#include "candidates.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <limits>
#include <numbers>
#include <numeric>

#include "require.h"

namespace dunnock {

namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
// A changed logit stays within this, so that the difference of two is finite.
constexpr float kLargestLogit = std::numeric_limits<float>::max() / 4;
constexpr int kBlock = 256;  // logits that a pass works on at once; float sums stay this short
constexpr int kRun = 64;     // logits that are taken or passed over together

// Every CPU has vectors of this size, so this file needs no copy for each instruction set.
typedef float Floats __attribute__((vector_size(16)));
typedef int32_t Ints __attribute__((vector_size(16)));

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

// Keeps the uses of one key apart.
enum class Purpose : uint64_t { token, coin };

uint64_t stream_of(NoiseKey key, Purpose purpose) {
  return mix(mix(mix(mix(0, key.seed), key.sample), key.step), uint64_t(purpose));
}

float bounded(double logit) { return std::clamp<double>(logit, -kLargestLogit, kLargestLogit); }

float sum_of(const Kernels& kernels, const float* values, int count) {
  float sum;
  kernels.reduce(Reduction::sum, values, &sum, count, 1);
  return sum;
}

// e^-gap. Larger gaps than this weigh next to nothing, and would give slow subnormals.
constexpr float kWidestGap = 80;

void weigh(const Kernels& kernels, const float* logits, int count, float top, float sharpness,
           float* exponents, float* weights) {
  for (int i = 0; i < count; ++i) {
    const float exponent = (logits[i] - top) * sharpness;
    exponents[i] = exponent > -kWidestGap ? exponent : -kWidestGap;
  }
  kernels.elementwise(Function::exp, exponents, exponents, exponents, weights, count);
}

// Distances from 2^-12 to 2^8 fall into 128 buckets an octave, by the leading bits of the float.
constexpr int kBuckets = 20 * 128 + 1;

int bucket_of(float distance) {
  const float above = distance > 0x1p-12f ? distance : 0x1p-12f;
  const float within = above < 0x1p8f ? above : 0x1p8f;
  return (std::bit_cast<int32_t>(within) - std::bit_cast<int32_t>(0x1p-12f)) >> 16;
}

// The next float down from one that is not -infinity, without a call into a cold library.
float just_below(float value) {
  if (value == 0) return -std::numeric_limits<float>::denorm_min();
  return std::bit_cast<float>(std::bit_cast<int32_t>(value) + (value > 0 ? -1 : 1));
}

void require_temperature(double temperature) {
  require(temperature >= 1e-30 && temperature <= 1e30, "a temperature is from 1e-30 to 1e30");
}

}  // namespace

double coin(NoiseKey key) { return (stream_of(key, Purpose::coin) >> 11) * 0x1p-53; }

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
  const int vocabulary = static_cast<int>(original_.size()), whole_words = vocabulary / 32;
  require(words.size() == size_t(divide_up(vocabulary, 32)), "a mask has one bit for each token");
  float* row = own_whole_row();
  for (int word = 0; word < whole_words; ++word) {
    if (words[word] == -1) continue;
    const Ints bits = Ints{} + words[word];
    for (int first = 0; first < 32; first += 4) {
      Floats logits;
      std::memcpy(&logits, row + 32 * word + first, 16);
      logits = (bits & Ints{1, 2, 4, 8} << first) == 0 ? Floats{} - kInfinity : logits;
      std::memcpy(row + 32 * word + first, &logits, 16);
    }
  }
  for (int token = 32 * whole_words; token < vocabulary; ++token) {
    if (!(words.back() >> token % 32 & 1)) row[token] = -kInfinity;
  }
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

void Candidates::rank_best(int count) {
  require(count > 0, "at least one candidate must be kept");
  const int size = this->size();
  const size_t wanted = std::min(count, size);
  const auto drop_the_worst = [&] {
    std::nth_element(ranks_.begin(), ranks_.begin() + (wanted - 1), ranks_.end(), std::greater());
    ranks_.resize(wanted);
  };
  // Each part of the row offers its largest logit. The best tokens are no worse than the last of
  // the best offers, so most parts need no second look.
  const int length = round_up(static_cast<int>(size / (8 * wanted + 1)) + 1, kRun);
  peaks_.resize(divide_up(size, length));
  ranks_.clear();
  for (int part = 0, start = 0; start < size; ++part, start += length) {
    peaks_[part] = kernels_.largest(&logits_[start], std::min(length, size - start));
    if (peaks_[part] > -kInfinity) ranks_.push_back(rank_of(peaks_[part], part));
  }
  float bar = -kInfinity;
  if (ranks_.size() > wanted) {
    drop_the_worst();
    bar = just_below(value_of(ranks_.back()));
  }
  ranks_.clear();
  // Whenever twice too many have gathered, the worse half goes and the bar rises. A later token
  // that ties with it must lose only while ids come in order.
  for (int part = 0, start = 0; start < size; ++part, start += length) {
    if (peaks_[part] <= bar) continue;
    const int stop = std::min(start + length, size);
    for (int i = start; (i = kernels_.find_above(logits_.data(), i, stop, bar)) < stop; ++i) {
      ranks_.push_back(rank_of(logits_[i], id(i)));
      if (ranks_.size() == 2 * wanted) {
        drop_the_worst();
        bar = whole_ ? value_of(ranks_.back()) : just_below(value_of(ranks_.back()));
      }
    }
  }
  if (ranks_.size() > wanted) drop_the_worst();
  std::sort(ranks_.begin(), ranks_.end(), std::greater());
}

void Candidates::keep_best(int count) {
  if (sorted_ && count > 0) {
    logits_ = logits_.first(std::min(count, size()));
    return;
  }
  rank_best(count);
  if (ids_.size() < ranks_.size()) ids_.resize(ranks_.size());
  float* kept = own(static_cast<int>(ranks_.size()));
  std::transform(ranks_.begin(), ranks_.end(), ids_.begin(), id_of);
  std::transform(ranks_.begin(), ranks_.end(), kept, value_of);
  logits_ = {kept, ranks_.size()};
  whole_ = false;
  sorted_ = true;
}

// Keeps those that `keeps(logit, id)`, none of which is at or below `bar`. Order is preserved.
template <class Keeps>
void Candidates::keep_if(float bar, Keeps keeps) {
  const int count = size();
  if (ids_.size() < size_t(count)) ids_.resize(count);
  const float* logits = logits_.data();
  float* kept_logits = own(count);
  int* ids = ids_.data();
  const bool whole = whole_;
  int kept = 0;
  for (int i = 0; (i = kernels_.find_above(logits, i, count, bar)) < count;) {
    for (const int stop = std::min(i + kRun, count); i < stop; ++i) {
      const float logit = logits[i];
      const int token = whole ? i : ids[i];
      kept_logits[kept] = logit;
      ids[kept] = token;
      kept += keeps(logit, token);
    }
  }
  logits_ = {kept_logits, size_t(kept)};
  whole_ = false;
}

void Candidates::keep_from(uint64_t rank) {
  const float last = value_of(rank);
  const int last_id = id_of(rank);
  keep_if(just_below(last), [=](float logit, int token) {
    return __builtin_expect(logit == last, 0) ? token <= last_id : logit > last;
  });
}

// Takes tokens in order of their gap's distance from `centre`, the better first among equals,
// until their number, or their share of the mass, reaches `wanted`. A histogram finds the bucket
// in which that happens, and only that one is sorted.
Candidates::Member Candidates::last_member(float centre, bool by_mass, double wanted) const {
  const int count = size();
  const float best = top(), sharpness = by_mass ? 1 / temperature_ : 1;
  const auto distance_of = [=](float logit) {
    return std::abs((best - logit) * sharpness - centre);
  };
  std::vector<double> histogram(kBuckets);
  std::vector<int16_t> buckets(count);
  float exponents[kBlock], weights[kBlock];
  std::fill_n(weights, kBlock, 1.0f);
  for (int start = 0; start < count; start += kBlock) {
    const int length = std::min(kBlock, count - start);
    const float* logits = &logits_[start];
    int16_t* bucket = &buckets[start];
    if (by_mass) weigh(kernels_, logits, length, best, sharpness, exponents, weights);
    for (int i = 0; i < length; ++i) bucket[i] = bucket_of(distance_of(logits[i]));
    for (int i = 0; i < length; ++i) histogram[bucket[i]] += weights[i];
  }
  if (by_mass) wanted *= std::accumulate(histogram.begin(), histogram.end(), 0.0);

  int16_t crossing = 0;
  double reached = 0;
  for (; crossing < kBuckets - 1; ++crossing) {
    if (histogram[crossing] > 0 && reached + histogram[crossing] >= wanted) break;
    reached += histogram[crossing];
  }
  std::vector<Member> members;
  for (int start = 0; start < count; start += kRun) {
    const int stop = std::min(start + kRun, count);
    int16_t found = 0;
    for (int i = start; i < stop; ++i) found += buckets[i] == crossing;
    for (int i = start; found; ++i) {
      if (buckets[i] != crossing) continue;
      --found;
      if (logits_[i] == -kInfinity) continue;
      const float weight = by_mass ? std::exp((logits_[i] - best) * sharpness) : 1;
      members.push_back({distance_of(logits_[i]), weight, rank_of(logits_[i], id(i))});
    }
  }
  std::sort(members.begin(), members.end(), [](const Member& a, const Member& b) {
    return a.distance != b.distance ? a.distance < b.distance : a.rank > b.rank;
  });
  for (const Member& member : members) {
    if ((reached += member.weight) >= wanted) return member;
  }
  constexpr float kLowest = std::numeric_limits<float>::lowest();
  return members.empty() ? Member{kInfinity, 0, rank_of(kLowest, kLargestSize)} : members.back();
}

void Candidates::keep_count(int count) {
  constexpr int kWorthSorting = 256;
  if (sorted_ || count <= kWorthSorting) return keep_best(count);
  if (count < size()) keep_from(last_member(0, false, count).rank);
}

void Candidates::keep_mass(double mass) { keep_from(last_member(0, true, mass).rank); }

void Candidates::keep_typical(double mass) {
  const float best = top(), sharpness = 1 / temperature_, centre = moments().mean_gap;
  const float farthest = last_member(centre, true, mass).distance;
  // The bar only saves time, so it lies well clear of any rounding.
  keep_if(bar_for((centre + farthest) * 1.001), [=](float logit, int) {
    return (std::abs((best - logit) * sharpness - centre) <= farthest) & (logit > -kInfinity);
  });
}

// The largest stored logit whose gap exceeds this one.
float Candidates::bar_for(double gap) const {
  const double least = top() - gap * temperature_;
  if (!(least >= std::numeric_limits<float>::lowest())) return -kInfinity;
  const float rounded = std::min<double>(least, std::numeric_limits<float>::max());
  return rounded < least ? rounded : just_below(rounded);
}

void Candidates::keep_within(double gap) {
  const float bar = bar_for(std::max(gap, 0.0));
  keep_if(bar, [=](float logit, int) { return logit > bar; });
}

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
