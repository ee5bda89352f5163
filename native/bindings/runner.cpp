#include "runner/runner.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings/bindings.h"
#include "bindings/program.h"
#include "require.h"

namespace dunnock {

namespace {

using SpanTuple = std::tuple<std::vector<int32_t>, int, std::vector<int>, int, int, int>;
using NoiseTuple = std::tuple<uint64_t, std::vector<float>>;
using MaskArrays = std::vector<std::optional<InputArray<int32_t, 1>>>;

std::vector<Span> as_spans(std::vector<SpanTuple>& tuples) {
  std::vector<Span> spans;
  spans.reserve(tuples.size());
  for (auto& [tokens, start, pages, wanted, two_way, slot] : tuples) {
    spans.push_back({std::move(tokens), start, std::move(pages), wanted, two_way, slot});
  }
  return spans;
}

nb::dict run_spans(Runner& runner, NamedProgram& program, Cache& cache,
                   const std::vector<Span>& spans, const MaskArrays& arrays) {
  std::vector<Mask> masks(arrays.size());
  for (size_t i = 0; i < arrays.size(); ++i) {
    if (!arrays[i]) continue;
    masks[i].emplace(reinterpret_cast<const uint32_t*>(arrays[i]->data()), arrays[i]->size());
  }
  std::vector<Output> outputs;
  {
    const WithoutGil released;
    outputs = runner.run(program, cache, spans, masks);
  }
  nb::dict named;
  for (size_t i = 0; i < outputs.size(); ++i) named[program.names[i]] = std::move(outputs[i]);
  return named;
}

nb::dict run(Runner& runner, NamedProgram& program, Cache& cache, std::vector<SpanTuple> tuples,
             const MaskArrays& masks) {
  return run_spans(runner, program, cache, as_spans(tuples), masks);
}

nb::dict run_noised(Runner& runner, NamedProgram& program, Cache& cache,
                    std::vector<SpanTuple> tuples, std::vector<std::optional<NoiseTuple>> given,
                    const MaskArrays& masks) {
  require(given.size() == tuples.size(), "each span needs a noise, or None");
  std::vector<Span> spans = as_spans(tuples);
  std::vector<Noise> noises(spans.size());
  for (size_t i = 0; i < spans.size(); ++i) {
    if (!given[i]) continue;
    std::tie(noises[i].key, noises[i].doses) = std::move(*given[i]);
    spans[i].noise = &noises[i];
  }
  return run_spans(runner, program, cache, spans, masks);
}

nb::dict run_given(Runner& runner, NamedProgram& program, Cache& cache,
                   std::vector<SpanTuple> tuples, const std::vector<InputArray<float, 2>>& given) {
  require(given.size() == tuples.size(), "each span needs its floats");
  std::vector<Span> spans = as_spans(tuples);
  for (size_t i = 0; i < spans.size(); ++i) spans[i].given = {given[i].data(), given[i].size()};
  return run_spans(runner, program, cache, spans, {});
}

nb::tuple stop_profile(Runner& runner) {
  Profile profile;
  {
    const WithoutGil released;
    profile = runner.stop_profile();
  }
  nb::list tallies;
  for (const auto& [label, seconds, usage] : profile.tallies()) {
    tallies.append(nb::make_tuple(label, seconds, usage.bytes, usage.multiply_adds));
  }
  return nb::make_tuple(profile.steps(), tallies);
}

// NumPy's array protocol. The array keeps the output alive.
nb::object as_array(nb::pointer_and_handle<Output> self, nb::handle dtype, nb::handle copy) {
  using namespace nb::literals;
  const Output& output = *self.p;
  nb::ndarray<nb::numpy, float> view(output.data.get(), {output.rows, output.width}, self.h,
                                     {static_cast<int64_t>(output.stride), 1});
  return nb::module_::import_("numpy").attr("array")(view, dtype, "copy"_a = copy);
}

}  // namespace

void bind_runner(nb::module_& module) {
  using namespace nb::literals;
  module.attr("FRAME") = kFrame;

  nb::class_<Slot>(module, "Slot")
      .def("__init__",
           [](Slot* self, int space, int offset, int width) { *self = {space, offset, width}; })
      .def_ro("space", &Slot::space)
      .def_ro("offset", &Slot::offset)
      .def_ro("width", &Slot::width);

  nb::class_<Layout>(module, "Layout")
      .def("__init__", [](Layout* self, const std::vector<std::tuple<int, int, int, bool>>& tuples,
                          const std::vector<int>& states) {
        new (self) Layout(as_structs<Channel>(tuples), states);
      });

  nb::class_<Cache>(module, "Cache").def(nb::init<Layout, int, int>());

  nb::class_<Output>(module, "Output")
      .def("__array__", as_array, "dtype"_a = nb::none(), "copy"_a = nb::none());

  bind_program(module);

  nb::class_<Runner>(module, "Runner")
      .def("__init__", [](Runner* self, const Isa& isa,
                          int threads) { new (self) Runner(isa.kernels, threads); })
      .def("run", run, "program"_a, "cache"_a, "step"_a, "masks"_a = nb::tuple())
      .def("run_noised", run_noised, "program"_a, "cache"_a, "step"_a, "noises"_a,
           "masks"_a = nb::tuple())
      .def("run_given", run_given, "program"_a, "cache"_a, "step"_a, "given"_a)
      .def("copy_page", &Runner::copy_page, nb::call_guard<WithoutGil>())
      .def("copy_slot", &Runner::copy_slot, nb::call_guard<WithoutGil>())
      .def("start_profile", &Runner::start_profile, nb::call_guard<WithoutGil>())
      .def("stop_profile", stop_profile)
      .def("read_bandwidth", &Runner::read_bandwidth, nb::call_guard<WithoutGil>())
      .def("product_peak", &Runner::product_peak, nb::call_guard<WithoutGil>());
}

}  // namespace dunnock
