// A fork-join thread pool for jobs that last microseconds.
//
// Each thread starts with a fixed run of a job's tasks, so it streams the same weights every time,
// and then takes what the others have left. A job ends when its tasks are done, not when its
// threads have reported: one that sleeps or has lost its core holds nobody up.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "forecast.h"

namespace dunnock {

class Pool {
 public:
  // `threads` counts the caller.
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return static_cast<int>(shares_.size()); }

  // Calls task(index, thread) for each index below `count`, on the first `width` threads. The
  // caller is thread 0. Tasks do not throw, and there is one caller at a time.
  template <class Task>
  void run(int width, int count, const Task& task) {
    if (width <= 1 || count <= 1) {
      for (int index = 0; index < count; ++index) task(index, 0);
      return;
    }
    run_job(width, count, &task, [](const void* context, int index, int thread) {
      (*static_cast<const Task*>(context))(index, thread);
    });
  }

  // What workers fetch once they have done their part of the next job.
  void expect(const Forecast& forecast) { expected_ = forecast; }

 private:
  using Call = void (*)(const void* context, int index, int thread);

  // 128 bytes apart, as some CPUs fetch cache lines in pairs.
  struct alignas(128) Share {
    std::atomic<uint64_t> tasks{0};  // the unclaimed range: begin << 32 | end
    std::atomic<bool> asleep{false};
    std::mutex mutex;
    std::condition_variable wake;

    bool has_tasks() const;
    int claim(bool from_front);  // -1 if none is left
    void notify();
  };

  void run_job(int width, int count, const void* context, Call call);
  void work(int thread, Prefetcher* prefetcher);
  void serve(int thread);
  void stop();

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  std::atomic<bool> stopping_{false};
  alignas(128) Forecast expected_;
  // The job. A thread reads it only while it holds a claimed task, when it cannot change.
  alignas(128) const void* context_ = nullptr;
  Call call_ = nullptr;
  Forecast forecast_;
  std::atomic<int> width_{0};
  alignas(128) std::atomic<int> unfinished_{0};
};

}  // namespace dunnock
