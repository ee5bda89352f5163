// The bytes of the key/value cache. Which sequence owns which page is the engine's business.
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

// Where each head of each channel lies in a page.
class Layout {
 public:
  explicit Layout(std::vector<Channel> channels);

  const Channel& channel(int index) const;
  HeadLayout head(int channel, int head) const;
  size_t page_bytes() const { return page_bytes_; }
  bool operator==(const Layout&) const = default;

 private:
  std::vector<Channel> channels_;
  std::vector<size_t> offsets_;  // of each channel
  size_t page_bytes_;
};

class Cache {
 public:
  Cache(Layout layout, int pages);

  const Layout& layout() const { return layout_; }
  // A page takes memory from the first time that it is asked for.
  char* page(int number);
  void copy_page(int source, int target);

 private:
  Layout layout_;
  int limit_;
  Arena arena_;
  std::vector<Block> pages_;
};

}  // namespace dunnock
