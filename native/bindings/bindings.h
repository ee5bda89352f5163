// The parts of the `dunnock._native` module. `_native.pyi` documents them.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <chrono>
#include <thread>
#include <tuple>
#include <vector>

#include "kernels/kernels.h"

namespace dunnock {

namespace nb = nanobind;

template <class Element, size_t kAxes>
using InputArray = nb::ndarray<const Element, nb::ndim<kAxes>, nb::c_contig, nb::device::cpu>;

template <class Struct, class Tuple>
std::vector<Struct> as_structs(const std::vector<Tuple>& tuples) {
  std::vector<Struct> structs;
  for (const Tuple& tuple : tuples) {
    structs.push_back(std::apply([](auto... fields) { return Struct{fields...}; }, tuple));
  }
  return structs;
}

// Releases the GIL. If Python has begun to exit by the time it is wanted back, as it may for a
// daemon thread, Python ends the thread by unwinding it, which C++ would turn into an abort. Such
// a thread sleeps until the process ends instead, as Python itself arranges from 3.14 on.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      for (;;) std::this_thread::sleep_for(std::chrono::hours(1));
    }
  }

 private:
  PyThreadState* state_;
};

// Python's handle on one instruction set's kernels.
struct Isa {
  const Kernels& kernels;
};

void bind_weights(nb::module_& module, nb::class_<Isa>& isa);
void bind_runner(nb::module_& module);
void bind_candidates(nb::module_& module, nb::class_<Isa>& isa);

}  // namespace dunnock
