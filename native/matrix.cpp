#include "matrix.h"

#include <algorithm>

#include "require.h"

namespace dunnock {

size_t element_bytes(Format format) {
  return format == Format::float32 ? 4 : is_integer(format) ? 1 : 2;
}

Matrix::Matrix(const Kernels& kernels, Arena& arena, Format format, int rows, int columns,
               Kept kept)
    : kernels_(kernels), format_(format), rows_(rows), columns_(columns), kept_(std::move(kept)) {
  require(is_size(rows) && is_size(columns), "a matrix needs rows and columns");
  require(columns <= kMostColumns, "a matrix may have at most 131072 columns");
  require(format != Format::int4 || columns <= kMostInt4Columns,
          "a 4-bit matrix may have at most 16384 columns");
  if (const Matrix* values = kept_.values.get()) {
    require((format == Format::int8 || format == Format::int4) && !is_integer(values->format()),
            "kept columns are floats beside an int8 or int4 matrix");
    require(&values->kernels() == &kernels, "kept columns were packed for other kernels");
    require(values->rows() == rows && size_t(values->columns()) == kept_.columns.size(),
            "kept columns have the wrong shape");
    for (int column : kept_.columns) {
      require(column >= 0 && column < columns, "a kept column is out of range");
    }
  } else {
    require(kept_.columns.empty(), "kept columns need values");
  }
  panels_ = divide_up(rows, kernels.panel_width);
  panel_bytes_ = kernels.panel_bytes(format, columns);
  data_ = arena.allocate(bytes());
}

void Matrix::pack(int first_row, int count, const void* source, size_t row_bytes,
                  const float* scales) {
  const bool integer = is_integer(format_);
  require(row_bytes == given_row_bytes(format_, columns_), "the rows have the wrong width");
  require(integer == (scales != nullptr), "integer rows need scales, and others take none");
  require(
      first_row >= 0 && first_row % kWidestPanel == 0 && count >= 0 && count <= rows_ - first_row,
      "the rows are out of range, or do not start a panel");
  const int width = kernels_.panel_width;
  for (int row = 0; row < count; row += width) {
    kernels_.pack_panel(format_, static_cast<const char*>(source) + row * row_bytes,
                        integer ? scales + row : nullptr, std::min(width, count - row), columns_,
                        data_.get() + (first_row + row) / width * panel_bytes_);
  }
}

size_t Matrix::read_scratch() const {
  return round_up(columns_, kRotationBlock) + (kept_.values ? kept_.values->read_scratch() : 0);
}

void Matrix::read_row(int row, float* scratch, float* output) const {
  const int width = kernels_.panel_width;
  kernels_.unpack_row(format_, data_.get() + row / width * panel_bytes_, row % width, columns_,
                      scratch);
  if (kept_.values) {
    float* values = scratch + round_up(columns_, kRotationBlock);
    kept_.values->read_row(row, values, values);
    // Added, not assigned: that is the row which a product with this matrix uses.
    for (size_t i = 0; i < kept_.columns.size(); ++i) scratch[kept_.columns[i]] += values[i];
  }
  if (output != scratch) std::copy_n(scratch, columns_, output);
}

int Matrix::input_width() const {
  return is_integer(format_) ? kernels_.rounded_floats(format_, columns_) : columns_;
}

Product Matrix::product() const {
  Product product{};
  product.format = format_;
  product.panels = data_.get();
  product.panel_bytes = panel_bytes_;
  product.columns = columns_;
  return product;
}

}  // namespace dunnock
