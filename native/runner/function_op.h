// A row op made of a function of (step, row, scratch).
#pragma once

#include <memory>

#include "runner/op.h"

namespace dunnock {

// An elementwise pass costs about this many multiply-adds of a matrix product per element.
constexpr double kWorkPerElement = 6;

template <class Run>
std::unique_ptr<RowOp> row_op(Needs needs, double elements, Run run) {
  class FunctionOp : public RowOp {
   public:
    FunctionOp(Needs needs, double work, Run run)
        : run_(std::move(run)), needs_(std::move(needs)), work_(work) {}
    Needs needs() const override { return needs_; }
    double work() const override { return work_; }
    void run(Step& step, int row, float* scratch) const override { run_(step, row, scratch); }

   private:
    Run run_;
    Needs needs_;
    double work_;
  };
  return std::make_unique<FunctionOp>(std::move(needs), elements * kWorkPerElement, std::move(run));
}

}  // namespace dunnock
