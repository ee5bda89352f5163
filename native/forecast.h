// The weights that the next product will read, for threads that would otherwise only wait.
//
// Between two products, one thread does a row's small ops while memory stands idle. The others use
// that time to fetch the beginning of their own shares.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "kernels/kernels.h"
#include "require.h"

namespace dunnock {

// Each thread owns a run of a matrix's panels, which it reads as kStreams streams.
struct PanelShare {
  int first, end, spacing;

  PanelShare(int panels, int thread, int threads)
      : first(static_cast<int>(1LL * panels * thread / threads)),
        end(static_cast<int>(1LL * panels * (thread + 1) / threads)),
        spacing(divide_up(divide_up(panels, threads), kStreams)) {}
};

// Only addresses, so it is harmless if the matrix has gone.
struct Forecast {
  uintptr_t start = 0;
  size_t panel_bytes = 0;
  int panels = 0;
};

class Prefetcher {
 public:
  void follow(const Forecast& forecast, int thread, int threads) {
    if (forecast.start == followed_) return;
    followed_ = forecast.start;
    const PanelShare share(forecast.panels, thread, threads);
    next_ = forecast.start + share.first * forecast.panel_bytes;
    share_end_ = forecast.start + share.end * forecast.panel_bytes;
    spacing_ = share.spacing * forecast.panel_bytes;
    stop_ = next_ + std::min(spacing_, kMostBytes / kStreams);
  }

  // Fetches a line of each stream, unless all is done.
  bool advance() {
    if (next_ >= stop_) return false;
    for (uintptr_t line = next_; line < share_end_; line += spacing_) {
      __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);
    }
    next_ += 64;
    return true;
  }

 private:
  static constexpr size_t kMostBytes = 384 << 10;  // to stay in a second-level cache

  uintptr_t followed_ = 0, next_ = 0, stop_ = 0, share_end_ = 0;
  size_t spacing_ = 0;
};

}  // namespace dunnock
