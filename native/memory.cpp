#include "memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <new>

#include "require.h"

namespace dunnock {

namespace {
constexpr size_t kCacheLine = 64;
constexpr size_t kHugePage = 2 << 20;
constexpr size_t kArenaBlock = 64 << 20;
}  // namespace

Block map_memory(size_t bytes) {
  const bool huge = bytes >= kHugePage;
  const size_t mapped = huge ? round_up(bytes, kHugePage) + kHugePage : std::max<size_t>(bytes, 1);
  void* start = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  char* data = static_cast<char*>(start);
  if (huge) {
    data += -reinterpret_cast<uintptr_t>(start) % kHugePage;
#ifdef MADV_HUGEPAGE
    madvise(data, round_up(bytes, kHugePage), MADV_HUGEPAGE);
#endif
  }
  return Block(data, [start, mapped](char*) { munmap(start, mapped); });
}

Block Arena::allocate(size_t bytes) {
  const std::lock_guard lock(mutex_);
  bytes = round_up(bytes, kCacheLine);
  if (!block_ || bytes > size_ - used_) {
    const size_t size = std::max(bytes, kArenaBlock);
    block_ = map_memory(size);
    size_ = size;
    used_ = 0;
  }
  Block piece(block_, block_.get() + used_);
  used_ += bytes;
  return piece;
}

float* Workspace::reserve(size_t floats) {
  if (floats > floats_) {
    // Room to double, as attention asks for a little more at every page.
    block_ = map_memory(2 * floats * sizeof(float));
    floats_ = 2 * floats;
  }
  return data();
}

}  // namespace dunnock
