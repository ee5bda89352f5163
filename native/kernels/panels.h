// Rows of a matrix into and out of panels.
#pragma once

#include "kernels/rounding.h"

namespace dunnock::DUNNOCK_ISA {

inline size_t panel_bytes(Format format, int columns) {
  constexpr size_t kScaleBytes = kPanelWidth * sizeof(float);
  if (format == Format::int8) return corrections_offset(columns) + kCorrectionBytes;
  if (format == Format::ternary) return TernaryCodec::scales_offset(columns) + kScaleBytes;
  return with_float_codec(
      format, [&]<class Codec>(Codec) { return static_cast<size_t>(columns) * Codec::kStepBytes; });
}

inline void pack_int8_panel(const int8_t* codes, const float* scales, int count, int columns,
                            char* panel) {
  constexpr uint32_t kOffsetBits = kWeightOffset * 0x01010101u;  // adding 128 flips the top bit
  const size_t width = in_whole_blocks(columns);
  // A block at a time, so that the part of the panel being filled stays in the first-level cache.
  for (size_t start = 0; start < width; start += kRotationBlock) {
    for (int row = 0; row < count; ++row) {
      const int8_t* source = codes + row * width + start;
      char* target = panel + start * kPanelWidth + row * kDotInputs;
      DUNNOCK_UNROLL
      for (int column = 0; column < kRotationBlock; column += kDotInputs) {
        uint32_t step = 0;
        __builtin_memcpy(&step, source + column, kDotInputs);
        step ^= kOffsetBits;
        __builtin_memcpy(target + column * kPanelWidth, &step, kDotInputs);
      }
    }
  }
  __builtin_memcpy(panel + Int8Codec::scales_offset(columns), scales, count * sizeof(float));
  for (int row = 0; kPairsProducts && row < count; ++row) {
    write(panel + corrections_offset(columns) + row * sizeof(int32_t),
          pairing_correction(codes + row * width, width));
  }
}

inline void pack_ternary_panel(const int8_t* trits, const float* scales, int count, int columns,
                               char* panel) {
  const size_t width = in_whole_blocks(columns);
  for (int row = 0; row < count; ++row) {
    for (size_t step = 0; step < width / TernaryCodec::kStepInputs; ++step) {
      const int8_t* source = trits + row * width + step * TernaryCodec::kStepInputs;
      uint32_t word = 0;
      for (int i = 0; i < TernaryCodec::kStepInputs; ++i) {
        word |= uint32_t((source[i] + TernaryCodec::kOffset) & 3) << (i % 4 * 8 + i / 4 * 2);
      }
      write(panel + step * TernaryCodec::kStepBytes + row * sizeof word, word);
    }
  }
  __builtin_memcpy(panel + TernaryCodec::scales_offset(columns), scales, count * sizeof(float));
}

inline void pack_panel(Format format, const void* rows, const float* scales, int count, int columns,
                       char* panel) {
  if (format == Format::int8) {
    return pack_int8_panel(static_cast<const int8_t*>(rows), scales, count, columns, panel);
  }
  if (format == Format::ternary) {
    return pack_ternary_panel(static_cast<const int8_t*>(rows), scales, count, columns, panel);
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
      const size_t step = column / kDotInputs;
      const char byte = panel[(step * kPanelWidth + row) * kDotInputs + column % kDotInputs];
      output[column] = scale * static_cast<int8_t>(byte ^ kWeightOffset);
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
