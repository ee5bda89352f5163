#include "matrix.h"

#include <algorithm>
#include <cstring>

#include "require.h"

namespace dunnock {

size_t element_bytes(Format format) {
  return format == Format::float32 ? 4 : is_integer(format) ? 1 : 2;
}

Matrix::Matrix(const Kernels& kernels, Arena& arena, Format format, int rows, int columns,
               Kept kept, bool compact)
    : kernels_(kernels),
      format_(format),
      rows_(rows),
      columns_(columns),
      kept_(std::move(kept)),
      compact_(compact) {
  require(!compact || (format == Format::bfloat16 && columns % kQuadColumns == 0),
          "a compact matrix is bfloat16, with columns in fours");
  require(is_size(rows) && is_size(columns), "a matrix needs rows and columns");
  require(columns <= kMostColumns, "a matrix may have at most 131072 columns");
  require(format != Format::int4 || columns <= kMostInt4Columns,
          "a 4-bit matrix may have at most 16384 columns");
  if (const Matrix* values = kept_.values.get()) {
    require((format == Format::int8 || format == Format::int4) && !is_integer(values->format()) &&
                !values->compact_,
            "kept columns are plain floats beside an int8 or int4 matrix");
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
  panel_bytes_ = compact ? kernels.compact_bytes(columns) : kernels.panel_bytes(format, columns);
  data_ = arena.allocate(bytes());
  if (compact) plain_panels_.resize(panels_);
}

size_t Matrix::expanded_bytes() const {
  return compact_ ? kernels_.panel_bytes(format_, columns_) : 0;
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
  Block plain;
  for (int row = 0; row < count; row += width) {
    const int panel = (first_row + row) / width, rows = std::min(width, count - row);
    const char* own = static_cast<const char*>(source) + row * row_bytes;
    if (compact_) {
      pack_compact(panel, own, rows, plain);
    } else {
      kernels_.pack_panel(format_, own, integer ? scales + row : nullptr, rows, columns_,
                          data_.get() + panel * panel_bytes_);
    }
  }
}

// `plain` is working space, unless the panel has to keep it.
void Matrix::pack_compact(int panel, const void* source, int count, Block& plain) {
  if (!plain) plain = Block(new char[expanded_bytes()](), std::default_delete<char[]>());
  kernels_.pack_panel(format_, source, nullptr, count, columns_, plain.get());
  char* target = data_.get() + panel * panel_bytes_;
  if (kernels_.compact_panel(plain.get(), count, columns_, target)) return;
  const char* address = plain.get();
  std::memcpy(target, &address, sizeof address);
  plain_panels_[panel] = std::move(plain);
}

size_t Matrix::product_scratch() const { return kStreams * expanded_bytes() / sizeof(float); }

size_t Matrix::read_scratch() const {
  return round_up(columns_, kRotationBlock) + expanded_bytes() / sizeof(float) +
         (kept_.values ? kept_.values->read_scratch() : 0);
}

void Matrix::read_row(int row, float* scratch, float* output) const {
  const int width = kernels_.panel_width;
  const char* panel = data_.get() + row / width * panel_bytes_;
  if (compact_) {
    char* plain = reinterpret_cast<char*>(scratch + round_up(columns_, kRotationBlock));
    kernels_.expand_panel(panel, columns_, plain);
    panel = plain;
  }
  kernels_.unpack_row(format_, panel, row % width, columns_, scratch);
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
  product.compact = compact_;
  product.panels = data_.get();
  product.panel_bytes = panel_bytes_;
  product.columns = columns_;
  return product;
}

}  // namespace dunnock
