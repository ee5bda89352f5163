#include "runner/map_op.h"

#include <algorithm>

#include "require.h"
#include "runner/function_op.h"

namespace dunnock {

namespace {

struct Operand {
  Slot slot;
  Spread spread;
  bool whole;     // as wide as the output
  bool periodic;  // the same in every chunk
};

Operand checked(const MapInput& input, int output_width) {
  const auto [slot, cycles, block, repeat] = input;
  if (slot.width == output_width) return {slot, {}, true, false};
  const double period = 1.0 * slot.width * cycles * repeat;
  require(std::min({slot.width, cycles, block, repeat}) > 0 && slot.width % block == 0 &&
              period <= output_width && output_width % static_cast<int>(period) == 0,
          "a map's input does not broadcast to its output");
  return {slot,
          {slot.width, cycles, block, repeat},
          false,
          slot.width == 1 || Formula::kChunk % static_cast<int>(period) == 0};
}

}  // namespace

std::unique_ptr<RowOp> make_map(const std::vector<MapInput>& inputs,
                                const std::vector<Instruction>& program, Slot output) {
  const Formula formula(inputs.size(), program);
  Needs needs = {{}, {output}, formula.scratch_floats()};
  std::vector<Operand> operands;
  for (const MapInput& input : inputs) {
    operands.push_back(checked(input, output.width));
    needs.reads.push_back(input.slot);
  }
  const double elements = double(output.width) * formula.length();
  return row_op(needs, elements, [=](Step& step, int row, float* scratch) {
    Formula::Values values;
    for (int start = 0; start < output.width; start += Formula::kChunk) {
      const int count = std::min(Formula::kChunk, output.width - start);
      for (int i = 0; i < formula.inputs(); ++i) {
        const Operand& operand = operands[i];
        if (operand.whole) {
          values[i] = step.at(operand.slot, row) + start;
        } else if (start == 0 || !operand.periodic) {
          float* buffer = Formula::buffer(scratch, i);
          step.kernels.spread(operand.spread, step.at(operand.slot, row), start, count, buffer);
          values[i] = buffer;
        }
      }
      formula.run(step.kernels, values, scratch, step.at(output, row) + start, count);
    }
  });
}

}  // namespace dunnock
