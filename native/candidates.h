// The tokens still in the running at one step, and the passes over them that are too slow in
// NumPy. Which passes to apply, and with what settings, is decided in Python.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/kernels.h"

namespace dunnock {

// What a draw's noise depends on, besides the token.
struct NoiseKey {
  uint64_t seed, sample, step;
};

class Candidates {
 public:
  Candidates(const Kernels& kernels, double temperature);

  // Starts from the whole vocabulary. `logits` are borrowed until the next call. False if any is
  // NaN or +infinity, or if all are -infinity.
  bool reset(std::span<const float> logits);
  // New logits for the present candidates.
  void replace(std::span<const float> logits);
  // Keeps the best `count`, best first and the lower id first among equals. -infinity never stays.
  void keep_best(int count);
  // Draws with probability softmax(logits / temperature), by the Gumbel-max trick. A token's noise
  // depends only on the key and its id, so neither order nor the losers matter. Returns -1 if no
  // candidate is left.
  int draw(NoiseKey key) const;

  // By the logits given to `reset`, whatever has happened since.
  double logprob(int token) const;

  double temperature() const { return temperature_; }
  std::span<const float> logits() const { return logits_; }
  int id(size_t index) const { return whole_ ? static_cast<int>(index) : ids_[index]; }

 private:
  const Kernels& kernels_;
  double temperature_;
  std::span<const float> original_, logits_;
  double log_total_ = 0;
  bool whole_ = true;    // every token in order, so `ids_` is not used
  bool sorted_ = false;  // as `keep_best` leaves them
  std::vector<int> ids_;
  std::vector<float> own_logits_;
  std::vector<uint64_t> ranks_;
};

}  // namespace dunnock
