#include "runner/attention_op.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "require.h"

namespace dunnock {

namespace {

std::vector<HeadLayout> heads_of(const Layout& layout, int channel) {
  std::vector<HeadLayout> heads;
  for (int head = 0; head < layout.channel(channel).heads; ++head) {
    heads.push_back(layout.head(channel, head));
  }
  return heads;
}

class Remember : public RowOp {
 public:
  Remember(std::vector<HeadLayout> heads, Slot keys, Slot values)
      : heads_(std::move(heads)), keys_(keys), values_(values) {}

  Needs needs() const override { return {{keys_, values_}, {}}; }
  // Every element of a key goes to a cache line of its own.
  double work() const override { return 32.0 * keys_.width; }

  void run(Step& step, int row, float*) const override {
    const int position = step.rows[row].position;
    char* page = step.rows[row].pages[position / kPagePositions];
    const float *key = step.at(keys_, row), *value = step.at(values_, row);
    for (const HeadLayout& head : heads_) {
      step.kernels.remember(head, key, value, page, position % kPagePositions);
      key += head.key_size;
      value += head.value_size;
    }
  }

 private:
  std::vector<HeadLayout> heads_;
  Slot keys_, values_;
};

// A batch op, as a row may read what another row of the same step has stored.
class Shift : public BatchOp {
 public:
  Shift(HeadLayout head, int distance, Slot initial, Slot output)
      : head_(head), distance_(distance), initial_(initial), output_(output) {}

  Needs needs() const override { return {{initial_}, {output_}}; }

  void run(Step& step, int rows) const override {
    for (int row = 0; row < rows; ++row) {
      const int position = step.rows[row].position - distance_;
      if (position < 0) {
        std::memmove(step.at(output_, row), step.at(initial_, row), output_.width * sizeof(float));
      } else {
        step.kernels.recall(head_, step.rows[row].pages[position / kPagePositions],
                            position % kPagePositions, step.at(output_, row));
      }
    }
  }

 private:
  HeadLayout head_;
  int distance_;
  Slot initial_, output_;
};

class Attend : public BatchOp {
 public:
  Attend(std::vector<HeadLayout> heads, int group, Slot queries, float scale, int window,
         std::optional<Scoring> scoring, Slot output)
      : heads_(std::move(heads)),
        group_(group),
        queries_(queries),
        scale_(scale),
        window_(window),
        output_(output),
        scoring_(std::move(scoring)) {}

  Needs needs() const override {
    Needs needs = {{queries_},
                   {output_},
                   own_scratch() + segment_floats(),
                   divide_up<size_t>(segment_floats(), kSegment)};
    if (scoring_) {
      for (const ScoreTable& table : scoring_->tables()) needs.reads.push_back(table.slot);
    }
    return needs;
  }

  Usage usage(Step& step, int rows) const override {
    double seen = 0, distinct = 0;  // keys; the rows of a span share theirs
    for (int row = 0; row < rows; ++row) {
      const Row& own = step.rows[row];
      const bool follows = row > 0 && step.rows[row - 1].pages == own.pages;
      seen += own.visible - first_seen(own);
      distinct += own.visible - (follows ? step.rows[row - 1].visible : first_seen(own));
    }
    const double width = queries_.width + output_.width;
    return {distinct * width / group_ * (heads_[0].halves ? 2 : 4), seen * width};
  }

