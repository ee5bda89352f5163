// The two kinds of instruction in a program.
#pragma once

#include "runner/step.h"

namespace dunnock {

// What the runner checks and provides before an op may run.
struct Needs {
  std::vector<Slot> reads, writes;
  size_t scratch = 0;               // floats per thread
  size_t scratch_per_position = 0;  // and more for each key that a row sees
  size_t doses = 0;                 // that a noise must hold
  size_t given = 0;                 // floats that each row must come with
};

// An op's constructor checks that its slots have the widths that its kernel assumes.
class Op {
 public:
  virtual ~Op() = default;
  virtual Needs needs() const = 0;
};

// An elementwise pass costs about this many multiply-adds of a matrix product per element.
constexpr double kWorkPerElement = 6;

// Works on one row, alone. A run of these goes through each row in turn while it is in cache.
class RowOp : public Op {
 public:
  virtual void run(Step& step, int row, float* scratch) const = 0;
  // When a step has just one row, the other threads are free to help with it.
  virtual void run_only_row(Step& step) const { run(step, 0, step.scratch[0].data()); }
  // Roughly as many multiply-adds as take the same time.
  virtual double work() const = 0;
};

// Works on the first `rows` rows together, and divides itself among the threads.
class BatchOp : public Op {
 public:
  virtual void run(Step& step, int rows) const = 0;
  // The weights that it reads whatever its input, if any.
  virtual Forecast forecast() const { return {}; }
  // For a profile, just after `run`.
  virtual Usage usage(Step&, int /* rows */) const { return {}; }
};

}  // namespace dunnock
