// Products with packed weights.
#pragma once

#include "kernels/compact.h"
#include "kernels/integers.h"
#include "kernels/tile.h"

namespace dunnock::DUNNOCK_ISA {

template <class Codec>
constexpr bool kIsInteger = sizeof(typename Codec::Input) < sizeof(float);

// Panels that fit in one tile beside `rows` rows. Four registers must stay free for the operands,
// and with sixteen registers a wide tile of integers needs a fifth.
constexpr int panels_beside(int rows) {
  const int sums = kTileSums < 16 ? 8 : kTileSums;
  return 2 * kStreams * rows <= sums ? kStreams : 4 * rows <= sums ? 2 : 1;
}

// One tile's part of a Product. Its fields are copies, which stores to the output cannot alias.
struct TileView {
  const char* weights;
  size_t panel_stride;
  const float* input;
  const float* addend;
  float* output;
  size_t input_stride, addend_stride, output_stride, column_stride;
  int columns;

  DUNNOCK_INLINE TileView(const Product& product, int panel, int row)
      : weights(product.panels + panel * product.panel_bytes),
        panel_stride(product.spacing * product.panel_bytes),
        input(product.input + row * product.input_stride),
        addend(product.addend ? product.addend + row * product.addend_stride + panel * kPanelWidth
                              : nullptr),
        output(product.output + row * product.output_stride + panel * kPanelWidth),
        input_stride(product.input_stride),
        addend_stride(product.addend_stride),
        output_stride(product.output_stride),
        column_stride(product.spacing * kPanelWidth),
        columns(product.columns) {}

