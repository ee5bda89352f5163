#include "runner/runner.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings/bindings.h"
#include "runner/attention_op.h"
#include "runner/experts_op.h"
#include "runner/linear_op.h"
#include "runner/row_ops.h"

namespace dunnock {

namespace {

using SpanTuple = std::tuple<std::vector<int32_t>, int, std::vector<int>, int, int, int>;
using OptionalSlot = std::optional<Slot>;

// A program, with the names of its outputs.
struct NamedProgram : Program {
  using Program::Program;
  std::vector<nb::str> names;
};

nb::dict run(Runner& runner, NamedProgram& program, Cache& cache, std::vector<SpanTuple> tuples) {
  std::vector<Span> spans;
  spans.reserve(tuples.size());
  for (auto& [tokens, start, pages, wanted, two_way, slot] : tuples) {
    spans.push_back({std::move(tokens), start, std::move(pages), wanted, two_way, slot});
  }
  std::vector<Output> outputs;
  {
    const WithoutGil released;
    outputs = runner.run(program, cache, spans);
  }
  nb::dict named;
  for (size_t i = 0; i < outputs.size(); ++i) named[program.names[i]] = std::move(outputs[i]);
  return named;
}

// NumPy's array protocol. The array keeps the output alive.
nb::object as_array(nb::pointer_and_handle<Output> self, nb::handle dtype, nb::handle copy) {
  using namespace nb::literals;
  const Output& output = *self.p;
  nb::ndarray<nb::numpy, float> view(output.data.get(), {output.rows, output.width}, self.h,
                                     {static_cast<int64_t>(output.stride), 1});
  return nb::module_::import_("numpy").attr("array")(view, dtype, "copy"_a = copy);
}

void bind_enums(nb::module_& module) {
  nb::enum_<Source>(module, "Source")
      .value("token", Source::token)
      .value("position", Source::position);
  nb::enum_<Function>(module, "Function")
      .value("add", Function::add)
      .value("subtract", Function::subtract)
      .value("multiply", Function::multiply)
      .value("divide", Function::divide)
      .value("copy", Function::copy)
      .value("to_float", Function::to_float)
      .value("cos", Function::cos)
      .value("sin", Function::sin)
      .value("relu", Function::relu)
      .value("sigmoid", Function::sigmoid)
      .value("tanh", Function::tanh)
      .value("silu", Function::silu)
      .value("gelu", Function::gelu)
      .value("gelu_tanh", Function::gelu_tanh);
}

// Each method appends one op, and ends with its `wanted_only` flag.
void bind_program(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<NamedProgram>(module, "Program")
      .def("__init__", [](NamedProgram* self, const Isa& isa,
                          const Layout& layout) { new (self) NamedProgram(isa.kernels, layout); })
      .def("constant",
           [](NamedProgram& self, InputArray<float, 1> values) {
             return self.add_constant({values.data(), values.size()});
           })
      .def("output",
           [](NamedProgram& self, nb::str name, int width) {
             const Slot slot = self.add_output(width);
             self.names.push_back(name);
             return slot;
           })
      .def("input", [](NamedProgram& self, Source source, Slot output,
                       bool wanted_only) { self.add(make_input(source, output), wanted_only); })
      .def("lookup",
           [](NamedProgram& self, std::shared_ptr<Matrix> table, Slot index, Slot output,
              bool wanted_only) { self.add(make_lookup(table, index, output), wanted_only); })
      .def("gather",
           [](NamedProgram& self, Slot input, std::vector<int> indices, Slot output,
              bool wanted_only) {
             self.add(make_gather(input, std::move(indices), output), wanted_only);
           })
      .def("map",
           [](NamedProgram& self, std::vector<Slot> inputs,
              const std::vector<std::tuple<Function, int, int>>& tuples, Slot output,
              bool wanted_only) {
             std::vector<Instruction> program;
             for (const auto& [function, a, b] : tuples) program.push_back({function, a, b});
             self.add(make_map(std::move(inputs), std::move(program), output), wanted_only);
           })
      .def(
          "norm",
          [](NamedProgram& self, Slot input, int size, bool centred, float epsilon,
             OptionalSlot gain, OptionalSlot bias, Slot output, bool wanted_only) {
            self.add(make_norm(input, size, centred, epsilon, gain, bias, output), wanted_only);
          },
          "input"_a, "size"_a, "centred"_a, "epsilon"_a, "gain"_a.none(), "bias"_a.none(),
          "output"_a, "wanted_only"_a)
      .def("rope",
           [](NamedProgram& self, Slot input, int head_size, bool adjacent, Slot cos, Slot sin,
              Slot output, bool wanted_only) {
             self.add(make_rope(input, head_size, adjacent, cos, sin, output), wanted_only);
           })
      .def("softmax",
           [](NamedProgram& self, Slot input, int size, Slot output, bool wanted_only) {
             self.add(make_softmax(input, size, output), wanted_only);
           })
      .def("top_k",
           [](NamedProgram& self, Slot input, bool indices, Slot output, bool wanted_only) {
             self.add(make_top_k(input, indices, output), wanted_only);
           })
      .def("hash",
           [](NamedProgram& self, std::vector<Slot> inputs, std::vector<int> multipliers,
              int modulus, Slot output, bool wanted_only) {
             self.add(make_hash(std::move(inputs), std::move(multipliers), modulus, output),
                      wanted_only);
           })
      .def("round",
           [](NamedProgram& self, Format format, Slot input, Slot output, bool wanted_only) {
             self.add(make_round(self.kernels(), format, input, output), wanted_only);
           })
      .def(
          "experts",
          [](NamedProgram& self, const std::vector<std::shared_ptr<Matrix>>& matrices, Slot choices,
             std::vector<Slot> inputs, OptionalSlot biases, Slot output, bool wanted_only) {
            self.add(make_experts(self.kernels(), {matrices.begin(), matrices.end()}, choices,
                                  std::move(inputs), biases, output),
                     wanted_only);
          },
          "matrices"_a, "choices"_a, "inputs"_a, "biases"_a.none(), "output"_a, "wanted_only"_a)
      .def(
          "linear",
          [](NamedProgram& self, std::shared_ptr<Matrix> matrix, Slot input,
             OptionalSlot kept_input, OptionalSlot bias, Slot output, bool wanted_only) {
            self.add(make_linear(self.kernels(), matrix, input, kept_input, bias, output),
                     wanted_only);
          },
          "matrix"_a, "input"_a, "kept_input"_a.none(), "bias"_a.none(), "output"_a,
          "wanted_only"_a)
      .def(
          "remember",
          [](NamedProgram& self, int channel, OptionalSlot keys, Slot values) {
            self.add(make_remember(self.layout(), channel, keys, values), false);
          },
          "channel"_a, "keys"_a.none(), "values"_a)
      .def("shift",
           [](NamedProgram& self, int channel, int distance, Slot initial, Slot output,
              bool wanted_only) {
             self.add(make_shift(self.layout(), channel, distance, initial, output), wanted_only);
           })
      .def("attention", [](NamedProgram& self, int channel, Slot queries, float scale, int window,
                           Slot output, bool wanted_only) {
        self.add(make_attention(self.layout(), channel, queries, scale, window, output),
                 wanted_only);
      });
}

}  // namespace

void bind_runner(nb::module_& module) {
  using namespace nb::literals;
  module.attr("FRAME") = kFrame;
  bind_enums(module);

  nb::class_<Slot>(module, "Slot")
      .def("__init__",
           [](Slot* self, int space, int offset, int width) { *self = {space, offset, width}; })
      .def_ro("space", &Slot::space)
      .def_ro("offset", &Slot::offset)
      .def_ro("width", &Slot::width);

  nb::class_<Layout>(module, "Layout")
      .def("__init__", [](Layout* self, const std::vector<std::tuple<int, int, int, bool>>& tuples,
                          const std::vector<int>& states) {
        std::vector<Channel> channels;
        for (const auto& [heads, keys, values, halves] : tuples) {
          channels.push_back({heads, keys, values, halves});
        }
        new (self) Layout(std::move(channels), states);
      });

  nb::class_<Cache>(module, "Cache").def(nb::init<Layout, int, int>());

  nb::class_<Output>(module, "Output")
      .def("__array__", as_array, "dtype"_a = nb::none(), "copy"_a = nb::none());

  bind_program(module);

  nb::class_<Runner>(module, "Runner")
      .def("__init__", [](Runner* self, const Isa& isa,
                          int threads) { new (self) Runner(isa.kernels, threads); })
      .def("run", run)
      .def("copy_page", &Runner::copy_page, nb::call_guard<WithoutGil>())
      .def("copy_slot", &Runner::copy_slot, nb::call_guard<WithoutGil>());
}

}  // namespace dunnock
