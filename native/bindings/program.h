#pragma once

#include "bindings/bindings.h"
#include "runner/program.h"

namespace dunnock {

// A program, with the names of its outputs.
struct NamedProgram : Program {
  using Program::Program;
  std::vector<nb::str> names;
};

void bind_program(nb::module_& module);

}  // namespace dunnock
