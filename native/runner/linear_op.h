// The product of a packed matrix with every row.
#pragma once

#include <memory>
#include <optional>

#include "matrix.h"
#include "runner/op.h"

namespace dunnock {

// For `threads_for`. Loading a weight costs about as much as using it for two more rows.
constexpr double product_work(size_t weight_bytes, int rows) {
  return weight_bytes * (rows + 2.0) / 3;
}

// `input` is rounded if the matrix holds integers. `kept_input` holds the inputs of its kept
// columns, if it has any. `bias` and `output` are as wide as its rows, rounded up to kWidestPanel.
std::unique_ptr<BatchOp> make_linear(const Kernels& kernels, std::shared_ptr<const Matrix> matrix,
                                     Slot input, std::optional<Slot> kept_input,
                                     std::optional<Slot> bias, Slot output);

}  // namespace dunnock
