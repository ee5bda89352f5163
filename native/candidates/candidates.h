// The tokens still in the running at one step, and the passes over them that are too slow in
// NumPy. Which passes to apply, and with what settings, is decided in Python.
//
// Dividing by a temperature rounds nothing and costs no pass: logits are stored undivided, and
// every method speaks of the quotients. A token's gap is how far its logit lies below the best.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/kernels.h"

namespace dunnock {

// What a step's noise depends on, besides its purpose and the token.
struct NoiseKey {
  uint64_t seed, sample, step;
};

// From [0, 1), and independent of the draw with the same key.
double coin(NoiseKey key);

class Candidates {
 public:
  struct Ranked {
    int token;
    double gap;
  };
  struct Totals {
    double least_surprise;  // -ln p of the best token, so any token's -ln p is this plus its gap
    double entropy;
  };

  // Every step starts at this temperature.
  Candidates(const Kernels& kernels, double temperature);

  // Starts from the whole vocabulary. `logits` are borrowed until the next call. False if any is
  // NaN or +infinity, or if all are -infinity.
  bool reset(std::span<const float> logits);

  // Changes. A removed token stays removed, and any other stays finite. Ids that lie outside the
  // vocabulary are passed over.

  void divide(double temperature);
  // New logits for the whole vocabulary, taken as they are. Returns the largest, or NaN if any is.
  float replace(std::span<const float> logits);
  void add(std::span<const int> tokens, std::span<const double> amounts);
  // Multiplies the tokens' positive logits by one factor, and their negative ones by the other.
  void scale(std::span<const int> tokens, double positive, double negative);
  // Each gap g becomes square * g^2 + cube * g^3.
  void bend(double square, double cube);

  // Removals. All but `restrict` leave a token.

  // Keeps token t if bit t % 32 of word t / 32 is set. False if nothing is left.
  bool restrict(std::span<const int32_t> words);
  // Does nothing if no token would be left.
  void remove(std::span<const int> tokens);
  // Keeps the best `count`, best first and the lower id first among equals. -infinity never stays.
  void keep_best(int count);
  // The same tokens in any order, which spares a sort if they are many.
  void keep_count(int count);
  // Keeps the fewest of the best whose probability reaches `mass`.
  void keep_mass(double mass);
  // Likewise of those whose gap is nearest to the mean gap, with any that tie with the last.
  void keep_typical(double mass);
  // Keeps gaps up to this one, or up to 0 if it is negative.
  void keep_within(double gap);

  // Measures.

  int count() const;
  int count_within(double gap) const;
  std::vector<Ranked> best(int count);  // as `keep_best` would leave them
  Totals totals() const;
  double deviation() const;                      // of the population of finite logits
  double gap(int token) const;                   // infinity if it is removed
  void write_gaps(std::span<float> gaps) const;  // one for each of `size`
  void write_row(std::span<float> row) const;
  // By the logits given to `reset`, whatever has happened since.
  double logprob(int token) const;
  // The present logit, undivided, less the log total of those given to `reset`.
  double score(int token) const;

  // Draws with probability softmax(logits), by the Gumbel-max trick. A token's noise depends only
  // on the key and its id, so neither order nor the losers matter. Returns -1 if no candidate is
  // left.
  int draw(NoiseKey key) const;

  int size() const { return static_cast<int>(logits_.size()); }  // may count removed tokens
  int id(int index) const { return whole_ ? index : ids_[index]; }

 private:
  // How far a token lies from where a selection starts, and what it adds to that selection.
  struct Member {
    float distance, weight;
    uint64_t rank;
  };
  struct Moments {
    double total, mean_gap;  // of e^-gap, and weighted by it
  };

  float top() const;
  float stored(int token) const;
  float bar_for(double gap) const;
  Moments moments() const;
  void rank_best(int count);
  Member last_member(float centre, bool by_mass, double wanted) const;
  void keep_from(uint64_t rank);
  template <class Keeps>
  void keep_if(float bar, Keeps keeps);
  float* own(int count);
  float* own_whole_row();
  template <class Change>
  void change(std::span<const int> tokens, Change changed);

  const Kernels& kernels_;
  double first_temperature_, temperature_;
  std::span<const float> original_, logits_;
  double log_total_ = 0;
  bool whole_ = true;    // every token in order, so `ids_` is not used
  bool sorted_ = false;  // as `keep_best` leaves them
  // These two only grow, and `logits_` says how much of them is in use.
  std::vector<int> ids_;
  std::vector<float> own_logits_;
  std::vector<uint64_t> ranks_;  // scratch
};

}  // namespace dunnock
