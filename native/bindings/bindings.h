// The parts of the `dunnock._native` module. `_native.pyi` documents them.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "kernels/kernels.h"

namespace dunnock {

namespace nb = nanobind;

template <class Element, size_t kAxes>
using InputArray = nb::ndarray<const Element, nb::ndim<kAxes>, nb::c_contig, nb::device::cpu>;

// Python's handle on one instruction set's kernels.
struct Isa {
  const Kernels& kernels;
};

void bind_weights(nb::module_& module, nb::class_<Isa>& isa);
void bind_runner(nb::module_& module);
void bind_candidates(nb::module_& module, nb::class_<Isa>& isa);

}  // namespace dunnock