  DUNNOCK_INLINE void finish(int row, int vector, Floats result) const {
    const size_t column = vector / 2 * column_stride + vector % 2 * kLanes;
    if (addend) result += load(addend + row * addend_stride + column);
    store(output + row * output_stride + column, result);
  }
};

constexpr size_t expanded_bytes(int columns) { return size_t(columns) * Bfloat16Codec::kStepBytes; }

// Sums run over fixed blocks of columns, and then the blocks are added. In one long sum, every
// term after a huge one would be rounded coarsely, which doubles the error in GPT-2's logits.
constexpr int kSumColumns = 64;

template <class Codec, int kPanels, int kRows>
__attribute__((noinline)) void multiply_floats(const Product& product, int panel, int first_row,
                                               Lookahead& lookahead) {
  const TileView view(product, panel, first_row);
  // A compact matrix's panels wait in the scratch space, expanded.
  const char* weights = product.compact ? product.scratch : view.weights;
  const size_t panel_stride = product.compact ? expanded_bytes(view.columns) : view.panel_stride;

  Tile<Codec, kPanels, kRows> tile;
  float totals[kRows][2 * kPanels][kLanes] = {};
  for (int start = 0; start < view.columns; start += kSumColumns) {
    const int end = smaller(start + kSumColumns, view.columns);
    tile.for_each([](int, int, Floats& sum) { sum = Floats{}; });
    tile.accumulate(weights + size_t(start) * Codec::kStepBytes, panel_stride, Codec::kStepBytes,
                    view.input + start, view.input_stride, end - start, lookahead);
    tile.for_each([&](int row, int vector, Floats sum) {
      store(totals[row][vector], load(totals[row][vector]) + sum);
    });
    // Keeps the totals in memory, where they do not compete with the sums for registers.
    __asm__("" : "+m"(totals));
  }
  tile.for_each(
      [&](int row, int vector, Floats) { view.finish(row, vector, load(totals[row][vector])); });
}

template <class Codec>
DUNNOCK_INLINE RoundedTail tail_of(const TileView& view, int row) {
  const auto* codes = reinterpret_cast<const char*>(view.input + row * view.input_stride);
  return read<RoundedTail>(codes + Codec::tail_offset(view.columns));
}

template <class Codec>
DUNNOCK_INLINE void finish_integers(const TileView& view, int row, int vector, Ints sum) {
  const char* scales = view.weights + Codec::scales_offset(view.columns);
  const Floats scale =
      read<Floats>(scales + vector / 2 * view.panel_stride + vector % 2 * sizeof(Floats));
  view.finish(row, vector,
              __builtin_convertvector(sum, Floats) * (scale * tail_of<Codec>(view, row).scale));
}

template <class Codec, int kPanels, int kRows>
__attribute__((noinline)) void multiply_codes(const Product& product, int panel, int first_row,
                                              Lookahead& lookahead) {
  const TileView view(product, panel, first_row);
  Tile<Codec, kPanels, kRows> tile;
  tile.for_each([&](int row, int, Ints& sum) { sum = splat(tail_of<Codec>(view, row).first_sum); });
  tile.accumulate(view.weights, view.panel_stride, Codec::kStepBytes,
                  reinterpret_cast<const int8_t*>(view.input), view.input_stride * sizeof(float),
                  in_whole_blocks(view.columns) / Codec::kStepInputs, lookahead);
  tile.for_each([&](int row, int vector, Ints sum)
                    DUNNOCK_INLINE_LAMBDA { finish_integers<Codec>(view, row, vector, sum); });
}

template <class Codec, int kPanels, int kRows>
__attribute__((noinline)) void multiply_groups(const Product& product, int panel, int first_row,
                                               Lookahead& shared_lookahead) {
  constexpr int kTileBytes = kPanels * Codec::kGroupBytes, kSteps = Codec::kGroupSteps;
  constexpr int kFetches = Lookahead::fetches(kTileBytes, kPanels);
  Lookahead lookahead = shared_lookahead.paced<kTileBytes, kFetches>();

  const TileView view(product, panel, first_row);
  const size_t input_stride = view.input_stride * sizeof(float);
  const char* weights = view.weights;
  const auto* inputs = reinterpret_cast<const int8_t*>(view.input);
  const auto group_of = [&](int row) -> const auto& {
    return *reinterpret_cast<const typename Codec::Group*>(inputs + row * input_stride);
  };
  Tile<Codec, kPanels, kRows> tile;
  Ints storage[kRows][2 * kPanels];
  auto* totals = storage;
  // Keeps the totals in memory, where they do not compete with the sums for registers.
  if constexpr (4 * kPanels * kRows > kTileSums) __asm__("" : "+r"(totals));
  tile.for_each([&](int row, int vector, Ints&) { totals[row][vector] = Ints{}; });
  for (size_t groups = Codec::groups(view.columns); groups > 0; --groups) {
    tile.for_each([&](int row, int, Ints& sum) { sum = splat(group_of(row).first_sum); });
    DUNNOCK_UNROLL
    for (int step = 0; step < kSteps; step += tile.kRunSteps) {
      DUNNOCK_UNROLL
      for (int i = step * kFetches / kSteps; i < (step + tile.kRunSteps) * kFetches / kSteps; ++i) {
        lookahead.fetch();
      }
      const char* first = weights + step * Codec::kStepBytes;
      const int8_t* codes = group_of(0).codes + step * Codec::kStepInputs;
      if constexpr (kByLane) {
        tile.run(first, view.panel_stride, Codec::kStepBytes, codes, input_stride);
      } else {
        tile.step(first, view.panel_stride, codes, input_stride);
      }
    }
    tile.for_each([&](int row, int vector, Ints sum) {
      const char* group = weights + vector / 2 * view.panel_stride;
      const Ints factors = Codec::factors(group, vector % 2, group_of(row));
      totals[row][vector] = add_scaled(sum, factors, totals[row][vector]);
    });
    weights += Codec::kGroupBytes;
    inputs += sizeof(typename Codec::Group);
  }
  shared_lookahead.address = lookahead.address;
  tile.for_each([&](int row, int vector, Ints) DUNNOCK_INLINE_LAMBDA {
    finish_integers<Codec>(view, row, vector, totals[row][vector]);
  });
}

template <class Codec, int kPanels, int kRows>
DUNNOCK_INLINE void multiply_tile(const Product& product, int panel, int row,
                                  Lookahead& lookahead) {
  if constexpr (!kIsInteger<Codec>) {
    multiply_floats<Codec, kPanels, kRows>(product, panel, row, lookahead);
  } else if constexpr (Codec::kInGroups) {
    multiply_groups<Codec, kPanels, kRows>(product, panel, row, lookahead);
  } else {
    multiply_codes<Codec, kPanels, kRows>(product, panel, row, lookahead);
  }
}

// The next Product of this thread reads the panel after each of these, so that is what to fetch
// while several tiles pass over them. With only one, each stream simply runs a little ahead of it.
// Spare streams stay within the same panels, as whatever lies beyond is another thread's.
DUNNOCK_INLINE Lookahead lookahead_for(const Product& product, int panels, int tiles,
                                       bool single_pass) {
  const size_t near = 2048 + (product.compact ? quads_offset(product.columns) : 0);
  // Tiles count the bytes that they read, which are more than the matrix holds once it is expanded.
  const int pace = product.compact && !single_pass ? Lookahead::kBytes * 3 / 4 : Lookahead::kBytes;
  Lookahead lookahead;
  lookahead.address = reinterpret_cast<uintptr_t>(product.panels) +
                      product.first_panel * product.panel_bytes +
                      (single_pass ? near : product.panel_bytes);
  DUNNOCK_UNROLL
  for (int stream = 0; stream < kStreams; ++stream) {
    lookahead.offsets[stream] =
        stream % panels * product.spacing * product.panel_bytes + stream / panels * 64;
  }
  lookahead.advance = divide_up(pace, tiles * panels);
  return lookahead;
}

// Decoding's case, in which everything about the one tile is known at compile time.
template <class Codec>
DUNNOCK_INLINE void multiply_one_row(const Product& product) {
  static_assert(panels_beside(1) == kStreams);
  with_constant<kStreams>(product.panel_count, [&]<int kPanels>(Constant<kPanels>) {
    Lookahead lookahead = lookahead_for(product, kPanels, 1, true);
    multiply_tile<Codec, kPanels, 1>(product, product.first_panel, 0, lookahead);
  });
}

// A few rows by a compact matrix, which is expanded in registers. That leaves room for the sums of
// only kPanels panels, so the panels take turns at each block, and all their streams keep flowing.
template <int kPanels, int kRows>
__attribute__((noinline)) void multiply_compact(const Product& product) {
  const TileView view(product, product.first_panel, 0);
  const int panels = kRows == 1 ? kPanels : product.panel_count;
  Lookahead lookahead = lookahead_for(product, panels, 1, true);
  // The first in turn reads its whole block while the lookahead covers only a part of one.
  lookahead.address += kSumColumns / kQuadColumns * kQuadBytes * (panels - kPanels) / panels;
  Expander expanders[kStreams];
  for (int each = 0; each < panels; ++each) {
    expanders[each] = Expander(view.weights + each * view.panel_stride, view.columns);
  }
  Floats totals[kRows][2 * kStreams] = {};
  for (int start = 0; start < view.columns; start += kSumColumns) {
    const int end = smaller(start + kSumColumns, view.columns);
    for (int first = 0; first < panels; first += kPanels) {
      Tile<Bfloat16Codec, kPanels, kRows> tile = {};
      Expander in_registers[kPanels];
      DUNNOCK_UNROLL
      for (int each = 0; each < kPanels; ++each) in_registers[each] = expanders[first + each];
      accumulate_compact(tile, in_registers, view.input, view.input_stride, start, end, lookahead);
      DUNNOCK_UNROLL
      for (int each = 0; each < kPanels; ++each) expanders[first + each] = in_registers[each];
      tile.for_each(
          [&](int row, int vector, Floats sum) { totals[row][2 * first + vector] += sum; });
    }
  }
  for (int row = 0; row < kRows; ++row) {
    for (int vector = 0; vector < 2 * panels; ++vector)
      view.finish(row, vector, totals[row][vector]);
  }
}

constexpr int kMostCompactRows = kTileSums / 2;

inline void multiply_few_compact(const Product& product) {
  with_constant<kMostCompactRows>(product.rows, [&]<int kRows>(Constant<kRows>) {
    // A sum must wait for its last product, so it takes several to keep the multipliers busy.
    if constexpr (kRows == 1) {
      return with_constant<kStreams>(product.panel_count, [&]<int kPanels>(Constant<kPanels>) {
        multiply_compact<kPanels, 1>(product);
      });
    } else {
      if constexpr (kRows <= 3) {
        if (product.panel_count % 2 == 0) return multiply_compact<2, kRows>(product);
      }
      multiply_compact<1, kRows>(product);
    }
  });
}

template <class Codec>
void multiply_rows(const Product& product) {
  // With sixteen registers, the mask for several planes takes the place of a row.
  constexpr int kMostRows = kTileRows - (Codec::kPlanes > 1 && kTileSums == 2 * kTileRows);
  // Even tiles: 16 rows run as 6 + 5 + 5, as a short last tile would waste its loads.
  const int tiles = divide_up(product.rows, kMostRows);
  const int panels_at_once = panels_beside(divide_up(product.rows, tiles));

  const bool single_pass = tiles == 1 && panels_at_once >= product.panel_count;
  Lookahead lookahead = lookahead_for(product, product.panel_count, tiles, single_pass);

  for (int done = 0; done < product.panel_count; done += panels_at_once) {
    const int panels = smaller(panels_at_once, product.panel_count - done);
    const int first_panel = product.first_panel + done * product.spacing;
    // Expanding once costs a prefill half of what expanding in every tile does.
    for (int each = 0; product.compact && each < panels; ++each) {
      expand_panel(product.panels + (first_panel + each * product.spacing) * product.panel_bytes,
                   product.columns, product.scratch + each * expanded_bytes(product.columns));
    }
    for (int tile = 0, row = 0; tile < tiles; ++tile) {
      const int rows = tiles == 1 ? product.rows : divide_up(product.rows - row, tiles - tile);
      with_constant<kMostRows>(rows, [&]<int kRows>(Constant<kRows>) {
        with_constant<panels_beside(kRows)>(panels, [&]<int kPanels>(Constant<kPanels>) {
          multiply_tile<Codec, kPanels, kRows>(product, first_panel, row, lookahead);
        });
      });
      row += rows;
    }
  }
}

template <class Codec>
void multiply_with(const Product& product) {
  product.rows == 1 ? multiply_one_row<Codec>(product) : multiply_rows<Codec>(product);
}

inline float dot_row(Format format, const void* row, const float* input, int columns) {
  return with_float_codec(format, [&]<class Codec>(Codec) {
    constexpr int kChains = 4;
    const auto* weights = static_cast<const typename Codec::Element*>(row);
    Floats sums[kChains] = {};
    int i = 0;
    for (; i + kChains * kLanes <= columns; i += kChains * kLanes) {
      DUNNOCK_UNROLL
      for (int c = 0; c < kChains; ++c) {
        const int at = i + c * kLanes;
        sums[c] = multiply_add(Codec::widen(weights + at), load(input + at), sums[c]);
      }
    }
    for (; i < columns; i += kLanes) {
      float widened[kLanes] = {};
      widen_row<Codec>(weights + i, smaller(kLanes, columns - i), widened);
      sums[0] = multiply_add(load(widened), load(input + i, columns - i), sums[0]);
    }
    return sum_of_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
  });
}

inline void multiply(const Product& product) {
  if (product.compact && product.rows <= kMostCompactRows) return multiply_few_compact(product);
  const auto with = [&]<class Codec>(Codec) { multiply_with<Codec>(product); };
  if (is_integer(product.format)) return with_integer_codec(product.format, with);
  with_float_codec(product.format, with);
}

}  // namespace dunnock::DUNNOCK_ISA
