#include "runner/linear_op.h"

#include <algorithm>

#include "require.h"

namespace dunnock {

namespace {

// Rows are taken in blocks whose inputs stay in the second-level cache while the weights pass.
constexpr int kBlockBytes = 192 << 10;
constexpr int kBlockUnit = 12;  // a whole number of tiles, of four rows or of six
constexpr int kLeastBlockRows = 4 * kBlockUnit;

class Linear : public BatchOp {
 public:
  Linear(std::shared_ptr<const Matrix> matrix, Slot input, std::optional<Slot> kept_input,
         std::optional<Slot> bias, Slot output)
      : matrix_(std::move(matrix)),
        product_(matrix_->product()),
        panels_(matrix_->panels()),
        input_(input),
        kept_input_(kept_input),
        bias_(bias),
        output_(output) {}

  Needs needs() const override {
    Needs needs = {{input_}, {output_}, matrix_->product_scratch()};
    if (kept_input_) needs.reads.push_back(*kept_input_);
    if (bias_) needs.reads.push_back(*bias_);
    return needs;
  }

  Usage usage(Step&, int rows) const override {
    const size_t kept_bytes = kept_input_ ? matrix_->kept().values->bytes() : 0;
    return {1.0 * matrix_->bytes() + kept_bytes, 1.0 * rows * matrix_->rows() * matrix_->columns()};
  }

  Forecast forecast() const override {
    return {reinterpret_cast<uintptr_t>(product_.panels), product_.panel_bytes, panels_};
  }

  // A task takes the next panel of each of its owner's streams, for one block of rows.
  void run(Step& step, int rows) const override {
    const double work = product_work(panels_ * product_.panel_bytes, rows);
    const int threads = std::min(panels_, step.threads_for(work));
    if (threads == 1 && rows <= kLeastBlockRows) {
      // A tiny matrix takes no longer to multiply than the divisions below do.
      return multiply(step, 0, panels_, divide_up(panels_, kStreams), kEveryStep, 0, rows, 0);
    }
    const int steps = PanelShare(panels_, 0, threads).spacing;
    const int block_rows = rows_per_block(rows);
    const int tasks_per_thread = steps * divide_up(rows, block_rows);
    step.pool.run(threads, threads * tasks_per_thread, [&](int task, int thread) {
      const PanelShare share(panels_, task / tasks_per_thread, threads);
      const int own_task = task % tasks_per_thread, first_row = own_task / steps * block_rows;
      multiply(step, share.first + own_task % steps, share.end, steps, 1, first_row,
               std::min(block_rows, rows - first_row), thread);
    });
  }

 private:
  static constexpr int kEveryStep = kLargestSize;

  // Up to `count` steps of the streams that start at `first`, `spacing` panels apart.
  void multiply(Step& step, int first, int end, int spacing, int count, int first_row, int rows,
                int thread) const {
    const auto with = [&](Product product, Slot input, const std::optional<Slot>& addend) {
      product.spacing = spacing;
      product.rows = rows;
      if (product.compact) product.scratch = reinterpret_cast<char*>(step.scratch[thread].data());
      product.input = step.at(input, first_row);
      product.input_stride = step.stride(input);
      product.output = step.at(output_, first_row);
      product.output_stride = step.stride(output_);
      if (addend) {
        product.addend = step.at(*addend, first_row);
        product.addend_stride = step.stride(*addend);
      }
      const int stop = std::min(end, first + std::min(count, spacing));
      for (product.first_panel = first; product.first_panel < stop; ++product.first_panel) {
        product.panel_count = kStreams;
        while (product.first_panel + (product.panel_count - 1) * spacing >= end)
          --product.panel_count;
        step.kernels.multiply(product);
      }
    };
    // The long product goes first, as its arithmetic hides the wait for the output's cache lines.
    with(product_, input_, bias_);
    if (kept_input_) with(matrix_->kept().values->product(), *kept_input_, output_);
  }

  int rows_per_block(int rows) const {
    const int most = std::max<int>(kLeastBlockRows, kBlockBytes / sizeof(float) / input_.width);
    return rows <= most ? rows : round_up(divide_up(rows, divide_up(rows, most)), kBlockUnit);
  }

  std::shared_ptr<const Matrix> matrix_;
  Product product_;  // copied from the matrix, which would be one more cache miss
  int panels_;
  Slot input_;
  std::optional<Slot> kept_input_, bias_;
  Slot output_;
};

}  // namespace

std::unique_ptr<BatchOp> make_linear(const Kernels& kernels, std::shared_ptr<const Matrix> matrix,
                                     Slot input, std::optional<Slot> kept_input,
                                     std::optional<Slot> bias, Slot output) {
  require(matrix && &matrix->kernels() == &kernels, "the matrix was packed for other kernels");
  const int padded_rows = round_up(matrix->rows(), kWidestPanel);
  require(input.width == matrix->input_width(), "a linear's input does not fit its matrix");
  require(kept_input
              ? kept_input->width > 0 && size_t(kept_input->width) == matrix->kept().columns.size()
              : matrix->kept().columns.empty(),
          "a linear's kept input does not fit its matrix");
  require(output.width == padded_rows && (!bias || bias->width == padded_rows),
          "a linear's output and bias must cover whole panels");
  return std::make_unique<Linear>(std::move(matrix), input, kept_input, bias, output);
}

}  // namespace dunnock
