#include "runner/rescore_op.h"

#include <algorithm>

#include "candidates/selection.h"
#include "require.h"
#include "runner/linear_op.h"

namespace dunnock {

namespace {

class Rescore : public BatchOp {
 public:
  Rescore(std::shared_ptr<const Table> exact, int count, Slot input, std::optional<Slot> bias,
          Slot logits)
      : exact_(std::move(exact)), count_(count), input_(input), bias_(bias), logits_(logits) {}

  Needs needs() const override {
    const size_t scratch = 4 * size_t(count_) + logits_.width + selection_scratch(logits_.width);
    Needs needs = {{input_, logits_}, {logits_}, scratch};
    if (bias_) needs.reads.push_back(*bias_);
    return needs;
  }

  // What masks add is not counted.
  Usage usage(Step&, int rows) const override {
    return {1.0 * rows * count_ * exact_->row_bytes(), 1.0 * rows * count_ * exact_->columns()};
  }

  void run(Step& step, int rows) const override {
    const int threads =
        step.threads_for(rows * (product_work(count_ * exact_->row_bytes(), 1) + logits_.width));
    if (rows > 1) {
      return step.pool.run(threads, rows, [&](int row, int thread) {
        rescore(step, row, chosen(step, row, step.scratch[thread].data()));
      });
    }
    // Reading the weights takes longer than choosing them, so that much is shared.
    const std::span<const int> tokens = chosen(step, 0, step.scratch[0].data());
    step.pool.run(threads, threads, [&](int part, int) {
      const size_t first = tokens.size() * part / threads;
      rescore(step, 0, tokens.subspan(first, tokens.size() * (part + 1) / threads - first));
    });
  }

 private:
  // In order, and each once.
  std::span<const int> chosen(Step& step, int row, float* scratch) const {
    const std::span<const float> logits = {step.at(logits_, row), size_t(logits_.width)};
    int *best = reinterpret_cast<int*>(scratch), *allowed = best + count_;
    int* both = allowed + count_;
    float *masked = scratch + 4 * count_, *rest = masked + logits.size();
    int* best_end = write_best(logits, rest, best);
    if (size_t(row) >= step.masks.size() || !step.masks[row]) return {best, best_end};
    copy_allowed(logits, *step.masks[row], masked);
    int* allowed_end = write_best({masked, logits.size()}, rest, allowed);
    return {both, std::set_union(best, best_end, allowed, allowed_end, both)};
  }

  int* write_best(std::span<const float> logits, float* scratch, int* tokens) const {
    const std::span<const int> best = find_best(logits, count_, scratch);
    if (best.size() <= size_t(count_)) return std::copy(best.begin(), best.end(), tokens);
    const float last = logits[std::ranges::min(best, {}, [&](int i) { return logits[i]; })];
    auto ties = count_ - std::ranges::count_if(best, [&](int i) { return logits[i] > last; });
    for (const int token : best) {
      if (logits[token] > last || ties-- > 0) *tokens++ = token;
    }
    return tokens;
  }

  void rescore(Step& step, int row, std::span<const int> tokens) const {
    constexpr size_t kAhead = 4;  // rows on their way from memory; they lie too far apart to guess
    const Table& exact = *exact_;
    const float *input = step.at(input_, row), *bias = bias_ ? step.at(*bias_, row) : nullptr;
    float* logits = step.at(logits_, row);
    for (size_t i = 0, fetched = 0; i < tokens.size(); ++i) {
      for (; fetched < std::min(tokens.size(), i + kAhead); ++fetched) {
        prefetch_bytes(exact.row(tokens[fetched]), exact.row_bytes());
      }
      const int token = tokens[i];
      const float product =
          step.kernels.dot_row(exact.format(), exact.row(token), input, exact.columns());
      logits[token] = bias ? product + bias[token] : product;
    }
  }

  std::shared_ptr<const Table> exact_;
  int count_;
  Slot input_;
  std::optional<Slot> bias_;
  Slot logits_;
};

}  // namespace

std::unique_ptr<BatchOp> make_rescore(std::shared_ptr<const Table> exact, int count, Slot input,
                                      std::optional<Slot> bias, Slot logits) {
  require(exact && count > 0 && input.width == exact->columns() && logits.width == exact->rows() &&
              (!bias || bias->width >= logits.width),
          "a second pass needs a count, and an input, a bias and logits that fit its weights");
  return std::make_unique<Rescore>(std::move(exact), std::min(count, logits.width), input, bias,
                                   logits);
}

}  // namespace dunnock
