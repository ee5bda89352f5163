// Attention over a paged cache. Each segment of positions has its own scores, softmax and weighted
// values, and the segments are then merged in order.
//
// Segments and lanes are aligned to absolute positions, and values are added in position order. So
// a query's result depends neither on the queries beside it nor on which thread took a segment.
#pragma once

#include "kernels/tile.h"
#include "simd/functions.h"

namespace dunnock::DUNNOCK_ISA {

// A tile is a page of positions wide when it scores, or two where a page is a single panel. It is
// as many columns wide when it weighs values.
constexpr int kPagePanels = kPagePositions / kPanelWidth;
constexpr int kTilePanels = larger(kPagePanels, 2);
constexpr int kTilePages = kTilePanels / kPagePanels;
constexpr int kQueriesAtOnce =
    kTileSums / (2 * kTilePanels) < kTileRows ? kTileSums / (2 * kTilePanels) : kTileRows;
constexpr int kSegmentPages = kSegment / kPagePositions;

// The end of a partial.
struct Softmax {
  float best, total;  // the largest score, and the sum of exp(score - best)
};

// Rows of floats.
struct Table {
  float* data;
  size_t stride;
  float* row(int index) const { return data + index * stride; }
  Table from(int index, int column) const { return {row(index) + column, stride}; }
  float* figures(int index) const { return row(index + 1) - 16; }
};

inline Table partials_of(const Attention& work, int segment) {
  const size_t stride = partial_floats(work.head.value_size);
  return {work.partials + (segment - work.begin / kSegment) * work.count * stride, stride};
}

// The keys or the values of one page are a block. Blocks lie far apart, where the hardware cannot
// follow, and memory serves several of them at once twice as fast as one after another. This keeps
// a lookahead kStreams blocks ahead, in the order of reading: a segment's keys, its values, and
// then the next segment.
class BlockCursor {
 public:
  BlockCursor(const Attention& work, int first_page, int end_page, size_t element_bytes)
      : work_(work),
        block_bytes_((work.head.key_size + work.head.value_size) * element_bytes * kPagePositions /
                     2),
        end_page_(end_page) {
    start_segment(first_page);
    for (int i = 0; i < kTilePages; ++i) next_block();  // these are read at once
    move_on();
    lookahead_.advance = 64 / divide_up(work.count, kQueriesAtOnce);  // the tiles share the task
  }

  Lookahead& lookahead() {
    if (lookahead_.address >= blocks_end_) move_on();
    return lookahead_;
  }

 private:
  void start_segment(int page) {
    page_ = segment_begin_ = page;
    segment_end_ = smaller((page / kSegmentPages + 1) * kSegmentPages, end_page_);
    in_values_ = false;
  }

  uintptr_t next_block() {
    if (page_ == segment_end_) {
      if (!in_values_) {
        page_ = segment_begin_, in_values_ = true;
      } else if (page_ < end_page_) {
        start_segment(page_);
      } else {
        --page_;  // the last block, again
      }
    }
    const size_t offset = in_values_ ? work_.head.value_offset : work_.head.key_offset;
    return reinterpret_cast<uintptr_t>(work_.pages[page_++]) + offset;
  }

  void move_on() {
    lookahead_.address = next_block();
    for (int i = 1; i < kStreams; ++i) lookahead_.offsets[i] = next_block() - lookahead_.address;
    blocks_end_ = lookahead_.address + block_bytes_;
  }

