#include "runner/experts_op.h"

#include <algorithm>
#include <span>

#include "require.h"
#include "runner/linear_op.h"

namespace dunnock {

namespace {

constexpr int kBlockRows = 48;

class Experts : public BatchOp {
 public:
  Experts(std::vector<std::shared_ptr<const Matrix>> matrices, Slot choices,
          std::vector<Slot> inputs, std::optional<Slot> biases, Slot output)
      : matrices_(std::move(matrices)),
        choices_(choices),
        inputs_(std::move(inputs)),
        biases_(biases),
        output_(output),
        input_stride_(round_up(inputs_[0].width, kWidestPanel)),
        output_stride_(round_up(matrices_[0]->rows(), kWidestPanel)) {}

  Needs needs() const override {
    size_t for_product = 0;
    for (const auto& each : matrices_) for_product = std::max(for_product, each->product_scratch());
    Needs needs = {inputs_, {output_}, kBlockRows * (input_stride_ + output_stride_) + for_product};
    needs.reads.push_back(choices_);
    if (biases_) needs.reads.push_back(*biases_);
    return needs;
  }

  Usage usage(Step& step, int rows) const override {
    std::vector<bool> chosen(matrices_.size());
    for (int row = 0; row < rows; ++row) {
      for (int rank = 0; rank < choices_.width; ++rank) {
        chosen[step.index(choices_, row, rank, int(matrices_.size()))] = true;
      }
    }
    return {1.0 * std::count(chosen.begin(), chosen.end(), true) * matrices_[0]->bytes(),
            1.0 * rows * output_.width * matrices_[0]->columns()};
  }

  // Uses of one expert form blocks, which share each load of its weights.
  void run(Step& step, int rows) const override {
    std::vector<Use> uses;
    for (int row = 0; row < rows; ++row) {
      for (int rank = 0; rank < choices_.width; ++rank) {
        uses.push_back({step.index(choices_, row, rank, int(matrices_.size())), row, rank});
      }
    }
    std::sort(uses.begin(), uses.end());
    std::vector<Block> blocks;
    double work = 0;
    for (auto first = uses.begin(), end = first; first != uses.end(); first = end) {
      while (end != uses.end() && end->expert == first->expert && end - first < kBlockRows) ++end;
      blocks.emplace_back(first, end);
      work += product_work(matrices_[0]->bytes(), static_cast<int>(end - first));
    }
    const int threads = step.threads_for(work);
    const int steps = divide_up(matrices_[0]->panels(), kStreams);
    // Blocks are cut into just enough parts for the threads to finish together.
    const int parts = std::min<int>(steps, divide_up<size_t>(8 * threads, blocks.size()));
    step.pool.run(threads, static_cast<int>(blocks.size()) * parts, [&](int task, int thread) {
      const int part = task % parts;
      multiply(step, blocks[task / parts], steps * part / parts, steps * (part + 1) / parts, steps,
               step.scratch[thread].data());
    });
  }

 private:
  struct Use {
    int expert, row, rank;
    auto operator<=>(const Use&) const = default;
  };
  using Block = std::span<const Use>;

  // Panels `first` to `end` of each stream. A block's rows lie anywhere, so they pass through the
  // scratch space.
  void multiply(Step& step, Block block, int first, int end, int steps, float* scratch) const {
    const Matrix& matrix = *matrices_[block[0].expert];
    Product product = matrix.product();
    product.spacing = steps;
    product.rows = static_cast<int>(block.size());
    product.input = scratch;
    product.input_stride = input_stride_;
    product.output = scratch + kBlockRows * input_stride_;
    product.output_stride = output_stride_;
    product.scratch = reinterpret_cast<char*>(product.output + kBlockRows * output_stride_);
    if (biases_) product.addend = step.at(*biases_, 0) + block[0].expert * output_stride_;
    for (size_t i = 0; i < block.size(); ++i) {
      const Slot input = inputs_[block[i].rank];
      std::copy_n(step.at(input, block[i].row), input.width, scratch + i * input_stride_);
    }
    for (product.first_panel = first; product.first_panel < end; ++product.first_panel) {
      product.panel_count = divide_up(matrix.panels() - product.first_panel, steps);
      step.kernels.multiply(product);
    }
    const int width = step.kernels.panel_width;
    for (size_t i = 0; i < block.size(); ++i) {
      const float* source = product.output + i * output_stride_;
      float* target = step.at(output_, block[i].row) + block[i].rank * matrix.rows();
      for (int stream = 0; stream < kStreams; ++stream) {
        const int from = std::min(matrix.rows(), (stream * steps + first) * width);
        const int to = std::min(matrix.rows(), (stream * steps + end) * width);
        std::copy(source + from, source + to, target + from);
      }
    }
  }

  std::vector<std::shared_ptr<const Matrix>> matrices_;
  Slot choices_;
  std::vector<Slot> inputs_;
  std::optional<Slot> biases_;
  Slot output_;
  size_t input_stride_, output_stride_;  // in the scratch space
};

}  // namespace

std::unique_ptr<BatchOp> make_experts(const Kernels& kernels,
                                      std::vector<std::shared_ptr<const Matrix>> matrices,
                                      Slot choices, std::vector<Slot> inputs,
                                      std::optional<Slot> biases, Slot output) {
  require(!matrices.empty() && matrices[0], "there must be experts");
  const Matrix& first = *matrices[0];
  for (const auto& matrix : matrices) {
    require(matrix && &matrix->kernels() == &kernels && matrix->format() == first.format() &&
                matrix->rows() == first.rows() && matrix->columns() == first.columns() &&
                !matrix->kept().values,
            "experts must be alike, packed for these kernels, and keep no columns");
  }
  require(!inputs.empty() && inputs.size() == size_t(choices.width), "each choice needs an input");
  for (Slot input : inputs) {
    require(input.width == first.input_width(), "an expert's input does not fit its matrix");
  }
  const size_t bias_width = matrices.size() * round_up(first.rows(), kWidestPanel);
  require(!biases || (biases->space == kConstants && size_t(biases->width) == bias_width),
          "experts' biases are constants that cover whole panels");
  require(output.width == 1LL * choices.width * first.rows(), "each choice needs an output");
  return std::make_unique<Experts>(std::move(matrices), choices, std::move(inputs), biases, output);
}

}  // namespace dunnock
