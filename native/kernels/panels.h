// Rows of a matrix into and out of panels.
#pragma once

#include "kernels/rounding.h"

namespace dunnock::DUNNOCK_ISA {

inline size_t panel_bytes(Format format, int columns) {
  if (is_integer(format)) {
    return with_integer_codec(format, [&]<class Codec>(Codec) {
      return Codec::scales_offset(columns) + kPanelWidth * sizeof(float);
    });
  }
  return with_float_codec(
      format, [&]<class Codec>(Codec) { return static_cast<size_t>(columns) * Codec::kStepBytes; });
}

// A row's word for one step, from the inputs as they are given.
DUNNOCK_INLINE uint32_t word_for(Int8Codec, const uint8_t* row, size_t step) {
  return read<uint32_t>(row + 4 * step) ^ kWeightOffset * 0x01010101u;  // 128 flips the top bit
}

DUNNOCK_INLINE uint32_t word_for(Int4Codec, const uint8_t* row, size_t step) {
  // Two exchanges interleave nibbles 0 to 3 with nibbles 4 to 7.
  uint32_t word = read<uint32_t>(row + 4 * step);
  uint32_t moved = (word ^ word >> 8) & 0x0000ff00u;
  word ^= moved ^ moved << 8;
  moved = (word ^ word >> 4) & 0x00f000f0u;
  return word ^ moved ^ moved << 4;
}

DUNNOCK_INLINE uint32_t word_for(TernaryCodec, const uint8_t* row, size_t step) {
  uint32_t word = 0;
  for (int i = 0; i < TernaryCodec::kStepInputs; ++i) {
    const uint32_t trit = (row[step * TernaryCodec::kStepInputs + i] + TernaryCodec::kOffset) & 3;
    word |= trit << (i % 4 * 8 + i / 4 * 2);
  }
  return word;
}

constexpr size_t int8_place(int row, size_t column) {
  return (column / kLaneInputs * kPanelWidth + row) * kLaneInputs + column % kLaneInputs;
}

// The longest weights that meet in one half of a narrow sum, squared, for a vector of rows.
inline Floats longest_halves(const char* panel, int half, int columns) {
  Floats longest = {};
  for (size_t group = 0; group < Int8Codec::groups(columns); ++group) {
    Floats squares[2] = {};
    for (int step = 0; step < Int8Codec::kGroupSteps; ++step, panel += Int8Codec::kStepBytes) {
      const Bits words = (Bits)Int8Codec::load_half(panel, half, 0) ^ kWeightOffset * 0x01010101u;
      DUNNOCK_UNROLL
      for (int byte = 0; byte < kLaneInputs; ++byte) {
        const Floats codes =
            __builtin_convertvector((Ints)(words << (24 - 8 * byte)) >> 24, Floats);
        squares[byte / 2] = multiply_add(codes, codes, squares[byte / 2]);
      }
    }
    longest = larger(longest, larger(squares[0], squares[1]));
  }
  return longest;
}

// `round_weights` keeps within the limit of narrow sums. Codes from elsewhere that pass it are
// rounded again, to a coarser scale.
inline void shorten_long_rows(char* panel, int count, int columns) {
  const Floats longest[2] = {longest_halves(panel, 0, columns), longest_halves(panel, 1, columns)};
  for (int row = 0; row < count; ++row) {
    const float length = __builtin_sqrtf(longest[row / kLanes][row % kLanes]);
    if (length <= kLongestWeights) continue;
    const float factor = (kLongestWeights - kLengthSlack) / length;
    for (int column = 0; column < in_whole_blocks(columns); ++column) {
      char& byte = panel[int8_place(row, column)];
      byte = round_to_ints(splat(static_cast<int8_t>(byte ^ kWeightOffset) * factor))[0] ^
             kWeightOffset;
    }
    char* scale = panel + Int8Codec::scales_offset(columns) + row * sizeof(float);
    write(scale, read<float>(scale) / factor);
  }
}

template <class Codec>
void pack_integers(const uint8_t* rows, size_t row_bytes, const float* scales, int count,
                   int columns, char* panel) {
  const size_t groups = Codec::groups(columns), in_block = Codec::groups(kRotationBlock);
  // A block at a time, so that the part of the panel being filled stays in the first-level cache.
  for (size_t start = 0; start < groups; start += in_block) {
    for (int row = 0; row < count; ++row) {
      const uint8_t* source = rows + row * row_bytes;
      for (size_t group = start; group < start + in_block; ++group) {
        char* target = panel + group * Codec::kGroupBytes;
        DUNNOCK_UNROLL
        for (int step = 0; step < Codec::kGroupSteps; ++step) {
          write(target + step * Codec::kStepBytes + row * kLaneInputs,
                word_for(Codec{}, source, group * Codec::kGroupSteps + step));
        }
        if constexpr (__is_same(Codec, Int4Codec)) {
          target[Codec::kMultipliersOffset + row] = source[row_bytes - groups + group];
        }
      }
    }
  }
  __builtin_memcpy(panel + Codec::scales_offset(columns), scales, count * sizeof(float));
  if constexpr (!kWideSums && __is_same(Codec, Int8Codec)) shorten_long_rows(panel, count, columns);
}

inline void pack_panel(Format format, const void* rows, const float* scales, int count, int columns,
                       char* panel) {
  if (is_integer(format)) {
    return with_integer_codec(format, [&]<class Codec>(Codec) {
      pack_integers<Codec>(static_cast<const uint8_t*>(rows), given_row_bytes(format, columns),
                           scales, count, columns, panel);
    });
  }
  with_float_codec(format, [&]<class Codec>(Codec) {
    using Element = typename Codec::Element;
    const size_t width = columns;
    for (size_t start = 0; start < width; start += kRotationBlock) {
      const size_t stop = smaller(width, start + kRotationBlock);
      for (int row = 0; row < count; ++row) {
        const Element* source = static_cast<const Element*>(rows) + row * width;
        Element* target = reinterpret_cast<Element*>(panel) + Codec::place(row);
        DUNNOCK_UNROLL
        for (size_t column = start; column < stop; ++column) {
          target[column * kPanelWidth] = source[column];
        }
      }
    }
  });
}

inline void unpack_row(Format format, const char* panel, int row, int columns, float* output) {
  if (format == Format::int8) {
    const float scale =
        read<float>(panel + Int8Codec::scales_offset(columns) + row * sizeof(float));
    for (int column = 0; column < in_whole_blocks(columns); ++column) {
      output[column] = scale * static_cast<int8_t>(panel[int8_place(row, column)] ^ kWeightOffset);
    }
    return rotate_back(output, columns);
  }
  with_float_codec(format, [&]<class Codec>(Codec) {
    using Element = typename Codec::Element;
    const Element* source = reinterpret_cast<const Element*>(panel) + Codec::place(row);
    for (int start = 0; start < columns; start += kRotationBlock) {
      const int count = smaller(kRotationBlock, columns - start);
      Element block[kRotationBlock];
      for (int i = 0; i < count; ++i) block[i] = source[size_t(start + i) * kPanelWidth];
      widen_row<Codec>(block, count, output + start);
    }
  });
}

}  // namespace dunnock::DUNNOCK_ISA
