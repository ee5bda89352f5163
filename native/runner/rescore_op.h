// The second pass of a rough head.
#pragma once

#include <memory>
#include <optional>

#include "runner/op.h"
#include "table.h"

namespace dunnock {

// Replaces each row's best `count` logits, ties going to the lower id, by the products of `input`
// with those rows of `exact`, plus `bias`. Likewise the best of those that the row's mask allows.
std::unique_ptr<BatchOp> make_rescore(std::shared_ptr<const Table> exact, int count, Slot input,
                                      std::optional<Slot> bias, Slot logits);

}  // namespace dunnock
