// Where the end of a growing text has occurred before, and what came next. DRY and the n-gram ban
// ask this. A step makes two vector passes over the window, however much the text repeats.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "require.h"

namespace dunnock {

class Repeats {
 public:
  struct Follower {
    int token;
    int length;  // of the longest ending of the text that this token has followed
  };

  // Only the latest `window` tokens are seen.
  Repeats(std::span<const int> text, int window)
      : window_(window), tokens_(text.begin(), text.end()), matches_(text.size()) {
    require(window > 0, "the window must hold a token");
    for (const int token : text) note(token);
    // The Z-algorithm, run from the end. Tokens `low` to `high` are known to repeat the ending.
    const int size = static_cast<int>(text.size());
    for (int j = size - 1, low = size, high = size; j > 0; --j) {
      int length = j > low ? std::min(j - low, matches_[size - (high - j)]) : 0;
      while (length < j && text[j - 1 - length] == text[size - 1 - length]) ++length;
      matches_[j] = length;
      if (j - length < low) low = j - length, high = j;
    }
  }

  void append(int token) {
    note(token);
    tokens_.push_back(token);
    matches_.push_back(0);
    const int* tokens = tokens_.data();
    int* matches = matches_.data();
    const int first = start();
    int extended[kBlock];
    // Each match moves up one place, so blocks go from the end, by way of a copy.
    for (int stop = size() - 1; stop > first; stop -= kBlock) {
      const int low = std::max(stop - kBlock, first), count = stop - low;
      for (int i = 0; i < count; ++i) {
        extended[i] = (matches[low + i] + 1) & -(tokens[low + i] == token);
      }
      std::copy_n(extended, count, matches + low + 1);
    }
  }

  // Each token that has followed an ending of at least `least` tokens, once.
  std::vector<Follower> followers(int least) const {
    require(least >= 0, "a length cannot be negative");
    const int* tokens = tokens_.data();
    const int* matches = matches_.data();
    const int first = start();
    std::vector<Follower> found;
    std::vector<int> longest;  // by token
    // In a text that loops, nearly every match is a shorter one with the same follower as this.
    Follower leader = {-1, -1};
    for (int stop = size(); stop > first; stop -= kRun) {
      const int low = std::max(stop - kRun, first);
      int news = 0;
      for (int j = low; j < stop; ++j) {
        news |=
            -(matches[j] >= least) & (-(tokens[j] != leader.token) | -(matches[j] > leader.length));
      }
      if (!news) continue;
      if (longest.empty()) longest.assign(largest_token_ + 1, least - 1);
      for (int j = stop - 1; j >= low; --j) {
        const int token = tokens[j], length = std::min(matches[j], j - first);
        if (length <= longest[token]) continue;
        if (longest[token] < least) found.push_back({token, 0});
        longest[token] = length;
        if (matches[j] > leader.length) leader = {token, matches[j]};
      }
    }
    for (Follower& follower : found) follower.length = longest[follower.token];
    return found;
  }

 private:
  static constexpr int kBlock = 1024, kRun = 64;

  int size() const { return static_cast<int>(tokens_.size()); }
  int start() const { return std::max(size() - window_, 0); }

  void note(int token) {
    require(token >= 0 && token < kLargestSize, "the token is out of range");
    largest_token_ = std::max(largest_token_, token);
  }

  int window_, largest_token_ = 0;
  std::vector<int> tokens_;
  // How many tokens before position j equal the text's last ones. It may reach out of the window.
  std::vector<int> matches_;
};

}  // namespace dunnock
