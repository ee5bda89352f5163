// An elementwise program, run on a chunk of elements at a time so that its values stay in cache.
#pragma once

#include <array>
#include <vector>

#include "kernels/kernels.h"

namespace dunnock {

// Arguments number the inputs first, and then the results of earlier instructions. Those that a
// function does not take repeat one that it does.
struct Instruction {
  Function function;
  std::array<int, 3> arguments;
};

class Formula {
 public:
  static constexpr int kChunk = 512;
  static constexpr int kMostValues = 128;  // inputs and instructions
  // Where each value of the chunk lies. The caller sets those of the inputs.
  using Values = std::array<const float*, kMostValues>;

  Formula(size_t inputs, const std::vector<Instruction>& program);

  int inputs() const { return inputs_; }
  int length() const { return static_cast<int>(steps_.size()); }
  size_t scratch_floats() const { return size_t(buffers_) * kBufferFloats; }
  // Room in the scratch space for a chunk of an input that has to be put together.
  static float* buffer(float* scratch, int input) { return scratch + input * kBufferFloats; }

  // The output may be one of the inputs.
  void run(const Kernels& kernels, Values& values, float* scratch, float* output, int count) const {
    int next = inputs_;
    for (const Placed& step : steps_) {
      const auto [a, b, c] = step.arguments;
      float* result = &step == &steps_.back() ? output : buffer(scratch, step.buffer);
      kernels.elementwise(step.function, values[a], values[b], values[c], result, count);
      values[next++] = result;
    }
  }

 private:
  static constexpr int kBufferFloats = kChunk + kWidestPanel;  // `spread` writes past its end

  struct Placed : Instruction {
    int buffer;
  };

  int inputs_, buffers_;
  std::vector<Placed> steps_;
};

}  // namespace dunnock
