// State that is carried from each position of a sequence to the next.
#pragma once

#include <memory>

#include "runner/program.h"

namespace dunnock {

// Runs `body` for each position in turn, with one row for each sequence that reaches that far.
// Its ports are the state, which it updates in place, then the operands, and then the output.
std::unique_ptr<BatchOp> make_scan(const Program& outer, Program body, int state,
                                   std::vector<Slot> operands, Slot output);

}  // namespace dunnock
