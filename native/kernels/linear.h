// Products with packed weights.
#pragma once

#include "kernels/rounding.h"
#include "kernels/tile.h"

namespace dunnock::DUNNOCK_ISA {

template <class Codec>
constexpr bool kIsInteger = sizeof(typename Codec::Input) < sizeof(float);
template <class Codec>
constexpr bool kIsPaired = __is_same(Codec, PairedCodec);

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

// Sums run over fixed blocks of columns, and then the blocks are added. In one long sum, every
// term after a huge one would be rounded coarsely, which doubles the error in GPT-2's logits.
template <class Codec, int kPanels, int kRows>
__attribute__((noinline)) void multiply_floats(const Product& product, int panel, int first_row,
                                               Lookahead& lookahead) {
  constexpr int kBlock = 128;
  const TileView view(product, panel, first_row);
  Tile<Codec, kPanels, kRows> tile;
  float totals[kRows][2 * kPanels][kLanes] = {};
  for (int start = 0; start < view.columns; start += kBlock) {
    tile.for_each([](int, int, Floats& sum) { sum = Floats{}; });
    tile.accumulate(view.weights + size_t(start) * Codec::kStepBytes, view.panel_stride,
                    Codec::kStepBytes, view.input + start, view.input_stride,
                    smaller(kBlock, view.columns - start), lookahead);
    tile.for_each([&](int row, int vector, Floats sum) {
      store(totals[row][vector], load(totals[row][vector]) + sum);
    });
    // Keeps the totals in memory, where they do not compete with the sums for registers.
    __asm__("" : "+m"(totals));
  }
  tile.for_each(
      [&](int row, int vector, Floats) { view.finish(row, vector, load(totals[row][vector])); });
}

template <class Codec, int kPanels, int kRows>
__attribute__((noinline)) void multiply_codes(const Product& product, int panel, int first_row,
                                              Lookahead& lookahead) {
  const TileView view(product, panel, first_row);
  const auto tail = [&](int row) {
    return read<RoundedTail>(view.input + row * view.input_stride +
                             rounded_code_floats<Codec>(view.columns));
  };
  Tile<Codec, kPanels, kRows> tile;
  tile.for_each([&](int row, int vector, Ints& sum) {
    sum = splat(Codec::kOffset || kIsPaired<Codec> ? tail(row).initial_sum : 0);
    if constexpr (kIsPaired<Codec>) {
      const char* corrections = view.weights + corrections_offset(view.columns);
      sum = (Ints)((Bits)sum + read<Bits>(corrections + vector * sizeof(Bits)));
    }
  });
  tile.accumulate(view.weights, view.panel_stride, Codec::kStepBytes,
                  reinterpret_cast<const typename Codec::Input*>(view.input),
                  view.input_stride * (sizeof(float) / sizeof(typename Codec::Input)),
                  in_whole_blocks(view.columns) / Codec::kStepInputs, lookahead);
  const char* scales = view.weights + Codec::scales_offset(view.columns);
  tile.for_each([&](int row, int vector, Ints sum) {
    const Floats scale =
        read<Floats>(scales + vector / 2 * view.panel_stride + vector % 2 * sizeof(Floats));
    view.finish(row, vector, __builtin_convertvector(sum, Floats) * (scale * tail(row).scale));
  });
}

template <class Codec, int kPanels, int kRows>
DUNNOCK_INLINE void multiply_tile(const Product& product, int panel, int row,
                                  Lookahead& lookahead) {
  if constexpr (kIsInteger<Codec>) {
    multiply_codes<Codec, kPanels, kRows>(product, panel, row, lookahead);
  } else {
    multiply_floats<Codec, kPanels, kRows>(product, panel, row, lookahead);
  }
}

// The next Product of this thread reads the panel after each of these, so that is what to fetch
// while several tiles pass over them. With only one, each stream simply runs a little ahead of it.
DUNNOCK_INLINE Lookahead lookahead_for(const Product& product, bool single_pass, int tile_panels) {
  const size_t distance = single_pass ? 512 : product.panel_bytes;
  return {reinterpret_cast<uintptr_t>(product.panels) + product.first_panel * product.panel_bytes +
              distance,
          product.spacing * product.panel_bytes,
          static_cast<size_t>(divide_up(Lookahead::kBytes, tile_panels))};
}

// Decoding's case, in which everything about the one tile is known at compile time.
template <class Codec>
DUNNOCK_INLINE void multiply_one_row(const Product& product) {
  static_assert(panels_beside(1) == kStreams);
  with_constant<kStreams>(product.panel_count, [&]<int kPanels>(Constant<kPanels>) {
    Lookahead lookahead = lookahead_for(product, true, kPanels);
    multiply_tile<Codec, kPanels, 1>(product, product.first_panel, 0, lookahead);
  });
}

template <class Codec>
void multiply_rows(const Product& product) {
  constexpr int kMostRows = kIsPaired<Codec> ? kPairedTileRows : kTileRows;
  constexpr auto panels_for = [](int rows) { return kIsPaired<Codec> ? 1 : panels_beside(rows); };
  // Even tiles: 16 rows run as 6 + 5 + 5, as a short last tile would waste its loads.
  const int tiles = divide_up(product.rows, kMostRows);
  const int panels_at_once = panels_for(divide_up(product.rows, tiles));

  const bool single_pass = tiles == 1 && panels_at_once >= product.panel_count;
  Lookahead lookahead = lookahead_for(product, single_pass, tiles * product.panel_count);

  for (int done = 0; done < product.panel_count; done += panels_at_once) {
    const int panels = smaller(panels_at_once, product.panel_count - done);
    const int first_panel = product.first_panel + done * product.spacing;
    for (int tile = 0, row = 0; tile < tiles; ++tile) {
      const int rows = tiles == 1 ? product.rows : divide_up(product.rows - row, tiles - tile);
      with_constant<kMostRows>(rows, [&]<int kRows>(Constant<kRows>) {
        with_constant<panels_for(kRows)>(panels, [&]<int kPanels>(Constant<kPanels>) {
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

inline void multiply(const Product& product) {
  if constexpr (kPairsProducts) {
    if (product.format == Format::int8 && product.rows > 2)
      return multiply_rows<PairedCodec>(product);
  }
  if (product.format == Format::int8) return multiply_with<Int8Codec>(product);
  if (product.format == Format::ternary) return multiply_with<TernaryCodec>(product);
  with_float_codec(product.format, [&]<class Codec>(Codec) { multiply_with<Codec>(product); });
}

}  // namespace dunnock::DUNNOCK_ISA
