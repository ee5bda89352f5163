// An elementwise program over operands that broadcast.
#pragma once

#include <memory>

#include "runner/formula.h"
#include "runner/op.h"

namespace dunnock {

// An input that is narrower than the output is stretched, as Spread describes.
struct MapInput {
  Slot slot;
  int cycles, block, repeat;
};

// The program's last result is the output, which may lie just where an input does.
std::unique_ptr<RowOp> make_map(const std::vector<MapInput>& inputs,
                                const std::vector<Instruction>& program, Slot output);

}  // namespace dunnock
