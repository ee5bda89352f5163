// The table of kernels that each instruction set fills in.
//
// Kernel files are compiled once per instruction set, so they use no standard-library template
// and this header holds only plain data: of two copies of an inline function the linker keeps
// one, and it may be the one that this CPU cannot run. Kernels trust their arguments.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace dunnock {

constexpr int kPagePositions = 32;
constexpr int kRotationBlock = 64;  // inputs that one Hadamard matrix mixes
constexpr int kGroup = 32;          // inputs that share a multiplier
constexpr int kStreams = 4;         // panels in a Product
constexpr int kWidestPanel = 32;    // every instruction set's panel width divides this
constexpr int kQuadColumns = 4;     // a compact matrix has a multiple of this many
constexpr int kMostQueries = 12;    // queries in an Attention
constexpr int kSegment = 256;       // positions that share a softmax, before all are merged

enum class Format { float32, float16, bfloat16, int8, int4, ternary };

// These are static, so that each instruction set keeps its own copy.
static constexpr bool is_integer(Format format) { return format >= Format::int8; }

// Of a row on its way into a matrix. Integers fill whole rotation blocks, at a byte each, but for
// int4, whose row is its nibbles and then its multipliers, as in dunnock.plan.weights.Int4Rows.
static constexpr size_t given_row_bytes(Format format, size_t columns) {
  if (!is_integer(format)) return columns * (format == Format::float32 ? 4 : 2);
  const size_t padded = (columns + kRotationBlock - 1) / kRotationBlock * kRotationBlock;
  return format == Format::int4 ? padded / 2 + padded / kGroup : padded;
}

// The functions of a map, as in dunnock.plan.FUNCTIONS.
// clang-format off
#define DUNNOCK_FUNCTIONS(X)                                                                    \
  X(add) X(subtract) X(multiply) X(divide) X(power) X(maximum) X(minimum) X(atan2) X(less)      \
  X(less_equal) X(equal) X(where) X(copy) X(to_float) X(to_int) X(abs) X(round) X(floor)        \
  X(sqrt) X(exp) X(expm1) X(log) X(log1p) X(erf) X(softplus) X(cos) X(sin) X(relu) X(sigmoid)   \
  X(tanh) X(silu) X(gelu) X(gelu_tanh)
// clang-format on

enum class Function {
#define DUNNOCK_ENUMERATOR(name) name,
  DUNNOCK_FUNCTIONS(DUNNOCK_ENUMERATOR)
#undef DUNNOCK_ENUMERATOR
};

enum class Reduction { sum, max, min };

// How an operand of `width` floats broadcasts: it is [width / block, 1, block, 1], stretched to
// [width / block, cycles, block, repeat], and then begun again as often as need be.
struct Spread {
  int width, cycles, block, repeat;
};

// output [batch, m, n] = a [batch, m, k] x b [batch, k, n], or b [batch, n, k] if transposed.
struct MatMul {
  int batch, m, k, n;
  bool transposed;
};

// output = input x weights^T + addend, for up to kStreams panels that lie `spacing` panels apart.
// A panel holds `panel_width` rows of a matrix, interleaved so that one load advances them all.
// Memory serves several distant streams a fifth faster than one, hence the spacing.
struct Product {
  Format format;
  bool compact;        // bfloat16, as in compact.h
  char* scratch;       // if so, room for kStreams plain panels
  const char* panels;  // the matrix's first panel
  size_t panel_bytes;
  int columns;
  int first_panel, panel_count, spacing;
  int rows;
  const float* input;   // [rows, columns], or for an integer format what `round_activations` wrote
  const float* addend;  // [rows, matrix rows in whole panels], or null
  float* output;        // the same shape; it may be the addend
  size_t input_stride, addend_stride, output_stride;
};

// Where one key/value head lies within each page. Keys are [key_size, kPagePositions], so that
// scores come out a vector of positions at a time; values are [kPagePositions, value_size].
// kWidestPanel readable floats must follow the values.
struct HeadLayout {
  bool halves;  // float16, not float32
  int key_size, value_size;
  size_t key_offset, value_offset;
};

struct Query {
  const float* input;  // [key_size]
  float* output;       // [value_size]
  int begin, end;      // the positions that it sees
  float sink;          // the score of one more key, which has no value; -infinity for none
};

// Changes a query's scaled products with keys `begin` to `end`, before they become weights.
struct Rescoring {
  int terms;  // the last elements of queries and keys, which stay out of their product
  void (*rescore)(const void* context, int query, int begin, int end, float* scores);
  const void* context;
};

