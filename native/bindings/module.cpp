#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/bindings.h"
#include "isa.h"
#include "require.h"

NB_MODULE(_native, module) {
  using namespace dunnock;
  // A daemon thread or a reference cycle may hold a model at exit, which is no fault.
  nb::set_leak_warnings(false);

  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const OutsideTableError&) {
      PyErr_SetNone(nb::module_::import_("dunnock.errors").attr("OutsideTableError").ptr());
    }
  });

  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : usable_kernels()) names.push_back(kernels->name);
    return names;
  });

  nb::class_<Isa> isa(module, "Isa");
  isa.def("__init__",
          [](Isa* self, const std::string& name) { new (self) Isa{kernels_named(name)}; })
      .def_prop_ro("name", [](const Isa& self) { return self.kernels.name; });

  bind_weights(module, isa);
  bind_runner(module);
  bind_candidates(module, isa);
}
