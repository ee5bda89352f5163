// The bytes of pages and state slots. Which sequence owns which is the engine's business.
#pragma once

#include <vector>

#include "kernels/kernels.h"
#include "memory.h"

namespace dunnock {

// What one op keeps per position. A shift has values and no keys.
struct Channel {
  int heads, key_size, value_size;
  bool halves;  // float16, not float32
  bool operator==(const Channel&) const = default;
};

struct State {
  int offset, size;  // in floats
  bool operator==(const State&) const = default;
};

// Where each head of each channel lies in a page, and each scan's state in a slot.
class Layout {
 public:
  Layout(std::vector<Channel> channels, const std::vector<int>& state_sizes);

  const Channel& channel(int index) const;
  HeadLayout head(int channel, int head) const;
  State state(int index) const;
  bool has_pages() const { return !channels_.empty(); }
  bool has_slots() const { return !states_.empty(); }
  size_t page_bytes() const { return page_bytes_; }
  size_t slot_bytes() const { return slot_bytes_; }
  bool operator==(const Layout&) const = default;

 private:
  std::vector<Channel> channels_;
  std::vector<size_t> offsets_;  // of each channel
  std::vector<State> states_;
  size_t page_bytes_, slot_bytes_;
};

class Cache {
 public:
  Cache(Layout layout, int pages, int slots);

  const Layout& layout() const { return layout_; }
  // A page or a slot takes memory from the first time that it is asked for.
  char* page(int number) { return get(pages_, number); }
  float* slot(int number) { return reinterpret_cast<float*>(get(slots_, number)); }
  void copy_page(int source, int target) { copy(pages_, source, target); }
  void copy_slot(int source, int target) { copy(slots_, source, target); }

 private:
  struct Shelf {
    int limit;
    size_t bytes;  // of each block
    std::vector<Block> blocks = {};
  };

  char* get(Shelf& shelf, int number);
  void copy(Shelf& shelf, int source, int target);

  Layout layout_;
  Arena arena_;
  Shelf pages_, slots_;
};

}  // namespace dunnock
