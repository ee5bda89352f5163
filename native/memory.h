// Zeroed memory straight from the operating system, on huge pages where it has them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>

namespace dunnock {

constexpr size_t kLineBytes = 64;  // of a cache line
constexpr int kLineFloats = kLineBytes / sizeof(float);

// The bytes need not all exist.
inline void prefetch_bytes(const void* start, size_t count) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(start);
  for (size_t i = 0; i < count; i += kLineBytes) {
    __builtin_prefetch(reinterpret_cast<void*>(address + i));
  }
}

using Block = std::shared_ptr<char>;

// Costs nothing until it is touched. Throws std::bad_alloc.
Block map_memory(size_t bytes);

// Hands out consecutive pieces of large blocks, so that small pieces share huge pages and lie in
// the order of their use. A block is returned to the system when its last piece is dropped.
class Arena {
 public:
  Block allocate(size_t bytes);

 private:
  std::mutex mutex_;
  Block block_;
  size_t used_ = 0, size_ = 0;
};

// Working space whose contents need not survive a call to `reserve`.
class Workspace {
 public:
  float* reserve(size_t floats);
  float* data() const { return reinterpret_cast<float*>(block_.get()); }

 private:
  Block block_;
  size_t floats_ = 0;
};

}  // namespace dunnock
