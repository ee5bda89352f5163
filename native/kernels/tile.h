// The one inner loop, shared by linear layers and both products of attention.
//
// Each lane of each sum takes its terms in order, one step after another. A result therefore does
// not depend on the shape of the tile that computed it, which is what makes logits bit-identical
// across thread counts and batches.
#pragma once

#include "kernels/codecs.h"

namespace dunnock::DUNNOCK_ISA {

// Where a prefetch puts its line. The second level can have many more on their way.
enum class Level { second = 2, first = 3 };

// Walks kStreams places in memory that later tiles will read. Prefetching never faults, so it may
// run past the end of anything; the address is an integer to keep that well defined.
struct Lookahead {
  static constexpr int kBytes = 64 * kStreams;
  uintptr_t address;
  size_t offsets[kStreams];  // of each stream from `address`; the first is 0
  size_t advance;            // for each kBytes that a tile reads

  // How often to call `fetch` while reading that many bytes. Three panels leave one stream unused.
  static constexpr int fetches(int bytes, int panels) {
    return divide_up(bytes, panels == 3 ? 3 * 64 : kBytes);
  }

  // A copy that keeps the same pace with that many calls.
  template <int kReadBytes, int kFetches>
  DUNNOCK_INLINE Lookahead paced() const {
    Lookahead copy = *this;
    copy.advance = advance * kReadBytes / (kFetches * kBytes);
    return copy;
  }

  template <Level kLevel = Level::first>
  DUNNOCK_INLINE void fetch() {
    DUNNOCK_UNROLL
    for (int stream = 0; stream < kStreams; ++stream) {
      const uintptr_t line = address + (stream > 0 ? offsets[stream] : 0);
      __builtin_prefetch(reinterpret_cast<const void*>(line), 0, static_cast<int>(kLevel));
    }
    address += advance;
  }
};

// Sums for kRows rows of input by kPanels panels of weights, held in registers.
template <class Codec, int kPanels, int kRows>
struct Tile {
  using Vector = typename Codec::Vector;
  using Input = typename Codec::Input;
  static constexpr int kVectors = 2 * kPanels;
  // Where a product can pick one lane of a register (kByLane), one load of input serves a run of
  // several steps.
  static constexpr int kRunSteps = kByLane ? kLanes / Codec::kPlanes : 1;

  Vector sums[kRows][kVectors];

  template <class Visit>
  DUNNOCK_INLINE void for_each(Visit visit) {
    DUNNOCK_UNROLL
    for (int row = 0; row < kRows; ++row) {
      DUNNOCK_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) visit(row, vector, sums[row][vector]);
    }
  }

  // Strides of the weights are in bytes, that of the input in its own elements.
  template <Level kLevel = Level::first>
  DUNNOCK_INLINE void accumulate(const char* weights, size_t panel_stride, size_t step_stride,
                                 const Input* input, size_t input_stride, int steps,
                                 Lookahead& shared_lookahead) {
    constexpr int kTileBytes = kPanels * Codec::kStepBytes;
    constexpr int kUnroll = larger(Lookahead::kBytes / (kRunSteps * kTileBytes), 1) * kRunSteps;
    constexpr int kFetches = Lookahead::fetches(kUnroll * kTileBytes, kPanels);
    Lookahead lookahead = shared_lookahead.paced<kUnroll * kTileBytes, kFetches>();
    for (; steps >= kUnroll; steps -= kUnroll) {
      DUNNOCK_UNROLL
      for (int i = 0; i < kFetches; ++i) lookahead.fetch<kLevel>();
      DUNNOCK_UNROLL
      for (int i = 0; i < kUnroll; i += kRunSteps) {
        const char* first = weights + i * step_stride;
        if constexpr (kByLane) {
          run(first, panel_stride, step_stride, input + i * Codec::kStepInputs, input_stride);
        } else {
          step(first, panel_stride, input + i * Codec::kStepInputs, input_stride);
        }
      }
      weights += kUnroll * step_stride;
      input += kUnroll * Codec::kStepInputs;
    }
    _Pragma("GCC unroll 1") for (; steps > 0;
                                 --steps, weights += step_stride, input += Codec::kStepInputs) {
      step(weights, panel_stride, input, input_stride);
    }
    shared_lookahead.address = lookahead.address;
  }

  DUNNOCK_INLINE void run(const char* weights, size_t panel_stride, size_t step_stride,
                          const Input* input, size_t input_stride) {
    Vector inputs[kRows];
    DUNNOCK_UNROLL
    for (int row = 0; row < kRows; ++row) inputs[row] = read<Vector>(input + row * input_stride);
    DUNNOCK_UNROLL
    for (int first = 0; first < kLanes; first += Codec::kPlanes, weights += step_stride) {
      DUNNOCK_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) {
        // Without the copy, Clang reads the words again for each plane.
        char words[Codec::kStepBytes];
        __builtin_memcpy(words, weights + panel * panel_stride, sizeof words);
        DUNNOCK_UNROLL
        for (int part = 0; part < 2 * Codec::kPlanes; ++part) {
          const int half = part / Codec::kPlanes, plane = part % Codec::kPlanes;
          const Vector loaded = Codec::load_half(words, half, plane);
          DUNNOCK_UNROLL
          for (int row = 0; row < kRows; ++row) {
            Vector& sum = sums[row][2 * panel + half];
            sum = dot_by_lane(loaded, inputs[row], first + plane, sum);
          }
        }
      }
    }
  }

  DUNNOCK_INLINE void step(const char* weights, size_t panel_stride, const Input* input,
                           size_t input_stride) {
    DUNNOCK_UNROLL
    for (int plane = 0; plane < Codec::kPlanes; ++plane) {
      const auto weights_of = [&](int vector) DUNNOCK_INLINE_LAMBDA {
        return Codec::load_half(weights + vector / 2 * panel_stride, vector % 2, plane);
      };
      const auto input_of = [&](int row) DUNNOCK_INLINE_LAMBDA {
        return Codec::splat_input(input + row * input_stride, plane);
      };
      // Whichever operand is smaller waits in registers while the other passes through one.
      if constexpr (kRows < kVectors) {
        Vector inputs[kRows];
        DUNNOCK_UNROLL
        for (int row = 0; row < kRows; ++row) inputs[row] = input_of(row);
        DUNNOCK_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const Vector loaded = weights_of(v);
          DUNNOCK_UNROLL
          for (int row = 0; row < kRows; ++row) {
            sums[row][v] = dot(loaded, inputs[row], sums[row][v]);
          }
        }
      } else {
        Vector loaded[kVectors];
        DUNNOCK_UNROLL
        for (int v = 0; v < kVectors; ++v) loaded[v] = weights_of(v);
        DUNNOCK_UNROLL
        for (int row = 0; row < kRows; ++row) {
          const Vector broadcast = input_of(row);
          DUNNOCK_UNROLL
          for (int v = 0; v < kVectors; ++v) sums[row][v] = dot(loaded[v], broadcast, sums[row][v]);
        }
      }
      // Reading the words again for the next plane is free. Holding them takes registers.
      if constexpr (Codec::kPlanes > 1) __asm__("" : "+r"(weights));
    }
  }
};

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

// Calls `visit` with `count`, which lies in 1..kMost, as a compile-time constant.
template <int kMost, class Visit>
DUNNOCK_INLINE void with_constant(int count, Visit visit) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_constant<kMost - 1>(count, visit);
  }
  visit(Constant<kMost>{});
}

}  // namespace dunnock::DUNNOCK_ISA
