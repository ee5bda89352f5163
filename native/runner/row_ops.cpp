#include "runner/row_ops.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <tuple>

#include "mix.h"
#include "require.h"

namespace dunnock {

namespace {

// A row op made of a function of (step, row, scratch).
template <class Body>
std::unique_ptr<RowOp> row_op(Needs needs, double elements, Body run) {
  class FunctionOp : public RowOp {
   public:
    FunctionOp(Needs needs, double work, Body run)
        : run_(std::move(run)), needs_(std::move(needs)), work_(work) {}
    Needs needs() const override { return needs_; }
    double work() const override { return work_; }
    void run(Step& step, int row, float* scratch) const override { run_(step, row, scratch); }

   private:
    Body run_;
    Needs needs_;
    double work_;
  };
  return std::make_unique<FunctionOp>(std::move(needs), elements * kWorkPerElement, std::move(run));
}

// Evenly spaced indices.
struct Run {
  int first, stride, count;
};

std::vector<Run> runs_of(const std::vector<int>& indices) {
  std::vector<Run> runs;
  for (size_t i = 0; i < indices.size(); ++i) {
    const int stride = i > 0 ? indices[i] - indices[i - 1] : 0;
    if (i > 0 && (runs.back().count == 1 || runs.back().stride == stride)) {
      runs.back().stride = stride;
      ++runs.back().count;
    } else {
      runs.push_back({indices[i], 1, 1});
    }
  }
  return runs;
}

}  // namespace

std::unique_ptr<RowOp> make_input(Source source, Slot output) {
  require(output.width == 1, "an input is one integer");
  return row_op({{}, {output}}, 1, [=](Step& step, int row, float*) {
    const int32_t value = source == Source::token ? step.rows[row].token : step.rows[row].position;
    std::memcpy(step.at(output, row), &value, sizeof value);
  });
}

std::unique_ptr<RowOp> make_given(Slot output) {
  Needs needs = {{}, {output}};
  needs.given = output.width;
  return row_op(needs, output.width, [=](Step& step, int row, float*) {
    std::copy_n(step.rows[row].given, output.width, step.at(output, row));
  });
}

std::unique_ptr<RowOp> make_lookup(std::shared_ptr<const Matrix> table, Slot index, Slot output) {
  require(table && table->format() <= Format::int8 && index.width == 1 &&
              output.width == table->columns(),
          "a lookup turns one integer into a row of its table, which is not int4 or ternary");
  const Needs needs = {{index}, {output}, table->read_scratch()};
  // A row is scattered through its panel, so every element is a load of its own.
  return row_op(needs, 4.0 * output.width, [=](Step& step, int row, float* scratch) {
    table->read_row(step.index(index, row, 0, table->rows()), scratch, step.at(output, row));
  });
}

std::unique_ptr<RowOp> make_lookup(std::shared_ptr<const Table> table, Slot index, Slot output) {
  require(table && index.width == 1 && output.width == table->columns(),
          "a lookup turns one integer into a row of its table");
  return row_op({{index}, {output}}, output.width, [=](Step& step, int row, float*) {
    step.kernels.widen(table->format(), table->row(step.index(index, row, 0, table->rows())),
                       output.width, step.at(output, row));
  });
}

std::unique_ptr<RowOp> make_gather(Slot input, std::vector<int> indices, Slot output) {
  constexpr size_t kShortestRun = 8;  // on average, below which single elements are quicker
  require(indices.size() == size_t(output.width), "a gather needs one index per output");
  for (int index : indices) require(index >= 0 && index < input.width, "an index is out of range");
  const std::vector<Run> runs = runs_of(indices);
  if (runs.size() * kShortestRun > indices.size()) {
    return row_op({{input}, {output}}, 2.0 * output.width, [=](Step& step, int row, float*) {
      const float* source = step.at(input, row);
      float* target = step.at(output, row);
      for (int index : indices) *target++ = source[index];
    });
  }
  return row_op({{input}, {output}}, output.width, [=](Step& step, int row, float*) {
    const float* source = step.at(input, row);
    float* target = step.at(output, row);
    for (const auto [first, stride, count] : runs) {
      if (stride == 1) {
        std::memmove(target, source + first, count * sizeof(float));
      } else if (stride == 0) {
        std::fill_n(target, count, +source[first]);
      } else {
        for (int i = 0; i < count; ++i) target[i] = source[first + i * stride];
      }
      target += count;
    }
  });
}

std::unique_ptr<RowOp> make_pick(Slot input, Slot indices, Slot output) {
  require(indices.width == output.width, "a pick needs one index per output");
  return row_op({{input, indices}, {output}}, 4.0 * output.width, [=](Step& step, int row, float*) {
    const float* source = step.at(input, row);
    float* target = step.at(output, row);
    for (int i = 0; i < output.width; ++i)
      target[i] = source[step.index(indices, row, i, input.width)];
  });
}

std::unique_ptr<RowOp> make_reduce(Reduction reduction, Slot input, Slot output) {
  require(output.width > 0 && input.width % output.width == 0,
          "a reduction's output must divide its input");
  const int size = input.width / output.width;
  return row_op({{input}, {output}}, input.width, [=](Step& step, int row, float*) {
    step.kernels.reduce(reduction, step.at(input, row), step.at(output, row), size, output.width);
  });
}

std::unique_ptr<RowOp> make_matmul(MatMul shape, Slot a, Slot b, Slot output) {
  const double batch = shape.batch, m = shape.m, k = shape.k, n = shape.n;
  require(std::min({batch, m, k, n}) > 0 && a.width == batch * m * k && b.width == batch * k * n &&
              output.width == batch * m * n,
          "the matrices of a product do not fit its shape");
  return row_op({{a, b}, {output}}, output.width * k, [=](Step& step, int row, float*) {
    step.kernels.matmul(shape, step.at(a, row), step.at(b, row), step.at(output, row));
  });
}

std::unique_ptr<RowOp> make_norm(Slot input, int size, bool centred, float epsilon,
                                 std::optional<Slot> gain, std::optional<Slot> bias, Slot output) {
  require(size > 0 && input.width % size == 0 && output.width == input.width,
          "a norm's size must divide its input, and its output is as wide");
  Needs needs = {{input}, {output}};
  for (const auto& parameter : {gain, bias}) {
    if (!parameter) continue;
    require(parameter->width == size, "a norm's gain and bias must have its size");
    needs.reads.push_back(*parameter);
  }
  const int groups = input.width / size;
  return row_op(needs, 2.0 * input.width, [=](Step& step, int row, float*) {
    const Norm norm = {size, centred, epsilon, gain ? step.at(*gain, row) : nullptr,
                       bias ? step.at(*bias, row) : nullptr};
    step.kernels.normalise(norm, step.at(input, row), step.at(output, row), groups);
  });
}

std::unique_ptr<RowOp> make_rope(Slot input, int head_size, bool adjacent, Slot cos, Slot sin,
                                 Slot output) {
  require(head_size > 0 && input.width % head_size == 0 && output.width == input.width,
          "RoPE's head size must divide its input, and its output is as wide");
  require(cos.width == sin.width && cos.width <= head_size / 2,
          "RoPE needs a cosine and a sine for at most every pair of a head");
  const int heads = input.width / head_size;
  return row_op({{input, cos, sin}, {output}}, input.width, [=](Step& step, int row, float*) {
    const Rope rope = {head_size, cos.width, adjacent, step.at(cos, row), step.at(sin, row)};
    step.kernels.rope(rope, step.at(input, row), step.at(output, row), heads);
  });
}

std::unique_ptr<RowOp> make_turn(Slot input, int size, int spared, int site, int first_head,
                                 Slot output) {
  constexpr int kSinkPositions = 6;  // as in dunnock/plan/turning.py
  require(size > 0 && input.width % size == 0 && output.width == input.width,
          "a turn's size must divide its input, and its output is as wide");
  require(spared >= 0 && spared <= size - 2, "a turn needs at least two elements");
  require(site >= 0 && first_head >= 0, "sites and heads are numbered from 0");
  const Needs needs = {{input}, {output}, size_t(size) + 1, 0, size_t(site) + 1};
  return row_op(needs, 8.0 * input.width, [=](Step& step, int row, float* scratch) {
    float* target = step.at(output, row);
    std::memmove(target, step.at(input, row), output.width * sizeof(float));
    const Noise* noise = step.rows[row].noise;
    const int position = step.rows[row].position;
    if (!noise || noise->doses[site] == 0 || position < kSinkPositions) return;
    const uint64_t site_key = mix(mix(noise->key, position), site);
    for (int head = 0; head < output.width / size; ++head) {
      const uint64_t key = mix(site_key, uint64_t(first_head) + head);
      const float angle = (mix(key, 0) >> 40) * 0x1p-24f * noise->doses[site];
      step.kernels.turn(key, angle, target + head * size, size - spared, scratch);
    }
  });
}

std::unique_ptr<RowOp> make_softmax(Slot input, int size, Slot output) {
  require(size > 0 && input.width % size == 0 && output.width == input.width,
          "a softmax's size must divide its input, and its output is as wide");
  return row_op({{input}, {output}}, 4.0 * input.width, [=](Step& step, int row, float*) {
    step.kernels.softmax(step.at(input, row), step.at(output, row), size, input.width / size);
  });
}

std::unique_ptr<RowOp> make_top_k(Slot input, bool indices, Slot output) {
  require(output.width <= input.width, "top-k cannot keep more than there is");
  const Needs needs = {{input}, {output}, size_t(input.width)};
  return row_op(needs, 8.0 * input.width, [=](Step& step, int row, float* scratch) {
    const float* values = step.at(input, row);
    const auto rank = [&](int32_t i) {
      return std::tuple(std::isnan(values[i]), std::isnan(values[i]) ? 0 : values[i], -i);
    };
    int32_t* order = reinterpret_cast<int32_t*>(scratch);
    std::iota(order, order + input.width, 0);
    std::partial_sort(order, order + output.width, order + input.width,
                      [&](int32_t a, int32_t b) { return rank(a) > rank(b); });
    float* target = step.at(output, row);
    for (int i = 0; i < output.width; ++i) {
      std::memmove(target + i, indices ? scratch + i : values + order[i], sizeof(float));
    }
  });
}

std::unique_ptr<RowOp> make_hash(std::vector<Slot> inputs, std::vector<int64_t> multipliers,
                                 int modulus, Slot output) {
  require(inputs.size() == multipliers.size() && modulus > 0 && output.width == 1,
          "a hash turns integers, each with a multiplier, into one integer");
  return row_op({inputs, {output}}, 16, [=](Step& step, int row, float*) {
    uint64_t mixed = 0;
    bool complete = true;
    for (size_t i = 0; i < inputs.size(); ++i) {
      const int32_t value = step.integer(inputs[i], row);
      complete &= value >= 0;
      mixed ^= uint64_t(value) * uint64_t(multipliers[i]);
    }
    const int32_t result = complete ? static_cast<int32_t>(mixed % modulus) : modulus;
    std::memcpy(step.at(output, row), &result, sizeof result);
  });
}

std::unique_ptr<RowOp> make_round(const Kernels& kernels, Format format, Slot input, Slot output) {
  require(is_integer(format) && input.width > 0 && input.width <= kMostColumns &&
              output.width == kernels.rounded_floats(format, input.width),
          "rounded activations have the wrong width");
  const Needs needs = {{input}, {output}, size_t(round_up(input.width, kRotationBlock))};
  return row_op(needs, 3.0 * input.width, [=](Step& step, int row, float* scratch) {
    step.kernels.round_activations(format, step.at(input, row), input.width, scratch,
                                   step.at(output, row));
  });
}

}  // namespace dunnock