  void run(Step& step, int rows) const override {
    double keys = 0;
    for (int row = 0; row < rows; ++row) {
      if (scoring_) scoring_->check(step.rows[row]);
      keys += step.rows[row].visible - first_seen(step.rows[row]);
    }
    // Float products cost twice what `threads_for` counts in.
    const int threads = step.threads_for(2 * keys * (queries_.width + output_.width));
    if (threads == 1 && rows == 1 && group_ <= kMostQueries) {
      for (int head = 0; head < int(heads_.size()); ++head) run_whole(step, {head, 0, group_}, 0);
      return;
    }
    const int segments = std::max(1, static_cast<int>(keys / rows / kSegment + 0.75));
    const std::vector<Task> tasks = divide(step.rows, rows, divide_up(threads, segments));
    const int count = static_cast<int>(tasks.size());
    // Few tasks would leave threads idle, unless they are cut into pieces that share out evenly.
    const int pieces =
        count < 4 * threads ? std::min(segments, threads / std::gcd(count, threads)) : 1;
    if (pieces > 1) return run_in_pieces(step, tasks, pieces, threads);
    step.pool.run(threads, count,
                  [&](int task, int thread) { run_whole(step, tasks[task], thread); });
  }

 private:
  // Queries of one sequence that read one key/value head, numbered row * group + member.
  struct Task {
    int head;
    int64_t first, end;
  };

  int first_seen(const Row& row) const {
    return window_ > 0 ? std::max(0, row.position + 1 - window_) : 0;
  }

  // A thread's scratch space is the kernel's, then the scoring's, and then a task's partials.
  size_t kernel_scratch() const { return attention_scratch_floats(heads_[0].key_size); }
  size_t own_scratch() const {
    return kernel_scratch() + (scoring_ ? scoring_->scratch_floats() : 0);
  }
  size_t segment_floats() const { return kMostQueries * partial_floats(heads_[0].value_size); }

  // Queries that share a task share each load of the cache, so tasks are as large as they can be
  // while there are still `least` of them.
  std::vector<Task> divide(const Rows& rows, int count, int least) const {
    const int heads = static_cast<int>(heads_.size());
    const int64_t fair_share = divide_up<int64_t>(int64_t{count} * group_ * heads, least);
    const int64_t size = std::min<int64_t>(kMostQueries, fair_share);
    std::vector<Task> tasks;
    for (int first = 0, end; first < count; first = end) {
      for (end = first + 1; end < count && rows[end].pages == rows[first].pages;) ++end;
      const int64_t last_query = int64_t{end} * group_;
      for (int head = 0; head < heads; ++head) {
        for (int64_t query = int64_t{first} * group_; query < last_query; query += size) {
          tasks.push_back({head, query, std::min(query + size, last_query)});
        }
      }
    }
    return tasks;
  }

  Attention describe(const Step& step, const Task& task, float* partials) const {
    Attention work;
    work.head = heads_[task.head];
    work.scale = scale_;
    work.softmax = !scoring_ || scoring_->softmax();
    work.rescoring = nullptr;
    work.partials = partials;
    work.begin = kLargestSize;
    work.end = work.count = 0;
    int row = static_cast<int>(task.first / group_), member = static_cast<int>(task.first % group_);
    work.pages = step.rows[row].pages;
    while (work.count < task.end - task.first) {
      const int head = task.head * group_ + member;
      const Query& query = work.queries[work.count++] = {
          step.at(queries_, row) + head * work.head.key_size,
          step.at(output_, row) + head * work.head.value_size, first_seen(step.rows[row]),
          step.rows[row].visible, scoring_ ? scoring_->sink(head) : Scoring::kNoSink};
      work.begin = std::min(work.begin, query.begin);
      work.end = std::max(work.end, query.end);
      if (++member == group_) member = 0, ++row;
    }
    return work;
  }

  void run_whole(Step& step, const Task& task, int thread) const {
    float* scratch = step.scratch[thread].data();
    const Attention work = describe(step, task, scratch + own_scratch());
    attend(step, task, work, work.begin, work.end, scratch);
    step.kernels.conclude(work);
  }

