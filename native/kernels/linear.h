// Products with packed weights.
#pragma once

#include "kernels/rounding.h"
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

template <class Codec, int kPanels, int kRows>
__attribute__((noinline)) void multiply_tile(const Product& product, int first_panel, int first_row,
                                             Lookahead& lookahead) {
  using Input = typename Codec::Input;
  const char* weights = product.panels + first_panel * product.panel_bytes;
  const size_t panel_stride = product.spacing * product.panel_bytes;
  const float* input = product.input + first_row * product.input_stride;
  const auto tail_of = [&](int row) {
    return read<RoundedTail>(input + row * product.input_stride +
                             rounded_code_floats(product.columns));
  };

  Tile<Codec, kPanels, kRows> tile;
  tile.for_each([&](int row, int, auto& sum) {
    if constexpr (kIsInteger<Codec> && kWeightOffset != 0) {
      sum = splat(tail_of(row).initial_sum);
    } else {
      sum = typename Codec::Vector{};
    }
  });
  const int depth = kIsInteger<Codec> ? in_whole_blocks(product.columns) : product.columns;
  tile.accumulate(weights, panel_stride, Codec::kStepBytes, reinterpret_cast<const Input*>(input),
                  product.input_stride * (sizeof(float) / sizeof(Input)),
                  depth / Codec::kStepInputs, lookahead);

  const Product own = product;  // a copy, so that stores to the output cannot alias its fields
  tile.for_each([&](int row, int vector, auto sum) {
    const size_t column =
        (first_panel + vector / 2 * own.spacing) * kPanelWidth + vector % 2 * kLanes;
    Floats result;
    if constexpr (kIsInteger<Codec>) {
      const char* scales = weights + vector / 2 * panel_stride + Codec::scales_offset(own.columns);
      const float* scale = input + row * own.input_stride + rounded_code_floats(own.columns);
      result = __builtin_convertvector(sum, Floats) *
               (read<Floats>(scales + vector % 2 * sizeof(Floats)) * *scale);
    } else {
      result = sum;
    }
    if (own.addend) result += load(own.addend + (first_row + row) * own.addend_stride + column);
    store(own.output + (first_row + row) * own.output_stride + column, result);
  });
}

template <class Codec>
void multiply_with(const Product& product) {
  // Even tiles: 16 rows run as 6 + 5 + 5, as a short last tile would waste its loads.
  const int tiles = divide_up(product.rows, kTileRows);
  const int panels_at_once = panels_beside(divide_up(product.rows, tiles));

  // The next Product of this thread reads the panel after each of these. When one tile covers
  // everything, each stream simply runs a little ahead of it.
  const bool single_pass = tiles == 1 && panels_at_once >= product.panel_count;
  Lookahead lookahead = {
      reinterpret_cast<uintptr_t>(product.panels) + product.first_panel * product.panel_bytes +
          (single_pass ? 512 : product.panel_bytes),
      product.spacing * product.panel_bytes,
      static_cast<size_t>(divide_up(Lookahead::kBytes, tiles * product.panel_count))};

  for (int done = 0; done < product.panel_count; done += panels_at_once) {
    const int panels = smaller(panels_at_once, product.panel_count - done);
    const int first_panel = product.first_panel + done * product.spacing;
    for (int tile = 0, row = 0; tile < tiles; ++tile) {
      const int rows = tiles == 1 ? product.rows : divide_up(product.rows - row, tiles - tile);
      with_constant<kTileRows>(rows, [&]<int kRows>(Constant<kRows>) {
        with_constant<panels_beside(kRows)>(panels, [&]<int kPanels>(Constant<kPanels>) {
          multiply_tile<Codec, kPanels, kRows>(product, first_panel, row, lookahead);
        });
      });
      row += rows;
    }
  }
}

inline void multiply(const Product& product) {
  if (product.format == Format::int8) return multiply_with<Int8Codec>(product);
  with_float_codec(product.format, [&]<class Codec>(Codec) { multiply_with<Codec>(product); });
}

}  // namespace dunnock::DUNNOCK_ISA
