// The product of a packed matrix with every row.
#pragma once

#include <memory>
#include <optional>

#include "matrix.h"
#include "runner/op.h"

namespace dunnock {

// `input` is rounded if the matrix is int8. `kept_input` holds the inputs of its kept columns, if
// it has any. `bias` and `output` are as wide as its rows, rounded up to kWidestPanel.
std::unique_ptr<BatchOp> make_linear(const Kernels& kernels, std::shared_ptr<const Matrix> matrix,
                                     Slot input, std::optional<Slot> kept_input,
                                     std::optional<Slot> bias, Slot output);

}  // namespace dunnock
