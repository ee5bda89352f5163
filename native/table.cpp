#include "table.h"

#include <cstring>

#include "require.h"

namespace dunnock {

Table::Table(Arena& arena, Format format, int rows, int columns)
    : format_(format), rows_(rows), columns_(columns), row_bytes_(columns * element_bytes(format)) {
  require(!is_integer(format) && is_size(rows) && columns > 0 && columns <= kMostColumns,
          "a table has rows of from 1 to 131072 floats");
  data_ = arena.allocate(rows * row_bytes_);
}

void Table::fill(int first_row, int count, const void* source, size_t row_bytes) {
  require(row_bytes == row_bytes_, "the rows have the wrong width");
  require(first_row >= 0 && count >= 0 && count <= rows_ - first_row, "the rows are out of range");
  std::memcpy(data_.get() + first_row * row_bytes_, source, count * row_bytes_);
}

}  // namespace dunnock
