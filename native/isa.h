// The choice of instruction set, made at run time.
#pragma once

#include <string>
#include <vector>

#include "kernels/kernels.h"

namespace dunnock {

// The sets that are built in and that this CPU can run, best first. Emulated ones come last.
const std::vector<const Kernels*>& usable_kernels();

const Kernels& kernels_named(const std::string& name);

}  // namespace dunnock
