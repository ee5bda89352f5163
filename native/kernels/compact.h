// bfloat16 weights in 12 bits, with no loss.
//
// Nearly all weights of a panel lie within 16 octaves of its largest, so four bits can stand for
// the exponent. The few smaller ones have their true exponents in a list. A product restores each
// weight as it reads it, and so gives the same bits as it would from a plain panel.
//
// A panel is its header, room for that list, and then its quads. A quad holds four steps in three:
// each word keeps its own sign, short exponent and mantissa in place, and bits 11 to 14 of the
// three words together hold the fourth's.
#pragma once

#include "kernels/tile.h"

namespace dunnock::DUNNOCK_ISA {

constexpr int kQuadWeights = kQuadColumns * kPanelWidth;
constexpr size_t kQuadBytes = 3 * sizeof(PairBits);
constexpr int kWeightsPerException = 256;  // trained weights seldom need a tenth of this room

constexpr int kMantissaBits = 7;
constexpr uint16_t kSignBit = 0x8000, kExponentBits = 0x7f80, kShortBits = kSignBit | 0x07ff;

struct CompactHeader {
  const char* plain;  // the whole panel, if it has too many exceptions; Matrix writes it here
  uint16_t base;      // the least value that needs no exception
};

// An exception is a place in the plain panel and the exponent there. The list is in order. Its bits
// are inverted, so that zero lies past every place and ends the list, even in an unfilled panel.
constexpr uint32_t exception(uint32_t place, uint32_t exponent) { return ~(place << 8 | exponent); }
constexpr uint32_t place_of(uint32_t exception) { return ~exception >> 8; }
constexpr uint16_t exponent_of(uint32_t exception) { return (~exception & 0xff) << kMantissaBits; }

constexpr size_t quads_offset(int columns) {
  const int room = columns * kPanelWidth / kWeightsPerException + 1;
  return divide_up(sizeof(CompactHeader) + room * sizeof(uint32_t), 64) * 64;
}

inline size_t compact_bytes(int columns) {
  return quads_offset(columns) + columns / kQuadColumns * kQuadBytes;
}

using Quad = PairBits[kQuadColumns];  // its steps, as in a plain panel

// With `read`, GCC passes these through the stack.
DUNNOCK_INLINE PairBits load_step(const char* steps, int index) {
  typedef PairBits Unaligned __attribute__((aligned(1)));
  return reinterpret_cast<const Unaligned*>(steps)[index];
}

// Gives a panel's quads, which must be asked for in order.
class Expander {
 public:
  Expander() = default;
  DUNNOCK_INLINE Expander(const char* panel, int columns)
      : base_(read<CompactHeader>(panel).base + PairBits{}),
        quads_(panel + quads_offset(columns)),
        plain_(read<CompactHeader>(panel).plain),
        exceptions_(reinterpret_cast<const uint32_t*>(panel + sizeof(CompactHeader))),
        first_unusual_(plain_ ? 0 : column_of(*exceptions_)) {}

  DUNNOCK_INLINE void expand(size_t column, Quad& quad) {
    const char* words = quads_ + column * (kQuadBytes / kQuadColumns);
    const PairBits a = load_step(words, 0), b = load_step(words, 1), c = load_step(words, 2);
    quad[0] = (a & kShortBits) + base_;
    quad[1] = (b & kShortBits) + base_;
    quad[2] = (c & kShortBits) + base_;
    quad[3] =
        base_ + ((a >> 11 & 0x000f) | (b >> 7 & 0x00f0) | (c >> 3 & 0x0700) | (c << 1 & kSignBit));
    if (__builtin_expect(column >= first_unusual_, 0)) correct(column, quad);
  }

 private:
  static size_t column_of(uint32_t entry) { return place_of(entry) / kQuadWeights * kQuadColumns; }

  DUNNOCK_INLINE void correct(size_t column, Quad& quad) {
    if (plain_) {
      DUNNOCK_UNROLL
      for (int i = 0; i < kQuadColumns; ++i) quad[i] = load_step(plain_, column + i);
      return;
    }
    for (; column_of(*exceptions_) == column; ++exceptions_) {
      const int place = place_of(*exceptions_) % kQuadWeights;
      const uint16_t exponent = exponent_of(*exceptions_);
      Pairs places;
      DUNNOCK_UNROLL
      for (int lane = 0; lane < kPanelWidth; ++lane) places[lane] = lane;
      DUNNOCK_UNROLL
      for (PairBits& step : quad) {
        step = places == int16_t(place) ? (step & uint16_t(~kExponentBits)) | exponent : step;
        places += kPanelWidth;
      }
    }
    first_unusual_ = column_of(*exceptions_);
  }

