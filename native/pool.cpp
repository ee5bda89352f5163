#include "pool.h"

#include <algorithm>
#include <chrono>

namespace dunnock {

namespace {

using Clock = std::chrono::steady_clock;

// Long enough to span the Python between two steps, even when it prints.
constexpr auto kSpinTime = std::chrono::milliseconds(2);
// After this many polls, a few microseconds, a waiter offers its core to other threads.
constexpr int kPollsPerYield = 256;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("isb");
#endif
}

template <class Condition>
bool poll_briefly(Condition condition) {
  for (int poll = 0; poll < kPollsPerYield; ++poll) {
    if (condition()) return true;
    relax();
  }
  return false;
}

}  // namespace

bool Pool::Share::has_tasks() const {
  const uint64_t range = tasks.load();
  return range >> 32 < (range & 0xffffffff);
}

// A thread that stalls here may succeed against an equal range of a later job. That is still a
// sound claim, on that job.
int Pool::Share::claim(bool from_front) {
  uint64_t range = tasks.load(std::memory_order_relaxed);
  for (;;) {
    const int begin = static_cast<int>(range >> 32), end = static_cast<int>(range & 0xffffffff);
    if (begin >= end) return -1;
    const uint64_t rest = from_front ? range + (uint64_t{1} << 32) : range - 1;
    if (tasks.compare_exchange_weak(range, rest, std::memory_order_acquire)) {
      return from_front ? begin : end - 1;
    }
  }
}

void Pool::Share::notify() {
  // Taking the lock waits out a worker that has looked for tasks but is not yet waiting.
  {
    const std::lock_guard lock(mutex);
  }
  wake.notify_one();
}

Pool::Pool(int threads) : shares_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back([this, thread] { serve(thread); });
    }
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  stopping_ = true;
  for (Share& share : shares_) share.notify();
  for (std::thread& worker : workers_) worker.join();
}

void Pool::run_job(int width, int count, const void* context, Call call) {
  width = std::min({width, count, threads()});
  context_ = context;
  call_ = call;
  forecast_ = expected_;
  width_.store(width, std::memory_order_relaxed);
  unfinished_.store(count, std::memory_order_relaxed);
  for (int thread = width - 1; thread >= 0; --thread) {
    const uint64_t begin = uint64_t(count) * thread / width;
    const uint64_t end = uint64_t(count) * (thread + 1) / width;
    Share& share = shares_[thread];
    share.tasks = begin << 32 | end;
    if (share.asleep && share.asleep.exchange(false)) share.notify();
  }
  work(0, nullptr);
  while (!poll_briefly([&] { return unfinished_.load(std::memory_order_acquire) == 0; })) {
    std::this_thread::yield();
  }
}

void Pool::work(int thread, Prefetcher* prefetcher) {
  const int width = width_.load(std::memory_order_relaxed);
  int done = 0;
  for (int offset = 0; offset < std::max(width, 1); ++offset) {
    Share& share = shares_[offset == 0 ? thread : (thread + offset) % width];
    for (int index; (index = share.claim(offset == 0)) >= 0; ++done) call_(context_, index, thread);
  }
  if (done == 0) return;
  if (prefetcher) prefetcher->follow(forecast_, thread, threads());
  unfinished_.fetch_sub(done, std::memory_order_release);
}

void Pool::serve(int thread) {
  Share& share = shares_[thread];
  const auto called = [&] { return share.has_tasks() || stopping_; };
  Prefetcher prefetcher;
  const auto spin_until_called = [&] {
    while (prefetcher.advance()) {
      if (called()) return true;
    }
    if (poll_briefly(called)) return true;
    for (const auto deadline = Clock::now() + kSpinTime; Clock::now() < deadline;) {
      std::this_thread::yield();
      if (poll_briefly(called)) return true;
    }
    return false;
  };
  while (!stopping_) {
    if (spin_until_called()) {
      work(thread, &prefetcher);
      continue;
    }
    // A worker that wakes to find its tasks taken goes back to spinning, ready for the next job.
    std::unique_lock lock(share.mutex);
    share.asleep = true;
    share.wake.wait(lock, [&] { return !share.asleep || called(); });
    share.asleep = false;
  }
}

}  // namespace dunnock
