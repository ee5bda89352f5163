// Float weights in plain rows, for ops that read only a few of them. In a panel, one row touches
// every cache line.
#pragma once

#include "matrix.h"

namespace dunnock {

class Table {
 public:
  // Zeros, until `fill` is called.
  Table(Arena& arena, Format format, int rows, int columns);

  // Different rows may be filled from different threads.
  void fill(int first_row, int count, const void* source, size_t row_bytes);

  const char* row(int index) const { return data_.get() + index * row_bytes_; }
  Format format() const { return format_; }
  int rows() const { return rows_; }
  int columns() const { return columns_; }
  size_t row_bytes() const { return row_bytes_; }

 private:
  Format format_;
  int rows_, columns_;
  size_t row_bytes_;
  Block data_;
};

}  // namespace dunnock
