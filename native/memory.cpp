#include "memory.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <new>

#include "require.h"

#ifdef _WIN32
#include <windows.h>
#else
#include <sys/mman.h>
#endif

namespace dunnock {

namespace {

// AddressSanitizer sees only the edges of heap blocks, so under it nothing shares a block or has
// room to spare.
#ifdef __SANITIZE_ADDRESS__
constexpr bool kExactSizes = true;
#else
constexpr bool kExactSizes = false;
#endif

constexpr size_t kArenaBlock = 64 << 20;

Block from_heap(size_t bytes) {
  void* start = std::calloc(bytes, 1);
  if (!start) throw std::bad_alloc();
  return Block(static_cast<char*>(start), [](char* data) { std::free(data); });
}

#ifdef _WIN32
// All of it counts against the commit limit at once, but no caller asks for much more than it uses.
Block from_system(size_t bytes) {
  void* start = VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
  if (!start) throw std::bad_alloc();
  return Block(static_cast<char*>(start), [](char* data) { VirtualFree(data, 0, MEM_RELEASE); });
}
#else
Block from_system(size_t bytes) {
  constexpr size_t kHugePage = 2 << 20;
  const bool huge = bytes >= kHugePage;
  const size_t mapped = huge ? round_up(bytes, kHugePage) + kHugePage : bytes;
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
#endif

}  // namespace

Block map_memory(size_t bytes) {
  return (kExactSizes ? from_heap : from_system)(std::max<size_t>(bytes, 1));
}

Block Arena::allocate(size_t bytes) {
  if (kExactSizes) return map_memory(bytes);
  const std::lock_guard lock(mutex_);
  bytes = round_up(bytes, kLineBytes);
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
  if (kExactSizes ? floats != floats_ : floats > floats_) {
    // Room to double, as attention asks for a little more at every page.
    const size_t room = kExactSizes ? floats : 2 * floats;
    block_ = map_memory(room * sizeof(float));
    floats_ = room;
  }
  return data();
}

}  // namespace dunnock
