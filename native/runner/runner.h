// Runs programs. It owns what they share: the threads, the working space and the weights' arena.
#pragma once

#include <memory>
#include <mutex>
#include <new>
#include <vector>

#include "runner/program.h"

namespace dunnock {

struct Output {
  static constexpr std::align_val_t kAlignment{kLineBytes};
  struct Free {
    void operator()(void* data) const { ::operator delete(data, kAlignment); }
  };
  std::unique_ptr<float, Free> data;
  size_t rows, width, stride;
};

class Runner {
 public:
  Runner(const Kernels& kernels, int threads);
  ~Runner();

  const Kernels& kernels() const { return kernels_; }
  Arena& arena() { return arena_; }

  // Each output has the wanted rows of each span in turn.
  std::vector<Output> run(Program& program, Cache& cache, const std::vector<Span>& spans,
                          std::span<const Mask> masks);
  void copy_page(Cache& cache, int source, int target);
  void copy_slot(Cache& cache, int source, int target);

  // Every step between these two is timed, op by op.
  void start_profile();
  Profile stop_profile();
  // As in runner/limits.h, on this runner's threads.
  double read_bandwidth(size_t bytes);
  double product_peak(Format format);

 private:
  Pool& pool();
  void disown_inherited_pool();

  const Kernels& kernels_;
  Arena arena_;
  std::mutex mutex_;
  Workspace frames_, body_frames_, partials_;
  std::vector<Workspace> scratch_;  // one per thread
  std::unique_ptr<Pool> pool_;
  std::unique_ptr<Profile> profile_;
  int pool_process_ = 0;
};

}  // namespace dunnock
