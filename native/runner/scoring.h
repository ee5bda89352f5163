// How an attention weighs its keys, where that is more than a softmax of scaled products.
#pragma once

#include <limits>
#include <vector>

#include "runner/formula.h"
#include "runner/step.h"

namespace dunnock {

// Constants [heads, queries, keys], by both positions. If `queries` is 0 they are [heads, keys], by
// distance, and the last holds for all greater ones. One head may stand for all.
struct ScoreTable {
  Slot slot;
  int heads, queries, keys;
};

// The formula's inputs are the scaled product, the query's terms, the key's terms, and an entry
// of each table.
class Scoring {
 public:
  static constexpr float kNoSink = -std::numeric_limits<float>::infinity();

  Scoring(const std::vector<Instruction>& program, int terms, std::vector<ScoreTable> tables,
          bool softmax, std::vector<float> sinks);

  int terms() const { return terms_; }
  bool softmax() const { return softmax_; }
  int sinks() const { return static_cast<int>(sinks_.size()); }
  float sink(int head) const { return sinks_.empty() ? kNoSink : sinks_[head]; }
  const std::vector<ScoreTable>& tables() const { return tables_; }
  size_t scratch_floats() const { return formula_.scratch_floats(); }

  // Throws unless the tables reach this row, and it sees nothing later than itself.
  void check(const Row& row) const;
  // `scores` are the query's, for keys `begin` to `end`.
  void apply(const Step& step, const Attention& work, const Query& query, int head, int begin,
             int end, float* scores, float* scratch) const;

 private:
  Formula formula_;
  int terms_;
  std::vector<ScoreTable> tables_;
  bool softmax_;
  std::vector<float> sinks_;  // [heads], or empty
};

}  // namespace dunnock
