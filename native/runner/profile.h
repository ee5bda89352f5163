// Where the time of some steps went.
#pragma once

#include <chrono>
#include <string>
#include <unordered_map>
#include <vector>

namespace dunnock {

// What one call of an op must do, however well it does it.
struct Usage {
  double bytes = 0;  // of weights and of the cache, each counted once
  double multiply_adds = 0;
};

// A stopwatch that only the runner's calling thread presses. Each lap goes to a label, so the
// labels' times add up to the time of the steps.
class Profile {
 public:
  struct Tally {
    std::string label;
    double seconds = 0;
    Usage usage;
  };

  // The label of whatever belongs to no op.
  static inline const std::string kRunner = "runner";

  void begin_step() {
    ++steps_;
    last_ = Clock::now();
  }
  int steps() const { return steps_; }

  // Labels are told apart by address, which is quicker than by text.
  void lap(const std::string& label, Usage usage = {}) {
    const Clock::time_point now = Clock::now();
    const auto [place, is_new] = tallies_.try_emplace(&label);
    Tally& tally = place->second;
    if (is_new) tally.label = label;
    tally.seconds += std::chrono::duration<double>(now - last_).count();
    tally.usage.bytes += usage.bytes;
    tally.usage.multiply_adds += usage.multiply_adds;
    last_ = now;
  }

  // Several may have the same text, if they come from different programs.
  std::vector<Tally> tallies() const {
    std::vector<Tally> all;
    for (const auto& [address, tally] : tallies_) all.push_back(tally);
    return all;
  }

 private:
  using Clock = std::chrono::steady_clock;

  int steps_ = 0;
  Clock::time_point last_;
  std::unordered_map<const std::string*, Tally> tallies_;
};

}  // namespace dunnock