  void run_in_pieces(Step& step, const std::vector<Task>& tasks, int pieces, int threads) const {
    const size_t room = segment_floats() * divide_up(step.rows.most_visible(), kSegment);
    float* partials = step.partials.reserve(tasks.size() * room);
    const auto work_of = [&](size_t task) {
      return describe(step, tasks[task], partials + task * room);
    };
    step.pool.run(threads, int(tasks.size()) * pieces, [&](int index, int thread) {
      const int task = index / pieces, piece = index % pieces;
      const Attention work = work_of(task);
      const auto start_of = [&](int each) {
        if (each == 0 || each == pieces) return each == 0 ? work.begin : work.end;
        const int even = work.begin + int(1LL * (work.end - work.begin) * each / pieces);
        return std::clamp((even + kSegment / 2) / kSegment * kSegment, work.begin, work.end);
      };
      const int begin = start_of(piece), end = start_of(piece + 1);
      if (begin < end) attend(step, tasks[task], work, begin, end, step.scratch[thread].data());
    });
    for (size_t task = 0; task < tasks.size(); ++task) step.kernels.conclude(work_of(task));
  }

  void attend(Step& step, const Task& task, const Attention& work, int begin, int end,
              float* scratch) const {
    if (!scoring_) return step.kernels.attend(work, begin, end, scratch);
    const auto rescore = [&](int query, int first_key, int end_key, float* scores) {
      const int head = task.head * group_ + static_cast<int>((task.first + query) % group_);
      scoring_->apply(step, work, work.queries[query], head, first_key, end_key, scores,
                      scratch + kernel_scratch());
    };
    const auto call = [](const void* context, int query, int first_key, int end_key,
                         float* scores) {
      (*static_cast<decltype(&rescore)>(context))(query, first_key, end_key, scores);
    };
    const Rescoring rescoring = {scoring_->terms(), call, &rescore};
    Attention rescored = work;
    rescored.rescoring = &rescoring;
    step.kernels.attend(rescored, begin, end, scratch);
  }

  std::vector<HeadLayout> heads_;
  int group_;  // query heads per key/value head
  Slot queries_;
  float scale_;
  int window_;
  Slot output_;
  std::optional<Scoring> scoring_;
};

}  // namespace

std::unique_ptr<RowOp> make_remember(const Layout& layout, int channel, std::optional<Slot> keys,
                                     Slot values) {
  const Channel& shape = layout.channel(channel);
  require((keys ? keys->width : 0) == shape.heads * shape.key_size &&
              values.width == shape.heads * shape.value_size,
          "keys and values do not fit their cache channel");
  return std::make_unique<Remember>(heads_of(layout, channel), keys.value_or(values), values);
}

std::unique_ptr<BatchOp> make_shift(const Layout& layout, int channel, int distance, Slot initial,
                                    Slot output) {
  const Channel& shape = layout.channel(channel);
  require(distance > 0 && shape.heads == 1 && initial.width == shape.value_size &&
              output.width == shape.value_size,
          "a shift looks back, in a channel of one head as wide as its output");
  return std::make_unique<Shift>(layout.head(channel, 0), distance, initial, output);
}

std::unique_ptr<BatchOp> make_attention(const Layout& layout, int channel, Slot queries,
                                        float scale, int window, std::optional<Scoring> scoring,
                                        Slot output) {
  const Channel& shape = layout.channel(channel);
  require(shape.key_size > 0, "attention needs a channel with keys");
  const int group = queries.width / (shape.heads * shape.key_size);
  require(group > 0 && queries.width == group * shape.heads * shape.key_size &&
              output.width == 1LL * group * shape.heads * shape.value_size,
          "queries and their output do not fit the cache channel");
  require(window >= 0, "a window cannot be negative");
  if (scoring) {
    require(scoring->terms() <= (shape.halves ? 0 : shape.key_size),
            "terms lie within float32 keys");
    require(scoring->sinks() == 0 || scoring->sinks() == group * shape.heads,
            "there is a sink for each head, or none");
    for (const ScoreTable& table : scoring->tables()) {
      require(table.heads == 1 || table.heads == group * shape.heads,
              "a table of scores is for one head or for each");
    }
  }
  return std::make_unique<Attend>(heads_of(layout, channel), group, queries, scale, window,
                                  std::move(scoring), output);
}

}  // namespace dunnock
