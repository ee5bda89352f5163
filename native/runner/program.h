// A list of ops over slots. Python lowers a plan to one; this class knows no architecture.
#pragma once

#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "cache.h"
#include "runner/op.h"

namespace dunnock {

class Program {
 public:
  Program(const Kernels& kernels, Layout layout);
  Program(const Program&) = delete;
  Program(Program&&) = default;

  Slot add_constant(std::span<const float> values);
  Slot add_output(int width);
  // A scan's body has ports where other programs have outputs. Only row ops can reach them.
  Slot add_port(int width);
  // Frame slots are the caller's to choose: the frame grows to hold whatever an op touches.
  // An op that is `wanted_only` skips the rows whose outputs nobody asked for.
  void add(std::unique_ptr<RowOp> op, bool wanted_only);
  void add(std::unique_ptr<BatchOp> op, bool wanted_only);
  // What a profile calls the ops that are added from now on.
  void set_label(const std::string& label) { label_ = &*labels_.insert(label).first; }

  const Kernels& kernels() const { return kernels_; }
  const Layout& layout() const { return layout_; }
  // Of the outputs, or of the ports.
  const std::vector<int>& widths() const { return widths_; }
  bool has_ports() const { return has_ports_; }
  // No op writes to them.
  float* constants() const { return const_cast<float*>(constants_.data()); }
  // One for each site that its turns number.
  size_t doses() const { return doses_; }
  size_t given() const { return given_; }
  size_t frame_stride() const;
  size_t scratch_floats(int most_visible) const;

  void run(Step& step) const;

 private:
  template <class Kind>
  struct Scoped {
    std::unique_ptr<Kind> op;
    bool wanted_only;
    const std::string* label;
  };
  // Row ops, and then the batch op that waits for all their rows. The last stage may have none.
  struct Stage {
    std::vector<Scoped<RowOp>> row_ops;
    double work_per_row = 0, work_per_wanted_row = 0;
    Scoped<BatchOp> batch_op;
    Forecast next_weights;                          // after those of its own batch op
    size_t constants_begin = 0, constants_end = 0;  // the first few that its ops read
  };

  Slot add_space(int width, bool port);
  void admit(const Op& op, bool wanted_only);
  void check(Slot slot, bool written, bool wanted_only) const;
  Stage& open_stage();
  void prefetch(size_t stage) const;
  static void run_row_ops(const Stage& stage, Step& step);

  const Kernels& kernels_;
  Layout layout_;
  std::vector<Stage> stages_;
  size_t first_without_forecast_ = 0;  // of the stages
  std::vector<float> constants_;
  std::vector<int> widths_;
  std::set<std::string> labels_;
  const std::string* label_;
  bool has_ports_ = false;
  size_t frame_floats_ = 0, scratch_ = 0, scratch_per_position_ = 0, doses_ = 0, given_ = 0;
};

}  // namespace dunnock
