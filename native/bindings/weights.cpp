#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "bindings/bindings.h"
#include "matrix.h"
#include "require.h"
#include "runner/runner.h"
#include "table.h"

namespace dunnock {

namespace {

// Rows of any format, as [rows, bytes]: NumPy has no bfloat16 of its own to pass.
using RawRows = InputArray<uint8_t, 2>;
template <class Element, size_t kAxes>
using OutputArray = nb::ndarray<Element, nb::ndim<kAxes>, nb::c_contig, nb::device::cpu>;

void require_columns(long long columns) {
  require(columns > 0 && columns <= kMostColumns, "a matrix has from 1 to 131072 columns");
}

void require_aligned(const RawRows& rows, Format format) {
  require(reinterpret_cast<uintptr_t>(rows.data()) % element_bytes(format) == 0,
          "the rows are not aligned to their elements");
}

void round_weights(const Isa& isa, Format format, RawRows rows, OutputArray<int8_t, 2> codes,
                   OutputArray<float, 1> scales) {
  require(!is_integer(format) && rows.shape(1) % element_bytes(format) == 0,
          "weights to round are whole floats");
  require_aligned(rows, format);
  require_columns(rows.shape(1) / element_bytes(format));
  const int columns = static_cast<int>(rows.shape(1) / element_bytes(format));
  const size_t padded = round_up(columns, kRotationBlock);
  require(codes.shape(0) == rows.shape(0) && codes.shape(1) == padded &&
              scales.shape(0) == rows.shape(0),
          "codes and scales do not fit the rows");
  const WithoutGil released;
  std::vector<float> scratch(padded);
  for (size_t row = 0; row < rows.shape(0); ++row) {
    scales(row) = isa.kernels.round_weights(format, rows.data() + row * rows.shape(1), columns,
                                            scratch.data(), codes.data() + row * padded);
  }
}

void pack(Matrix& matrix, int first_row, RawRows rows, std::optional<InputArray<float, 1>> scales) {
  require(is_size(rows.shape(0)) && (!scales || scales->shape(0) == rows.shape(0)),
          "there must be rows, and a scale for each");
  require_aligned(rows, matrix.format());
  const WithoutGil released;
  matrix.pack(first_row, static_cast<int>(rows.shape(0)), rows.data(), rows.shape(1),
              scales ? scales->data() : nullptr);
}

void fill(Table& table, int first_row, RawRows rows) {
  require(is_size(rows.shape(0)), "there must be rows");
  const WithoutGil released;
  table.fill(first_row, static_cast<int>(rows.shape(0)), rows.data(), rows.shape(1));
}

}  // namespace

void bind_weights(nb::module_& module, nb::class_<Isa>& isa) {
  using namespace nb::literals;
  module.attr("WIDEST_PANEL") = kWidestPanel;

  nb::enum_<Format>(module, "Format")
      .value("float32", Format::float32)
      .value("float16", Format::float16)
      .value("bfloat16", Format::bfloat16)
      .value("int8", Format::int8)
      .value("int4", Format::int4)
      .value("ternary", Format::ternary);

  isa.def("round_weights", round_weights, "format"_a, "rows"_a.noconvert(), "codes"_a.noconvert(),
          "scales"_a.noconvert())
      .def("rounded_width", [](const Isa& self, Format format, int columns) {
        require_columns(columns);
        return self.kernels.rounded_floats(format, columns);
      });

  nb::class_<Matrix>(module, "Matrix")
      .def(
          "__init__",
          [](Matrix* self, Runner& runner, Format format, int rows, int columns,
             std::shared_ptr<Matrix> kept, std::vector<int> kept_columns, bool compact) {
            new (self) Matrix(runner.kernels(), runner.arena(), format, rows, columns,
                              {std::move(kept), std::move(kept_columns)}, compact);
          },
          "runner"_a, "format"_a, "rows"_a, "columns"_a, "kept"_a = nb::none(),
          "kept_columns"_a = std::vector<int>(), "compact"_a = false)
      .def("pack", pack, "first_row"_a, "rows"_a.noconvert(), "scales"_a = nb::none())
      .def_prop_ro("nbytes", &Matrix::bytes);

  nb::class_<Table>(module, "Table")
      .def("__init__", [](Table* self, Runner& runner, Format format, int rows,
                          int columns) { new (self) Table(runner.arena(), format, rows, columns); })
      .def("fill", fill, "first_row"_a, "rows"_a.noconvert());
}

}  // namespace dunnock
