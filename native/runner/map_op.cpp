#include "runner/map_op.h"

#include <algorithm>

#include "require.h"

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

class Map : public RowOp {
 public:
  Map(const std::vector<MapInput>& inputs, const std::vector<Instruction>& program, Slot output)
      : formula_(inputs.size(), program), output_(output) {
    for (const MapInput& input : inputs) operands_.push_back(checked(input, output.width));
  }

  Needs needs() const override {
    Needs needs = {{}, {output_}, formula_.scratch_floats()};
    for (const Operand& operand : operands_) needs.reads.push_back(operand.slot);
    return needs;
  }

  double work() const override { return kWorkPerElement * output_.width * formula_.length(); }

  void run(Step& step, int row, float* scratch) const override {
    run_part(step, row, 0, output_.width, scratch);
  }

  // Each thread takes the same part every time, so a large state stays in its own cache.
  void run_only_row(Step& step) const override {
    const int threads = step.threads_for(work());
    if (threads == 1) return run(step, 0, step.scratch[0].data());
    const int share = round_up(divide_up(output_.width, threads), Formula::kChunk);
    step.pool.run(threads, divide_up(output_.width, share), [&](int part, int thread) {
      const int first = part * share;
      run_part(step, 0, first, std::min(first + share, output_.width), step.scratch[thread].data());
    });
  }

 private:
  void run_part(Step& step, int row, int first, int end, float* scratch) const {
    Formula::Values values;
    for (int start = first; start < end; start += Formula::kChunk) {
      const int count = std::min(Formula::kChunk, end - start);
      for (int i = 0; i < formula_.inputs(); ++i) {
        const Operand& operand = operands_[i];
        if (operand.whole) {
          values[i] = step.at(operand.slot, row) + start;
        } else if (start == first || !operand.periodic) {
          float* buffer = Formula::buffer(scratch, i);
          step.kernels.spread(operand.spread, step.at(operand.slot, row), start, count, buffer);
          values[i] = buffer;
        }
      }
      formula_.run(step.kernels, values, scratch, step.at(output_, row) + start, count);
    }
  }

  Formula formula_;
  std::vector<Operand> operands_;
  Slot output_;
};

}  // namespace

std::unique_ptr<RowOp> make_map(const std::vector<MapInput>& inputs,
                                const std::vector<Instruction>& program, Slot output) {
  return std::make_unique<Map>(inputs, program, output);
}

}  // namespace dunnock
