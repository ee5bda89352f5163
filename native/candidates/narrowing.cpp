// Keeping only some of the candidates, with as little sorting as will do.
#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <numeric>

#include "candidates/candidates.h"
#include "candidates/numerics.h"
#include "candidates/selection.h"
#include "memory.h"
#include "require.h"

namespace dunnock {

namespace {

using namespace passes;

// Distances from 2^-12 to 2^8 fall into 128 buckets an octave, by the leading bits of the float.
constexpr int kBuckets = 20 * 128 + 1;

int bucket_of(float distance) {
  const float above = distance > 0x1p-12f ? distance : 0x1p-12f;
  const float within = above < 0x1p8f ? above : 0x1p8f;
  return (std::bit_cast<int32_t>(within) - std::bit_cast<int32_t>(0x1p-12f)) >> 16;
}

}  // namespace

void Candidates::rank_best(int count) {
  require(count > 0, "at least one candidate must be kept");
  // One for all candidates, which are many in a batch and short-lived in a beam search.
  thread_local Workspace scratch;
  ranks_.clear();
  for (const int i : find_best(logits_, count, scratch.reserve(selection_scratch(size())))) {
    ranks_.push_back(rank_of(logits_[i], id(i)));
  }
  if (ranks_.size() > size_t(count)) {
    std::nth_element(ranks_.begin(), ranks_.begin() + count, ranks_.end(), std::greater());
    ranks_.resize(count);
  }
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

}  // namespace dunnock
