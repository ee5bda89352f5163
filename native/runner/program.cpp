#include "runner/program.h"

#include <algorithm>

#include "require.h"

namespace dunnock {

namespace {
constexpr int kTasksPerThread = 4;  // enough to even out, and few enough to keep rows together
constexpr size_t kMostFetchedConstants = 2048;
constexpr size_t kOpBytes = 256;  // about the largest
}  // namespace

Program::Program(const Kernels& kernels, Layout layout)
    : kernels_(kernels), layout_(std::move(layout)) {
  set_label("unnamed");
}

Slot Program::add_constant(std::span<const float> values) {
  const size_t offset = round_up<size_t>(constants_.size(), kLineFloats);
  require(is_size(values.size()) && is_size(offset + values.size()),
          "a constant is empty, or the constants are too large");
  constants_.resize(offset);
  constants_.insert(constants_.end(), values.begin(), values.end());
  return {kConstants, static_cast<int>(offset), static_cast<int>(values.size())};
}

Slot Program::add_output(int width) { return add_space(width, false); }
Slot Program::add_port(int width) { return add_space(width, true); }

Slot Program::add_space(int width, bool port) {
  require(is_size(width), "an output or a port needs a width");
  require(widths_.empty() || has_ports_ == port, "a program has outputs or ports, not both");
  has_ports_ = port;
  widths_.push_back(width);
  return {kFirstOutput + static_cast<int>(widths_.size()) - 1, 0, width};
}

void Program::check(Slot slot, bool written, bool wanted_only) const {
  require(slot.offset >= 0 && is_size(slot.width) && is_size(1LL * slot.offset + slot.width),
          "a slot is empty or out of range");
  const int end = slot.offset + slot.width;
  if (slot.space == kFrame) return;
  if (slot.space == kConstants) {
    require(!written, "constants cannot be written");
    return require(size_t(end) <= constants_.size(), "a slot lies outside the constants");
  }
  require(slot.space >= kFirstOutput && size_t(slot.space - kFirstOutput) < widths_.size(),
          "a slot names no space");
  const int width = widths_[slot.space - kFirstOutput];
  if (has_ports_) return require(end <= width, "a slot lies outside its port");
  require(wanted_only, "outputs have only the wanted rows");
  require(end <= round_up(width, kWidestPanel), "a slot lies outside its output");
}

void Program::admit(const Op& op, bool wanted_only) {
  const Needs needs = op.needs();
  for (Slot slot : needs.reads) check(slot, false, wanted_only);
  for (Slot slot : needs.writes) check(slot, true, wanted_only);
  for (const auto* slots : {&needs.reads, &needs.writes}) {
    for (Slot slot : *slots) {
      if (slot.space != kFrame) continue;
      frame_floats_ = std::max<size_t>(frame_floats_, slot.offset + slot.width);
    }
  }
  Stage& stage = open_stage();
  for (Slot slot : needs.reads) {
    if (slot.space != kConstants) continue;
    if (stage.constants_end == 0) stage.constants_begin = slot.offset;
    stage.constants_end =
        std::min(size_t(slot.offset) + slot.width, stage.constants_begin + kMostFetchedConstants);
  }
  scratch_ = std::max(scratch_, needs.scratch);
  scratch_per_position_ = std::max(scratch_per_position_, needs.scratch_per_position);
  doses_ = std::max(doses_, needs.doses);
  given_ = std::max(given_, needs.given);
}

Program::Stage& Program::open_stage() {
  if (stages_.empty() || stages_.back().batch_op.op) stages_.emplace_back();
  return stages_.back();
}

void Program::add(std::unique_ptr<RowOp> op, bool wanted_only) {
  admit(*op, wanted_only);
  Stage& stage = open_stage();
  (wanted_only ? stage.work_per_wanted_row : stage.work_per_row) += op->work();
  stage.row_ops.push_back({std::move(op), wanted_only, label_});
}

void Program::add(std::unique_ptr<BatchOp> op, bool wanted_only) {
  const Needs needs = op->needs();
  for (const auto* slots : {&needs.reads, &needs.writes}) {
    for (Slot slot : *slots) {
      require(!has_ports_ || slot.space < kFirstOutput, "a batch op cannot reach a port");
    }
  }
  admit(*op, wanted_only);
  if (const Forecast weights = op->forecast(); weights.panels > 0) {
    for (; first_without_forecast_ + 1 < stages_.size(); ++first_without_forecast_) {
      stages_[first_without_forecast_].next_weights = weights;
    }
  }
  open_stage().batch_op = {std::move(op), wanted_only, label_};
}

// An odd number of cache lines, so that the rows of a tile fall in different cache sets.
size_t Program::frame_stride() const {
  return (divide_up<size_t>(frame_floats_, kLineFloats) | 1) * kLineFloats;
}

size_t Program::scratch_floats(int most_visible) const {
  return scratch_ + scratch_per_position_ * most_visible;
}

void Program::run_row_ops(const Stage& stage, Step& step) {
  const int wanted = step.rows.count(true), rows = step.rows.count(stage.work_per_row == 0);
  if (rows == 1) {
    for (const auto& [op, wanted_only, label] : stage.row_ops) {
      if (!wanted && wanted_only) continue;
      op->run_only_row(step);
      if (step.profile) [[unlikely]]
        step.profile->lap(*label);
    }
    return;
  }
  const int threads =
      step.threads_for(rows * stage.work_per_row + wanted * stage.work_per_wanted_row);
  const int tasks = std::min(rows, threads * kTasksPerThread);
  step.pool.run(threads, tasks, [&](int task, int thread) {
    float* scratch = step.scratch[thread].data();
    const int end = int(1LL * rows * (task + 1) / tasks);
    for (int row = int(1LL * rows * task / tasks); row < end; ++row) {
      for (const auto& [op, wanted_only, label] : stage.row_ops) {
        if (row >= wanted && wanted_only) continue;
        op->run(step, row, scratch);
        if (step.profile && thread == 0) [[unlikely]]
          step.profile->lap(*label);
      }
    }
  });
  if (step.profile) [[unlikely]]
    step.profile->lap(Profile::kRunner);
}

// The weights of one step push the program itself out of the caches. Met one by one, those misses
// would stall every thread for a twentieth of a decode step.
void Program::prefetch(size_t index) const {
  if (index >= stages_.size()) return;
  const Stage& stage = stages_[index];
  for (const auto& each : stage.row_ops) prefetch_bytes(each.op.get(), kOpBytes);
  prefetch_bytes(stage.batch_op.op.get(), kOpBytes);
  for (size_t i = stage.constants_begin; i < stage.constants_end; i += kLineFloats) {
    __builtin_prefetch(&constants_[i]);
  }
  if (index + 1 < stages_.size()) prefetch_bytes(stages_[index + 1].row_ops.data(), 192);
  prefetch_bytes(&stage + 1, 3 * sizeof stage);
}

void Program::run(Step& step) const {
  for (size_t index = 0; index < stages_.size(); ++index) {
    const Stage& stage = stages_[index];
    prefetch(index + 1);
    run_row_ops(stage, step);
    const auto& [op, wanted_only, label] = stage.batch_op;
    const int rows = step.rows.count(wanted_only);
    if (!op || rows == 0) continue;
    step.pool.expect(stage.next_weights);
    op->run(step, rows);
    if (step.profile) [[unlikely]]
      step.profile->lap(*label, op->usage(step, rows));
  }
}

}  // namespace dunnock
