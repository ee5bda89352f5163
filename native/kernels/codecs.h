// One codec per weight format: how a step of a panel becomes two registers, and how they multiply.
#pragma once

#include "kernels/kernels.h"
#include "simd/vector.h"

namespace dunnock::DUNNOCK_ISA {

constexpr int kPanelWidth = 2 * kLanes;
static_assert(kWidestPanel % kPanelWidth == 0 && kPagePositions % kPanelWidth == 0);

constexpr int in_whole_blocks(int columns) {
  return divide_up(columns, kRotationBlock) * kRotationBlock;
}

template <class StoredElement>
struct FloatCodec {
  using Element = StoredElement;
  using Input = float;
  using Vector = Floats;
  static constexpr int kStepInputs = 1;
  static constexpr int kStepBytes = kPanelWidth * sizeof(Element);

  // Where a row of the panel lies within each step.
  static constexpr int place(int row) { return row; }
  static DUNNOCK_INLINE Floats splat_input(const float* input) { return splat(*input); }
};

struct Float32Codec : FloatCodec<float> {
  static DUNNOCK_INLINE Floats widen(const void* source) { return read<Floats>(source); }
  static DUNNOCK_INLINE void narrow(void* target, Floats values) { write(target, values); }
  static DUNNOCK_INLINE Floats load_half(const char* step, int half) {
    return widen(step + half * kStepBytes / 2);
  }
};

struct Float16Codec : FloatCodec<uint16_t> {
  static DUNNOCK_INLINE Floats widen(const void* source) {
    return widen_halves(read<Halves>(source));
  }
  // Saturates, as one infinite key would turn every later logit into NaN.
  static DUNNOCK_INLINE void narrow(void* target, Floats values) {
    const Floats limit = splat(65504.0f);
    write(target, narrow_to_halves(larger(-limit, smaller(limit, values))));
  }
  static DUNNOCK_INLINE Floats load_half(const char* step, int half) {
    return widen(step + half * kStepBytes / 2);
  }
};

// Rows r and r + kLanes share a 32-bit word, so one shift and one mask widen a whole step.
struct Bfloat16Codec : FloatCodec<uint16_t> {
  static constexpr int place(int row) { return row % kLanes * 2 + row / kLanes; }
  static DUNNOCK_INLINE Floats widen(const void* source) {
    return (Floats)(__builtin_convertvector(read<Halves>(source), Bits) << 16);
  }
  static DUNNOCK_INLINE Floats load_half(const char* step, int half) {
    const Bits words = read<Bits>(step);
    return (Floats)(half == 0 ? words << 16 : words & 0xffff0000u);
  }
};

// Codes for whole rotation blocks, then the panel's scales. Sums stay integers for the whole row.
struct Int8Codec {
  using Input = Activation;
  using Vector = Ints;
  static constexpr int kStepInputs = kDotInputs;
  static constexpr int kStepBytes = kPanelWidth * kDotInputs;
  static constexpr int kOffset = kWeightOffset;  // added to each weight as it is stored

  static constexpr size_t scales_offset(int columns) {
    return static_cast<size_t>(in_whole_blocks(columns)) * kPanelWidth;
  }
  static DUNNOCK_INLINE Ints load_half(const char* step, int half) {
    return load_codes(step + half * kStepBytes / 2);
  }
  static DUNNOCK_INLINE Ints splat_input(const Input* input) { return splat_activations(input); }
};

// Likewise, at two bits a weight. A row's 32-bit word holds 16 inputs: input 4p + b lies in bits 2p
// and 2p + 1 of byte b, so one shift and one mask give four consecutive inputs.
struct TernaryCodec {
  using Input = int8_t;
  using Vector = Ints;
  static constexpr int kStepInputs = 16;
  static constexpr int kStepBytes = kPanelWidth * 4;
  static constexpr int kOffset = 1;

  struct Inputs {
    Ints groups[4];
  };

  static constexpr size_t scales_offset(int columns) {
    return Int8Codec::scales_offset(columns) / 4;
  }
  static DUNNOCK_INLINE Bits load_half(const char* step, int half) {
    return read<Bits>(step + half * kStepBytes / 2);
  }
  static DUNNOCK_INLINE Inputs splat_input(const Input* input) {
    const auto group = [&](int index) { return splat(read<int32_t>(input + 4 * index)); };
    return {{group(0), group(1), group(2), group(3)}};
  }
};

DUNNOCK_INLINE Ints dot(Bits words, const TernaryCodec::Inputs& inputs, Ints sum) {
  constexpr uint32_t kMask = 0x03030303;
  const Bits planes[4] = {words & kMask, words >> 2 & kMask, words >> 4 & kMask,
                          words >> 6 & kMask};
  return dot_planes(planes, inputs.groups, sum);
}

// Calls `visit` with the codec of a float format.
template <class Visit>
DUNNOCK_INLINE auto with_float_codec(Format format, Visit visit) {
  if (format == Format::float16) return visit(Float16Codec{});
  if (format == Format::bfloat16) return visit(Bfloat16Codec{});
  return visit(Float32Codec{});
}

// Widens `count` consecutive elements.
template <class Codec>
void widen_row(const typename Codec::Element* source, int count, float* target) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) store(target + i, Codec::widen(source + i));
  if (i == count) return;
  typename Codec::Element tail[kLanes] = {};
  __builtin_memcpy(tail, source + i, (count - i) * sizeof *tail);
  store(target + i, Codec::widen(tail), count - i);
}

}  // namespace dunnock::DUNNOCK_ISA
