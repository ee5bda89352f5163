// Ops that work within a row.
#pragma once

#include <memory>
#include <optional>

#include "matrix.h"
#include "runner/op.h"
#include "table.h"

namespace dunnock {

enum class Source { token, position };

// Writes the row's token or position, as an int32.
std::unique_ptr<RowOp> make_input(Source source, Slot output);

// The first of the floats that the row came with.
std::unique_ptr<RowOp> make_given(Slot output);

// The row of `table` that an int32 names.
std::unique_ptr<RowOp> make_lookup(std::shared_ptr<const Matrix> table, Slot index, Slot output);
std::unique_ptr<RowOp> make_lookup(std::shared_ptr<const Table> table, Slot index, Slot output);

// output[i] = input[indices[i]]
std::unique_ptr<RowOp> make_gather(Slot input, std::vector<int> indices, Slot output);

// The same, by the int32 indices of each row.
std::unique_ptr<RowOp> make_pick(Slot input, Slot indices, Slot output);

// Each output stands for one run of the input.
std::unique_ptr<RowOp> make_reduce(Reduction reduction, Slot input, Slot output);

std::unique_ptr<RowOp> make_matmul(MatMul shape, Slot a, Slot b, Slot output);

// Normalises each run of `size` floats.
std::unique_ptr<RowOp> make_norm(Slot input, int size, bool centred, float epsilon,
                                 std::optional<Slot> gain, std::optional<Slot> bias, Slot output);

std::unique_ptr<RowOp> make_rope(Slot input, int head_size, bool adjacent, Slot cos, Slot sin,
                                 Slot output);

// Turns each run of `size` floats, bar its last `spared`, by a random share of the dose that the
// row's noise has for `site`. Runs are numbered from `first_head`, and each number draws its own.
std::unique_ptr<RowOp> make_turn(Slot input, int size, int spared, int site, int first_head,
                                 Slot output);

// Of each run of `size` floats.
std::unique_ptr<RowOp> make_softmax(Slot input, int size, Slot output);

// The largest values of the input, or their int32 indices, best first and the lower index first
// among equals. NaN ranks highest, so that it is never hidden.
std::unique_ptr<RowOp> make_top_k(Slot input, bool indices, Slot output);

// The exclusive or of each int32 input times its multiplier, modulo `modulus`. If any input is
// negative, `modulus` itself.
std::unique_ptr<RowOp> make_hash(std::vector<Slot> inputs, std::vector<int64_t> multipliers,
                                 int modulus, Slot output);

// Rounds the input of a product with a matrix of this integer format.
std::unique_ptr<RowOp> make_round(const Kernels& kernels, Format format, Slot input, Slot output);

}  // namespace dunnock
