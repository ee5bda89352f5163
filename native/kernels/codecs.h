// One codec per float format: how a step of a panel becomes two registers, and how they multiply.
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
  static constexpr int kPlanes = 1;
  static constexpr int kStepInputs = 1;
  static constexpr int kStepBytes = kPanelWidth * sizeof(Element);

  // Where a row of the panel lies within each step.
  static constexpr int place(int row) { return row; }
  static DUNNOCK_INLINE Floats splat_input(const float* input, int) { return splat(*input); }
};

struct Float32Codec : FloatCodec<float> {
  static DUNNOCK_INLINE Floats widen(const void* source) { return read<Floats>(source); }
  static DUNNOCK_INLINE void narrow(void* target, Floats values) { write(target, values); }
  static DUNNOCK_INLINE Floats load_half(const char* step, int half, int) {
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
  static DUNNOCK_INLINE Floats load_half(const char* step, int half, int) {
    return widen(step + half * kStepBytes / 2);
  }
};

// Rows r and r + kLanes share a 32-bit word, so one shift and one mask widen a whole step.
struct Bfloat16Codec : FloatCodec<uint16_t> {
  static constexpr int place(int row) { return row % kLanes * 2 + row / kLanes; }
  static DUNNOCK_INLINE Floats widen(const void* source) {
    return (Floats)(__builtin_convertvector(read<Halves>(source), Bits) << 16);
  }
  static DUNNOCK_INLINE Floats half_of(Bits words, int half) {
    return (Floats)(half == 0 ? words << 16 : words & 0xffff0000u);
  }
  static DUNNOCK_INLINE Floats load_half(const char* step, int half, int) {
    return half_of(read<Bits>(step), half);
  }
};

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

inline void widen(Format format, const void* source, int count, float* target) {
  with_float_codec(format, [&]<class Codec>(Codec) {
    widen_row<Codec>(static_cast<const typename Codec::Element*>(source), count, target);
  });
}

}  // namespace dunnock::DUNNOCK_ISA