  const Attention& work_;
  const size_t block_bytes_;
  const int end_page_;
  int page_, segment_begin_, segment_end_;
  bool in_values_;
  Lookahead lookahead_ = {};
  uintptr_t blocks_end_;
};

// Rows of cached elements, in panels. Strides are in bytes.
struct Cached {
  const char* data;
  size_t panel_stride, row_stride;
  int rows;
};

// sums (+)= left x right
template <class Codec, int kPanels, int kRows, bool kResume>
__attribute__((noinline)) void cache_tile(Table left, const Cached& right, Table sums,
                                          Lookahead& lookahead) {
  Tile<Codec, kPanels, kRows> tile;
  tile.for_each([&](int row, int vector, Floats& sum) {
    sum = kResume ? load(sums.row(row) + vector * kLanes) : Floats{};
  });
  const size_t panel_stride = kResume || kTilePages == 1 ? Codec::kStepBytes : right.panel_stride;
  const size_t row_stride = kResume ? right.row_stride : kPagePanels * Codec::kStepBytes;
  tile.template accumulate<Level::second>(right.data, panel_stride, row_stride, left.data,
                                          left.stride, right.rows, lookahead);
  tile.for_each(
      [&](int row, int vector, Floats sum) { store(sums.row(row) + vector * kLanes, sum); });
}

// Replaces scores [begin, end) with their exponentials.
inline Softmax exponentiate(float* scores, int begin, int end) {
  const int first = begin / kLanes * kLanes, last = divide_up(end, kLanes) * kLanes;
  const auto hide_unseen = [&](int start) {
    const Ints positions = lane_numbers() + start;
    const Ints seen = (positions >= begin) & (positions < end);
    store(scores + start, seen != 0 ? load(scores + start) : splat(-kInfinity));
  };
  hide_unseen(first);
  hide_unseen(last - kLanes);
  // A mask may hide a whole segment, which must then weigh nothing, not NaN.
  const float best = larger(largest_of(scores + first, last - first), -__FLT_MAX__);
  Floats sum = {};
  for (int i = first; i < last; i += kLanes) {
    const Floats weights = exp_of_negative(load(scores + i) - best);
    store(scores + i, weights);
    sum += weights;
  }
  return {best, sum_of_lanes(sum)};
}

inline void scale_row(const float* source, float factor, float* target, int count) {
  for (int i = 0; i < count; i += kLanes) {
    store(target + i, load(source + i, count - i) * factor, count - i);
  }
}

template <class Codec>
class Attender {
 public:
  Attender(const Attention& work, int begin, int end, float* scratch)
      : work_(work),
        head_(work.head),
        first_page_(begin / kPagePositions),
        end_page_(divide_up(end, kPagePositions)),
        cursor_(work, first_page_, end_page_, kElementBytes),
        queries_{scratch, partial_floats(head_.key_size)},
        scores_{queries_.row(work.count), partial_floats(kSegment)} {}

  void run() {
    for (int q = 0; q < work_.count; ++q) {
      scale_row(work_.queries[q].input, work_.scale, queries_.row(q), head_.key_size);
    }
    for (int first = first_page_, end; first < end_page_; first = end) {
      const int segment = first / kSegmentPages;
      end = smaller((segment + 1) * kSegmentPages, end_page_);
      const Table partials = partials_of(work_, segment);
      for (int page = first; page < end; page += kTilePages) score(page, end - page);
      for (int q = 0; q < work_.count; ++q) {
        for (size_t i = 0; i < partials.stride; i += kLanes) store(partials.row(q) + i, Floats{});
        to_weights(q, segment * kSegment, partials.figures(q));
      }
      for (int page = first; page < end; ++page) weigh(page, partials);
    }
  }

 private:
  static constexpr size_t kElementBytes = sizeof(typename Codec::Element);

  static int column_of(int page) { return page % kSegmentPages * kPagePositions; }

  void score(int page, int pages_left) {
    const int pages = smaller(pages_left, kTilePages);
    const auto address = [&](int each) { return reinterpret_cast<uintptr_t>(work_.pages[each]); };
    const Cached keys = {work_.pages[page] + head_.key_offset,
                         address(page + pages - 1) - address(page), 0,
                         head_.key_size - (work_.rescoring ? work_.rescoring->terms : 0)};
    Lookahead& lookahead = cursor_.lookahead();
    for (int q = 0; q < work_.count; q += kQueriesAtOnce) {
      with_constant<kQueriesAtOnce>(work_.count - q, [&]<int kRows>(Constant<kRows>) {
        with_constant<kTilePages>(pages, [&]<int kPages>(Constant<kPages>) {
          cache_tile<Codec, kPages * kPagePanels, kRows, false>(
              queries_.from(q, 0), keys, scores_.from(q, column_of(page)), lookahead);
        });
      });
    }
  }

