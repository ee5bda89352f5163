#include "runner/scoring.h"

#include <algorithm>

#include "require.h"

namespace dunnock {

namespace {

size_t input_count(int terms, size_t tables) {
  require(terms >= 0, "a count of terms cannot be negative");
  return 1 + 2 * size_t(terms) + tables;
}

// One element of the float32 keys at positions `start` to `start + count`.
void read_term(const Attention& work, int element, int start, int count, float* target) {
  for (int position = start, end = start + count, run; position < end; position += run) {
    const int slot = position % kPagePositions;
    run = std::min(kPagePositions - slot, end - position);
    const char* keys = work.pages[position / kPagePositions] + work.head.key_offset;
    target =
        std::copy_n(reinterpret_cast<const float*>(keys) + size_t(element) * kPagePositions + slot,
                    run, target);
  }
}

// The entries for `count` distances that fall from `first`.
void read_distances(const float* entries, int size, int first, int count, float* target) {
  const int beyond = std::clamp(first - (size - 1), 0, count);
  std::fill_n(target, beyond, +entries[size - 1]);
  for (int i = beyond; i < count; ++i) target[i] = entries[first - i];
}

}  // namespace

Scoring::Scoring(const std::vector<Instruction>& program, int terms, std::vector<ScoreTable> tables,
                 bool softmax, std::vector<float> sinks)
    : formula_(input_count(terms, tables.size()), program),
      terms_(terms),
      tables_(std::move(tables)),
      softmax_(softmax),
      sinks_(std::move(sinks)) {
  for (const auto& [slot, heads, queries, keys] : tables_) {
    require(slot.space == kConstants && heads > 0 && queries >= 0 && keys > 0 &&
                slot.width == 1.0 * heads * std::max(queries, 1) * keys,
            "a table of scores is a constant of its own shape");
  }
}

void Scoring::check(const Row& row) const {
  require(row.visible == row.position + 1, "this plan cannot take a two-way prompt");
  for (const ScoreTable& table : tables_) {
    require(table.queries == 0 || row.position < std::min(table.queries, table.keys),
            "a position lies outside its table of scores");
  }
}

void Scoring::apply(const Step& step, const Attention& work, const Query& query, int head,
                    int begin, int end, float* scores, float* scratch) const {
  const int position = query.end - 1, first_term = work.head.key_size - terms_;
  Formula::Values values;
  for (int start = begin; start < end; start += Formula::kChunk) {
    const int count = std::min(Formula::kChunk, end - start);
    float* chunk = scores + (start - begin);
    int next = 0;
    const auto next_buffer = [&] {
      float* buffer = Formula::buffer(scratch, next);
      values[next++] = buffer;
      return buffer;
    };
    values[next++] = chunk;
    for (int term = 0; term < terms_; ++term) {
      std::fill_n(next_buffer(), count, +query.input[first_term + term]);
    }
    for (int term = 0; term < terms_; ++term) {
      read_term(work, first_term + term, start, count, next_buffer());
    }
    for (const auto& [slot, heads, queries, keys] : tables_) {
      const float* entries = step.at(slot, 0) + (heads > 1 ? head * (slot.width / heads) : 0);
      if (queries > 0) {
        values[next++] = entries + position * keys + start;
      } else {
        read_distances(entries, keys, position - start, count, next_buffer());
      }
    }
    formula_.run(step.kernels, values, scratch, chunk, count);
  }
}

}  // namespace dunnock
