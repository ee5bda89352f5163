#include "runner/formula.h"

#include "require.h"

namespace dunnock {

// A result takes the buffer of one that is no longer needed, which keeps long programs in L1.
Formula::Formula(size_t inputs, const std::vector<Instruction>& program)
    : inputs_(static_cast<int>(inputs)), buffers_(inputs_) {
  require(!program.empty() && inputs + program.size() <= kMostValues,
          "a map needs between 1 and 128 inputs and instructions");
  const int length = static_cast<int>(program.size());
  std::vector<int> last_reader(inputs_ + length, -1);
  for (int i = 0; i < length; ++i) {
    for (int argument : program[i].arguments) {
      require(argument >= 0 && argument < inputs_ + i,
              "an instruction reads a value that does not exist yet");
      last_reader[argument] = i;
    }
  }
  std::vector<int> spare;
  for (int i = 0; i < length; ++i) {
    for (int earlier = 0; earlier < i; ++earlier) {
      if (last_reader[inputs_ + earlier] == i) spare.push_back(steps_[earlier].buffer);
    }
    if (spare.empty()) spare.push_back(buffers_++);
    steps_.push_back({program[i], spare.back()});
    spare.pop_back();
  }
}

}  // namespace dunnock
