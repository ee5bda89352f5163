// Writing a position into a page of the cache, and reading one back.
#pragma once

#include "kernels/codecs.h"

namespace dunnock::DUNNOCK_ISA {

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

}  // namespace dunnock::DUNNOCK_ISA
