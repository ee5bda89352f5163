// Each row's products with the matrices that it chose. No other matrix is read.
#pragma once

#include <memory>
#include <optional>

#include "matrix.h"
#include "runner/op.h"

namespace dunnock {

// `choices` holds k int32 indices, `inputs` has one slot per choice, rounded if the matrices hold
// integers, and `output` is [k, rows]. `biases` is [experts, rows rounded up to kWidestPanel].
std::unique_ptr<BatchOp> make_experts(const Kernels& kernels,
                                      std::vector<std::shared_ptr<const Matrix>> matrices,
                                      Slot choices, std::vector<Slot> inputs,
                                      std::optional<Slot> biases, Slot output);

}  // namespace dunnock
