#include "bindings/program.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "require.h"
#include "runner/attention_op.h"
#include "runner/experts_op.h"
#include "runner/linear_op.h"
#include "runner/map_op.h"
#include "runner/rescore_op.h"
#include "runner/row_ops.h"
#include "runner/scan_op.h"

namespace dunnock {

namespace {

using OptionalSlot = std::optional<Slot>;
using Code = std::vector<std::tuple<Function, std::array<int, 3>>>;
using ShapedSlots = std::vector<std::tuple<Slot, int, int, int>>;

void bind_enums(nb::module_& module) {
  nb::enum_<Source>(module, "Source")
      .value("token", Source::token)
      .value("position", Source::position);
  nb::enum_<Reduction>(module, "Reduction")
      .value("sum", Reduction::sum)
      .value("max", Reduction::max)
      .value("min", Reduction::min);
  nb::enum_<Function> functions(module, "Function");
#define DUNNOCK_VALUE(name) functions.value(#name, Function::name);
  DUNNOCK_FUNCTIONS(DUNNOCK_VALUE)
#undef DUNNOCK_VALUE
}

}  // namespace

// Each method appends one op, and ends with its `wanted_only` flag.
void bind_program(nb::module_& module) {
  using namespace nb::literals;
  bind_enums(module);

  nb::class_<Scoring>(module, "Scoring")
      .def("__init__", [](Scoring* self, const Code& code, int terms, const ShapedSlots& tables,
                          bool softmax, std::vector<float> sinks) {
        new (self) Scoring(as_structs<Instruction>(code), terms, as_structs<ScoreTable>(tables),
                           softmax, std::move(sinks));
      });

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
      .def("label", &NamedProgram::set_label)
      .def("port", &NamedProgram::add_port)
      .def("input", [](NamedProgram& self, Source source, Slot output,
                       bool wanted_only) { self.add(make_input(source, output), wanted_only); })
      .def("given", [](NamedProgram& self, Slot output,
                       bool wanted_only) { self.add(make_given(output), wanted_only); })
      .def("lookup",
           [](NamedProgram& self, std::shared_ptr<Matrix> table, Slot index, Slot output,
              bool wanted_only) { self.add(make_lookup(table, index, output), wanted_only); })
      .def("lookup",
           [](NamedProgram& self, std::shared_ptr<Table> table, Slot index, Slot output,
              bool wanted_only) { self.add(make_lookup(table, index, output), wanted_only); })
      .def("gather",
           [](NamedProgram& self, Slot input, std::vector<int> indices, Slot output,
              bool wanted_only) {
             self.add(make_gather(input, std::move(indices), output), wanted_only);
           })
      .def("pick",
           [](NamedProgram& self, Slot input, Slot indices, Slot output, bool wanted_only) {
             self.add(make_pick(input, indices, output), wanted_only);
           })
      .def("map",
           [](NamedProgram& self, const ShapedSlots& inputs, const Code& code, Slot output,
              bool wanted_only) {
             self.add(make_map(as_structs<MapInput>(inputs), as_structs<Instruction>(code), output),
                      wanted_only);
           })
      .def("reduce",
           [](NamedProgram& self, Reduction reduction, Slot input, Slot output, bool wanted_only) {
             self.add(make_reduce(reduction, input, output), wanted_only);
           })
      .def("matmul",
           [](NamedProgram& self, Slot a, Slot b, int batch, int m, int k, int n, bool transposed,
              Slot output, bool wanted_only) {
             self.add(make_matmul({batch, m, k, n, transposed}, a, b, output), wanted_only);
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
      .def("turn",
           [](NamedProgram& self, Slot input, int size, int spared, int site, int first_head,
              Slot output, bool wanted_only) {
             self.add(make_turn(input, size, spared, site, first_head, output), wanted_only);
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
           [](NamedProgram& self, std::vector<Slot> inputs, std::vector<int64_t> multipliers,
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
          "rescore",
          [](NamedProgram& self, std::shared_ptr<Table> exact, int count, Slot input,
             OptionalSlot bias, Slot logits, bool wanted_only) {
            self.add(make_rescore(exact, count, input, bias, logits), wanted_only);
          },
          "exact"_a, "count"_a, "input"_a, "bias"_a.none(), "logits"_a, "wanted_only"_a)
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
      .def(
          "attention",
          [](NamedProgram& self, int channel, Slot queries, float scale, int window,
             std::optional<Scoring> scoring, Slot output, bool wanted_only) {
            self.add(make_attention(self.layout(), channel, queries, scale, window,
                                    std::move(scoring), output),
                     wanted_only);
          },
          "channel"_a, "queries"_a, "scale"_a, "window"_a, "scoring"_a.none(), "output"_a,
          "wanted_only"_a)
      .def("scan", [](NamedProgram& self, NamedProgram& body, int state, std::vector<Slot> operands,
                      Slot output) {
        require(&body != &self, "a program cannot be its own body");
        self.add(make_scan(self, std::move(body), state, std::move(operands), output), false);
      });
}

}  // namespace dunnock