  // `origin` is the segment's first position.
  void to_weights(int q, int origin, float* figures) {
    const int begin = larger(work_.queries[q].begin - origin, 0);
    const int end = smaller(work_.queries[q].end - origin, kSegment);
    if (begin >= end) return;
    if (const Rescoring* rescoring = work_.rescoring) {
      rescoring->rescore(rescoring->context, q, origin + begin, origin + end,
                         scores_.row(q) + begin);
    }
    if (work_.softmax) write(figures, exponentiate(scores_.row(q), begin, end));
  }

  // A value that a query does not see is never read for it: were it NaN, a weight of zero would
  // not hide it. So queries share a tile only if they see the same slots of this page.
  void weigh(int page, Table sums) {
    constexpr int kTileColumns = kTilePanels * kPanelWidth;
    Lookahead& lookahead = cursor_.lookahead();
    const int start = page * kPagePositions;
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
      Cached values = {work_.pages[page] + head_.value_offset + first * row_bytes, 0, row_bytes,
                       end - first};
      // The last panel may run into the next row. Those lanes are never used.
      for (int column = 0; column < head_.value_size; column += kTileColumns) {
        const int panels = divide_up(head_.value_size - column, kPanelWidth);
        with_constant<kQueriesAtOnce>(rows, [&]<int kRows>(Constant<kRows>) {
          with_constant<kTilePanels>(panels, [&]<int kPanels>(Constant<kPanels>) {
            cache_tile<Codec, kPanels, kRows, true>(scores_.from(q, column_of(page) + first),
                                                    values, sums.from(q, column), lookahead);
          });
        });
        values.data += kTileColumns * kElementBytes;
      }
    }
  }

  const Attention& work_;
  const HeadLayout head_;
  const int first_page_, end_page_;
  BlockCursor cursor_;
  const Table queries_;  // [count, key_size], scaled
  const Table scores_;   // [count, kSegment]
};

inline void attend(const Attention& work, int begin, int end, float* scratch) {
  if (work.head.halves) return Attender<Float16Codec>(work, begin, end, scratch).run();
  Attender<Float32Codec>(work, begin, end, scratch).run();
}

// Leaves the weighted values of all a query's segments in its first, and returns their divisor.
inline float merge_segments(const Attention& work, int q) {
  const Query& query = work.queries[q];
  const int first = query.begin / kSegment, end = divide_up(query.end, kSegment);
  const auto softmax_of = [&](int segment) {
    return read<Softmax>(partials_of(work, segment).figures(q));
  };
  if (end - first == 1 && query.sink == -kInfinity) return softmax_of(first).total;
  float best = query.sink;
  for (int segment = first; segment < end; ++segment) best = larger(softmax_of(segment).best, best);
  float total = exp_of_negative(splat(query.sink - best))[0];
  float* sums = partials_of(work, first).row(q);
  for (int segment = first; segment < end; ++segment) {
    // Without a softmax every `best` is zero, and so every factor is one.
    const Floats factor = exp_of_negative(splat(softmax_of(segment).best - best));
    total += factor[0] * softmax_of(segment).total;
    const float* own = partials_of(work, segment).row(q);
    for (int i = 0; i < work.head.value_size; i += kLanes) {
      store(sums + i,
            multiply_add(load(own + i), factor, segment == first ? Floats{} : load(sums + i)));
    }
  }
  return total;
}

inline void conclude(const Attention& work) {
  for (int q = 0; q < work.count; ++q) {
    const Query& query = work.queries[q];
    const float total = merge_segments(work, q);
    scale_row(partials_of(work, query.begin / kSegment).row(q), work.softmax ? 1 / total : 1,
              query.output, work.head.value_size);
  }
}

}  // namespace dunnock::DUNNOCK_ISA
