#include "runner/step.h"

#include <algorithm>
#include <functional>

#include "require.h"

namespace dunnock {

namespace {

// Positions become floats for RoPE, and are exact only up to here.
constexpr int kMostPositions = 1 << 24;

// About two microseconds, several times what it costs to hand work to a spinning thread.
constexpr double kWorkPerThread = 48 << 10;

int end_of(const Span& span) { return span.start + static_cast<int>(span.tokens.size()); }

void check(const Span& span, const Layout& layout) {
  require(!span.tokens.empty() && span.tokens.size() <= kMostPositions && span.start >= 0 &&
              span.start <= kMostPositions && end_of(span) <= kMostPositions,
          "a span needs tokens, at positions from 0 to 2^24");
  require(span.wanted >= 0 && size_t(span.wanted) <= span.tokens.size(),
          "a span wants more rows than it has");
  require(span.two_way >= 0 && span.two_way <= end_of(span),
          "a two-way prompt runs past the end of its span");
  require(
      !layout.has_pages() || span.pages.size() >= size_t(divide_up(end_of(span), kPagePositions)),
      "a span has too few pages");
  require(!layout.has_slots() || span.two_way <= 1, "this plan cannot take a two-way prompt");
}

void sort_longest_first(std::vector<Strand>& strands) {
  std::ranges::sort(strands, {}, &Strand::slot);
  require(std::ranges::adjacent_find(strands, {}, &Strand::slot) == strands.end(),
          "two spans of a step share a slot");
  std::ranges::sort(strands, std::greater(), &Strand::length);
}

}  // namespace

Rows::Rows(const std::vector<Span>& spans, Cache& cache) {
  size_t total = 0;
  for (const Span& span : spans) {
    check(span, cache.layout());
    total += span.tokens.size();
    require(total <= kMostPositions, "a step has too many rows");
    wanted_ += span.wanted;
    most_visible_ = std::max(most_visible_, end_of(span));
    for (int number : span.pages) pages_.push_back(cache.page(number));
  }
  rows_.resize(total);
  Row *wanted = rows_.data(), *unwanted = wanted + wanted_;
  char* const* pages = pages_.data();
  for (const Span& span : spans) {
    if (cache.layout().has_slots()) {
      const int length = end_of(span) - span.start;
      strands_.push_back({cache.slot(span.slot), span.start == 0, length, length - span.wanted,
                          int(unwanted - rows_.data()), int(wanted - rows_.data())});
    }
    const size_t given_width = span.given.size() / span.tokens.size();
    for (int position = span.start; position < end_of(span); ++position) {
      Row*& next = position >= end_of(span) - span.wanted ? wanted : unwanted;
      const int index = position - span.start;
      *next++ = {span.tokens[index],
                 position,
                 std::max(position + 1, span.two_way),
                 pages,
                 span.noise,
                 span.given.data() + index * given_width};
    }
    pages += span.pages.size();
  }
  sort_longest_first(strands_);
}

int Step::threads_for(double work) const {
  return static_cast<int>(std::clamp<double>(work * (1 / kWorkPerThread), 1, pool.threads()));
}

}  // namespace dunnock
