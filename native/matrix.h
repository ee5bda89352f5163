// A weight matrix, packed in panels for one instruction set.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "kernels/kernels.h"
#include "memory.h"

namespace dunnock {

// Past this, a row's 32-bit sum could overflow.
constexpr int kMostColumns = 1 << 17;
constexpr int kMostInt4Columns = 1 << 14;  // as multipliers take up to 7 bits more

// Of a weight on its way into a matrix.
size_t element_bytes(Format format);

class Matrix {
 public:
  // Columns that stay in float beside a rotated matrix, which holds zeros in their place.
  struct Kept {
    std::shared_ptr<const Matrix> values;  // [rows, columns.size()]
    std::vector<int> columns;
  };

  // Zeros, until `pack` fills it. Only bfloat16 can be `compact`: see kernels/compact.h.
  Matrix(const Kernels& kernels, Arena& arena, Format format, int rows, int columns, Kept kept,
         bool compact);

  // Fills `count` rows from `first_row`, a multiple of kWidestPanel. `scales` is for integers only.
  // Different rows may be packed from different threads.
  void pack(int first_row, int count, const void* source, size_t row_bytes, const float* scales);

  // Floats of scratch space that `read_row` needs.
  size_t read_scratch() const;
  // One row as floats, with any rotation undone. Not for int4 or ternary.
  void read_row(int row, float* scratch, float* output) const;

  // Of a product's input, which is rounded if the matrix holds integers.
  int input_width() const;
  // Floats of scratch space that a product needs.
  size_t product_scratch() const;
  // A Product whose matrix fields are filled in.
  Product product() const;

  const Kernels& kernels() const { return kernels_; }
  Format format() const { return format_; }
  bool compact() const { return compact_; }
  int rows() const { return rows_; }
  int columns() const { return columns_; }
  int panels() const { return panels_; }
  const Kept& kept() const { return kept_; }
  size_t bytes() const { return panels_ * panel_bytes_; }

 private:
  size_t expanded_bytes() const;
  void pack_compact(int panel, const void* source, int count, Block& plain);

  const Kernels& kernels_;
  Format format_;
  int rows_, columns_, panels_;
  size_t panel_bytes_;
  Kept kept_;
  Block data_;
  bool compact_;
  std::vector<Block> plain_panels_;  // of a compact matrix: those that would not shrink
};

}  // namespace dunnock