// Queries of one sequence against one key/value head.
struct Attention {
  HeadLayout head;
  char* const* pages;
  float scale;
  bool softmax;                // if not, the scores are the weights
  const Rescoring* rescoring;  // or null
  int begin, end;              // the positions that any query sees
  int count;
  Query queries[kMostQueries];
  float* partials;  // [segments from that of `begin`, count, partial_floats(value_size)]
};

// What one segment gives one query: its weighted values in whole panels, and a line of figures.
static constexpr size_t partial_floats(size_t value_size) {
  return (value_size + kWidestPanel - 1) / kWidestPanel * kWidestPanel + 16;
}

static constexpr size_t attention_scratch_floats(size_t key_size) {
  return kMostQueries * (partial_floats(key_size) + partial_floats(kSegment));
}

struct Norm {
  int size;
  bool centred;  // LayerNorm, not RMSNorm
  float epsilon;
  const float *gain, *bias;  // [size], or null
};

// Turns the first `pairs` pairs of a head: (2i, 2i + 1) if adjacent, else (i, i + pairs).
struct Rope {
  int size, pairs;
  bool adjacent;
  const float *cos, *sin;  // [pairs]
};

struct Kernels {
  const char* name;
  int panel_width;

  size_t (*panel_bytes)(Format, int columns);
  // Fill a zeroed panel from `count` rows of `given_row_bytes` each.
  void (*pack_panel)(Format, const void* rows, const float* scales, int count, int columns,
                     char* panel);
  // Of a float format, or int8. `output` has room for whole rotation blocks.
  void (*unpack_row)(Format, const char* panel, int row, int columns, float* output);

  // Between plain and compact panels of bfloat16. If `compact_panel` fails, the caller keeps the
  // plain one, and writes its address at `panel`.
  size_t (*compact_bytes)(int columns);
  bool (*compact_panel)(const char* plain, int rows, int columns, char* panel);
  void (*expand_panel)(const char* panel, int columns, char* plain);

  // Both round a row to integers, after rotating it unless it is for a ternary
  // matrix. `scratch` has room for whole rotation blocks. Weights come from a float format and
  // become int8, and their scale is returned.
  float (*round_weights)(Format, const void* row, int columns, float* scratch, int8_t* codes);
  void (*round_activations)(Format, const float* row, int columns, float* scratch, float* rounded);
  int (*rounded_floats)(Format, int columns);  // the size of what `round_activations` writes

  // For floats that lie in a plain row, not in a panel.
  void (*widen)(Format, const void* source, int count, float* output);
  float (*dot_row)(Format, const void* weights, const float* input, int columns);

  void (*multiply)(const Product&);
  void (*remember)(const HeadLayout&, const float* key, const float* value, char* page, int slot);
  void (*recall)(const HeadLayout&, const char* page, int slot, float* value);
  // Writes the partials of positions `begin` to `end`, which are the whole of their segments as far
  // as any query sees them. Once all are written, `conclude` merges them into the outputs.
  void (*attend)(const Attention&, int begin, int end, float* scratch);
  void (*conclude)(const Attention&);

  // The output may be one of the arguments. Those that the function does not take are not read.
  void (*elementwise)(Function, const float* a, const float* b, const float* c, float* output,
                      int count);
  // Elements `start` to `start + count` of what broadcasting gives. kWidestPanel more may be
  // written.
  void (*spread)(const Spread&, const float* input, int start, int count, float* output);
  void (*reduce)(Reduction, const float* input, float* output, int size, int groups);
  void (*matmul)(const MatMul&, const float* a, const float* b, float* output);
  void (*normalise)(const Norm&, const float* input, float* output, int groups);
  void (*softmax)(const float* input, float* output, int size, int groups);
  void (*rope)(const Rope&, const float* input, float* output, int heads);
  // In place, by `angle`, towards the Gaussian direction that `key` names. A vector whose squared
  // length is not a normal float is left alone. `scratch` has room for `size + 1` floats.
  void (*turn)(uint64_t key, float angle, float* vector, int size, float* scratch);

  float (*largest)(const float* values, int count);  // passes over NaN
  // Not finite if any value is NaN or +infinity, or if all are -infinity.
  double (*log_sum_exp)(const float* values, int count);
  // The first index from `start` on whose value exceeds `threshold`, or `count`.
  int (*find_above)(const float* values, int start, int count, float threshold);
};

}  // namespace dunnock
