// One call of the runner: the rows that it covers, and where their values live.
#pragma once

#include <atomic>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <vector>

#include "cache.h"
#include "kernels/kernels.h"
#include "memory.h"
#include "pool.h"
#include "runner/profile.h"

namespace dunnock {

// What the turns of a program do to one sequence.
struct Noise {
  uint64_t key;
  std::vector<float> doses;  // for each site, the largest angle
};

// Consecutive tokens of one sequence, as the engine describes them.
struct Span {
  std::vector<int32_t> tokens;
  int start;               // the position of the first
  std::vector<int> pages;  // of the whole sequence
  int wanted;              // how many of the last rows give outputs
  int two_way;             // positions below this all see each other
  int slot;                // of the sequence's state, if the program has any
  const Noise* noise = nullptr;
  std::span<const float> given = {};  // for each token, the floats that the program is to be given
};

// What a constraint allows in one row: bit t % 32 of word t / 32 stands for token t.
using Mask = std::optional<std::span<const uint32_t>>;

struct Row {
  int32_t token, position;
  int visible;         // keys seen
  char* const* pages;  // the same pointer for every row of a span
  const Noise* noise;  // or null
  const float* given;
};

// A span as a scan sees it: its state, and where its rows lie.
struct Strand {
  float* slot;
  bool fresh;  // it starts at position 0
  int length, unwanted, first_unwanted, first_wanted;

  int row(int index) const {
    return index < unwanted ? first_unwanted + index : first_wanted + index - unwanted;
  }
};

// The rows of a step, the wanted ones first. An op that feeds no cache then simply stops early.
class Rows {
 public:
  Rows(const std::vector<Span>& spans, Cache& cache);
  // For a scan's body: rows that are all wanted, and stand for no token.
  explicit Rows(int count) : rows_(count), wanted_(count) {}

  const Row& operator[](int index) const { return rows_[index]; }
  int count(bool wanted_only) const { return wanted_only ? wanted_ : int(rows_.size()); }
  int most_visible() const { return most_visible_; }
  // Longest first, and none unless the cache has state.
  const std::vector<Strand>& strands() const { return strands_; }
  void keep_first(int count) { rows_.resize(wanted_ = count); }

 private:
  std::vector<char*> pages_;
  std::vector<Row> rows_;
  std::vector<Strand> strands_;
  int wanted_ = 0, most_visible_ = 0;
};

// A run of floats within each row of one space.
struct Slot {
  int space, offset, width;
};

// Spaces: every row has a frame of working values; all rows share the constants; each further
// space is an output, and has only the wanted rows, or in a scan's body is a port.
constexpr int kFrame = 0, kConstants = 1, kFirstOutput = 2;

struct Space {
  float* data;
  size_t stride;
  float* const* rows = nullptr;  // a port's, which lie anywhere
};

struct Step {
  const Kernels& kernels;
  Pool& pool;
  const Rows& rows;
  std::vector<Space> spaces;
  const std::vector<Workspace>& scratch;  // one per thread
  Workspace& body_frames;                 // for the scan in hand
  Workspace& partials;                    // for an attention whose keys are divided among threads
  std::span<const Mask> masks = {};       // one for each wanted row, or none at all
  Profile* profile = nullptr;
  // Tasks cannot throw, so an index out of range is reported here.
  std::atomic<bool> index_out_of_range{false};

  size_t stride(Slot slot) const { return spaces[slot.space].stride; }
  float* at(Slot slot, int row) const {
    const Space& space = spaces[slot.space];
    return (space.rows ? space.rows[row] : space.data + row * space.stride) + slot.offset;
  }

  int32_t integer(Slot slot, int row, int column = 0) const {
    int32_t value;
    std::memcpy(&value, at(slot, row) + column, sizeof value);
    return value;
  }

  // An integer that must lie below `limit`. One that does not becomes 0, and spoils the step.
  int index(Slot slot, int row, int column, int limit) {
    const int32_t value = integer(slot, row, column);
    if (value >= 0 && value < limit) return value;
    index_out_of_range = true;
    return 0;
  }

  // How many threads repay the cost of sharing out this many multiply-adds, or their like.
  int threads_for(double work) const;
};

}  // namespace dunnock
