// Attention over a paged cache: all scores, then their softmax, then the weighted values.
//
// Lanes are aligned to absolute positions and values are added in position order, so a query's
// result does not depend on the queries beside it.
#pragma once

#include "kernels/tile.h"
#include "simd/functions.h"

namespace dunnock::DUNNOCK_ISA {

// A tile is one page of positions wide when it scores, and as many columns when it weighs values.
constexpr int kPagePanels = kPagePositions / kPanelWidth;
constexpr int kQueriesAtOnce =
    kTileSums / (2 * kPagePanels) < kTileRows ? kTileSums / (2 * kPagePanels) : kTileRows;

template <class Codec>
void remember_with(const HeadLayout& head, const float* key, const float* value, char* page,
                   int slot) {
  using Element = typename Codec::Element;
  const auto copy = [](const float* source, int count, Element* target, size_t stride) {
    for (int start = 0; start < count; start += kLanes) {
      if (stride == 1 && start + kLanes <= count) {
        Codec::narrow(target + start, load(source + start));
        continue;
      }
      Element narrowed[kLanes];
      Codec::narrow(narrowed, load(source + start, count - start));
      for (int i = 0; i < smaller(kLanes, count - start); ++i) {
        target[(start + i) * stride] = narrowed[i];
      }
    }
  };
  Element* keys = reinterpret_cast<Element*>(page + head.key_offset);
  Element* values = reinterpret_cast<Element*>(page + head.value_offset);
  copy(key, head.key_size, keys + slot, kPagePositions);
  copy(value, head.value_size, values + slot * head.value_size, 1);
}

inline void remember(const HeadLayout& head, const float* key, const float* value, char* page,
                     int slot) {
  if (head.halves) return remember_with<Float16Codec>(head, key, value, page, slot);
  remember_with<Float32Codec>(head, key, value, page, slot);
}

inline void recall(const HeadLayout& head, const char* page, int slot, float* value) {
  with_float_codec(head.halves ? Format::float16 : Format::float32, [&]<class Codec>(Codec) {
    const auto* values = reinterpret_cast<const typename Codec::Element*>(page + head.value_offset);
    widen_row<Codec>(values + slot * head.value_size, head.value_size, value);
  });
}

// Rows of floats in the scratch space.
struct Table {
  float* data;
  size_t stride;
  float* row(int index) const { return data + index * stride; }
  Table from(int index, int column) const { return {row(index) + column, stride}; }
};

// sums (+)= left x right, where `right` is `steps` rows of cached elements.
template <class Codec, int kPanels, int kRows, bool kResume>
__attribute__((noinline)) void cache_tile(Table left, const char* right, size_t right_stride,
                                          int steps, Table sums, Lookahead& lookahead) {
  Tile<Codec, kPanels, kRows> tile;
  tile.for_each([&](int row, int vector, Floats& sum) {
    sum = kResume ? load(sums.row(row) + vector * kLanes) : Floats{};
  });
  tile.accumulate(right, Codec::kStepBytes, right_stride, left.data, left.stride, steps, lookahead);
  tile.for_each(
      [&](int row, int vector, Floats sum) { store(sums.row(row) + vector * kLanes, sum); });
}

// Replaces scores [begin, end) with their exponentials, and returns the sum with the sink's.
inline float exponentiate(float* scores, int begin, int end, float sink) {
  const int first = begin / kLanes * kLanes, last = divide_up(end, kLanes) * kLanes;
  const auto hide_unseen = [&](int start) {
    const Ints positions = lane_numbers() + start;
    const Ints seen = (positions >= begin) & (positions < end);
    store(scores + start, seen != 0 ? load(scores + start) : splat(-kInfinity));
  };
  hide_unseen(first);
  hide_unseen(last - kLanes);
  const float best = larger(largest_of(scores + first, last - first), sink);
  Floats sum = exp_of_negative(lane_numbers() == 0 ? splat(sink - best) : splat(-kInfinity));
  for (int i = first; i < last; i += kLanes) {
    const Floats weights = exp_of_negative(load(scores + i) - best);
    store(scores + i, weights);
    sum += weights;
  }
  return sum_of_lanes(sum);
}

template <class Codec>
class Attender {
 public:
  explicit Attender(const Attention& work) : work_(work), head_(work.head) {
    int begin = work.queries[0].begin, end = work.queries[0].end;
    for (int q = 1; q < work.count; ++q) {
      begin = smaller(begin, work.queries[q].begin);
      end = larger(end, work.queries[q].end);
    }
    product_size_ = head_.key_size - (work.rescoring ? work.rescoring->terms : 0);
    fetch_step_ = 64 / divide_up(work.count, kQueriesAtOnce);
    pages_ = work.pages + begin / kPagePositions;
    origin_ = begin / kPagePositions * kPagePositions;
    page_count_ = divide_up(end - origin_, kPagePositions);
    const auto padded = [](int size) -> size_t {
      return divide_up(size, kPagePositions) * kPagePositions;
    };
    queries_ = {work.scratch, padded(head_.key_size)};
    sums_ = {queries_.row(work.count), padded(head_.value_size)};
    scores_ = {sums_.row(work.count), padded(end - origin_)};
  }