  PairBits base_;
  const char *quads_, *plain_;
  const uint32_t* exceptions_;
  size_t first_unusual_;  // the first column of the next quad that needs correcting
};

// As `Tile::accumulate`, for columns `start` to `end`.
template <class Codec, int kPanels, int kRows>
DUNNOCK_INLINE void accumulate_compact(Tile<Codec, kPanels, kRows>& tile, Expander* expanders,
                                       const float* input, size_t input_stride, int start, int end,
                                       Lookahead& shared_lookahead) {
  constexpr int kFetches = Lookahead::fetches(kPanels * kQuadBytes, kPanels);
  Lookahead lookahead = shared_lookahead.paced<kPanels * kQuadBytes, kFetches>();
  for (size_t column = start; column < size_t(end); column += kQuadColumns) {
    DUNNOCK_UNROLL
    for (int i = 0; i < kFetches; ++i) lookahead.fetch();
    DUNNOCK_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      Quad quad;
      expanders[panel].expand(column, quad);
      DUNNOCK_UNROLL
      for (int i = 0; i < kQuadColumns; ++i) {
        const Floats low = Codec::half_of((Bits)quad[i], 0),
                     high = Codec::half_of((Bits)quad[i], 1);
        DUNNOCK_UNROLL
        for (int row = 0; row < kRows; ++row) {
          const Floats each = splat(input[row * input_stride + column + i]);
          Floats* sums = &tile.sums[row][2 * panel];
          sums[0] = dot(low, each, sums[0]), sums[1] = dot(high, each, sums[1]);
        }
      }
    }
  }
  shared_lookahead.address = lookahead.address;
}

inline void expand_panel(const char* panel, int columns, char* plain) {
  Expander expander(panel, columns);
  for (int column = 0; column < columns; column += kQuadColumns) {
    Quad quad;
    expander.expand(column, quad);
    DUNNOCK_UNROLL
    for (PairBits step : quad) write(plain, step), plain += sizeof step;
  }
}

inline uint16_t base_for(const uint16_t* plain, int columns) {
  Pairs highest = {};
  for (int column = 0; column < columns; ++column) {
    highest = larger(highest, read<Pairs>(plain + column * kPanelWidth) & int16_t{kExponentBits});
  }
  int top = 0;
  for (int lane = 0; lane < kPanelWidth; ++lane) top = larger<int>(top, highest[lane]);
  return larger(top - (15 << kMantissaBits), 0);
}

// Of a plain panel's first `rows` rows. It fails if there is no room for them all.
inline bool list_exceptions(const uint16_t* plain, int rows, int columns, uint16_t base,
                            uint32_t* list, const void* end) {
  Pairs bases = {};  // zero in the rows of padding, whose values do not matter
  for (int row = 0; row < rows; ++row) bases[Bfloat16Codec::place(row)] = base;
  for (int column = 0; column < columns; ++column) {
    const Pairs exponents = read<Pairs>(plain + column * kPanelWidth) & int16_t{kExponentBits};
    const Pairs small = exponents < bases;
    if (fold_lanes((Ints)small, [](Ints a, Ints b) { return a | b; }) == 0) continue;
    for (int lane = 0; lane < kPanelWidth; ++lane) {
      if (!small[lane]) continue;
      *list++ = exception(column * kPanelWidth + lane, exponents[lane] >> kMantissaBits);
      if (list == end) return false;
    }
  }
  *list = 0;
  return true;
}

inline bool compact_panel(const char* plain_panel, int rows, int columns, char* panel) {
  const auto* plain = reinterpret_cast<const uint16_t*>(plain_panel);
  const uint16_t base = base_for(plain, columns);
  write(panel, CompactHeader{nullptr, base});
  char* target = panel + quads_offset(columns);
  auto* list = reinterpret_cast<uint32_t*>(panel + sizeof(CompactHeader));
  if (!list_exceptions(plain, rows, columns, base, list, target)) return false;
  for (int column = 0; column < columns; column += kQuadColumns) {
    const auto shortened = [&](int index) {
      const PairBits step = read<PairBits>(plain + (column + index) * kPanelWidth);
      return (step & kSignBit) | ((step - base) & 0x07ff);
    };
    const PairBits last = shortened(3);
    const PairBits words[3] = {shortened(0) | (last & 0x000f) << 11,
                               shortened(1) | (last & 0x00f0) << 7,
                               shortened(2) | (last & 0x0700) << 3 | (last & kSignBit) >> 1};
    for (PairBits word : words) write(target, word), target += sizeof word;
  }
  return true;
}

}  // namespace dunnock::DUNNOCK_ISA