  void run() {
    for (int q = 0; q < work_.count; ++q) {
      scale(work_.queries[q].input, work_.scale, queries_.row(q), head_.key_size);
      for (size_t i = 0; i < sums_.stride; i += kLanes) store(sums_.row(q) + i, Floats{});
    }
    for (int page = 0; page < page_count_; ++page) score(page);
    float totals[kMostQueries];
    const Rescoring* rescoring = work_.rescoring;
    for (int q = 0; q < work_.count; ++q) {
      const Query& query = work_.queries[q];
      const int begin = query.begin - origin_, end = query.end - origin_;
      if (rescoring) rescoring->rescore(rescoring->context, q, scores_.row(q) + begin);
      const bool softmax = !rescoring || rescoring->softmax;
      totals[q] = softmax ? exponentiate(scores_.row(q), begin, end, query.sink) : 1;
    }
    for (int page = 0; page < page_count_; ++page) weigh(page);
    for (int q = 0; q < work_.count; ++q) {
      scale(sums_.row(q), 1.0f / totals[q], work_.queries[q].output, head_.value_size);
    }
  }

 private:
  static constexpr size_t kElementBytes = sizeof(typename Codec::Element);

  static void scale(const float* source, float factor, float* target, int count) {
    for (int i = 0; i < count; i += kLanes) {
      store(target + i, load(source + i, count - i) * factor, count - i);
    }
  }

  // Pages lie far apart, where the hardware cannot follow. While one block is read, this fetches
  // the block after it: all the keys come first, then all the values.
  Lookahead after(int block) const {
    const int next = smaller(block + 1, 2 * page_count_ - 1);
    const bool keys = next < page_count_;
    const char* start =
        keys ? pages_[next] + head_.key_offset : pages_[next - page_count_] + head_.value_offset;
    const size_t bytes =
        kPagePositions * kElementBytes * (keys ? head_.key_size : head_.value_size);
    return {reinterpret_cast<uintptr_t>(start), bytes / kStreams, fetch_step_};
  }

  void score(int page) {
    Lookahead lookahead = after(page);
    for (int q = 0; q < work_.count; q += kQueriesAtOnce) {
      with_constant<kQueriesAtOnce>(work_.count - q, [&]<int kRows>(Constant<kRows>) {
        cache_tile<Codec, kPagePanels, kRows, false>(
            queries_.from(q, 0), pages_[page] + head_.key_offset, kPagePositions * kElementBytes,
            product_size_, scores_.from(q, page * kPagePositions), lookahead);
      });
    }
  }

  // A value that a query does not see is never read for it: were it NaN, a weight of zero would
  // not hide it. So queries share a tile only if they see the same slots of this page.
  void weigh(int page) {
    Lookahead lookahead = after(page_count_ + page);
    const int start = origin_ + page * kPagePositions;
    const auto first_slot = [&](int q) { return larger(work_.queries[q].begin - start, 0); };
    const auto end_slot = [&](int q) {
      return smaller(work_.queries[q].end - start, kPagePositions);
    };
    for (int q = 0, rows; q < work_.count; q += rows) {
      const int first = first_slot(q), end = end_slot(q);
      for (rows = 1; rows < kQueriesAtOnce && q + rows < work_.count; ++rows) {
        if (first_slot(q + rows) != first || end_slot(q + rows) != end) break;
      }
      if (first >= end) continue;
      const size_t row_bytes = head_.value_size * kElementBytes;
      const char* values = pages_[page] + head_.value_offset + first * row_bytes;
      // The last panel may run into the next row. Those lanes are never used.
      for (int column = 0; column < head_.value_size; column += kPagePositions) {
        const int panels = divide_up(head_.value_size - column, kPanelWidth);
        with_constant<kQueriesAtOnce>(rows, [&]<int kRows>(Constant<kRows>) {
          with_constant<kPagePanels>(panels, [&]<int kPanels>(Constant<kPanels>) {
            cache_tile<Codec, kPanels, kRows, true>(scores_.from(q, page * kPagePositions + first),
                                                    values + column * kElementBytes, row_bytes,
                                                    end - first, sums_.from(q, column), lookahead);
          });
        });
      }
    }
  }

  const Attention& work_;
  const HeadLayout head_;
  char* const* pages_;  // from the first page that any query sees
  int origin_;          // that page's first position
  int page_count_;
  int product_size_;
  size_t fetch_step_;  // so that all the tiles of one block together fetch the next
  Table queries_;      // [count, key_size], scaled
  Table sums_;         // [count, value_size]
  Table scores_;       // [count, positions from origin_]
};

inline void attend(const Attention& work) {
  if (work.head.halves) return Attender<Float16Codec>(work).run();
  Attender<Float32Codec>(work).run();
}

}  // namespace dunnock::DUNNOCK_ISA
