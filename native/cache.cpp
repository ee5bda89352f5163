#include "cache.h"

#include <cstring>

#include "require.h"

namespace dunnock {

Layout::Layout(std::vector<Channel> channels, bool halves)
    : channels_(std::move(channels)), halves_(halves) {
  require(channels_.size() <= 1 << 16, "the cache has too many channels");
  size_t offset = 0;
  for (const Channel& channel : channels_) {
    require(is_size(channel.heads) && is_size(1LL * channel.heads * channel.key_size) &&
                is_size(1LL * channel.heads * channel.value_size),
            "a cache channel needs heads, keys and values");
    offsets_.push_back(offset);
    offset += channel.heads * (block_bytes(channel.key_size) + block_bytes(channel.value_size));
  }
  page_bytes_ = offset + kWidestPanel * sizeof(float);  // see HeadLayout
}

size_t Layout::block_bytes(int size) const {
  return size_t(size) * kPagePositions * (halves_ ? 2 : 4);
}

const Channel& Layout::channel(int index) const {
  require(index >= 0 && size_t(index) < channels_.size(), "the cache has no such channel");
  return channels_[index];
}

HeadLayout Layout::head(int channel, int head) const {
  const Channel& shape = channels_[channel];
  const size_t key_bytes = block_bytes(shape.key_size);
  const size_t start = offsets_[channel] + head * (key_bytes + block_bytes(shape.value_size));
  return {halves_, shape.key_size, shape.value_size, start, start + key_bytes};
}

Cache::Cache(Layout layout, int pages) : layout_(std::move(layout)), limit_(pages) {
  require(is_size(pages), "a cache needs between 1 and 2^28 pages");
}

char* Cache::page(int number) {
  require(number >= 0 && number < limit_, "a page number is outside the cache");
  if (size_t(number) >= pages_.size()) pages_.resize(number + 1);
  Block& page = pages_[number];
  if (!page) page = arena_.allocate(layout_.page_bytes());
  return page.get();
}

void Cache::copy_page(int source, int target) {
  std::memmove(page(target), page(source), layout_.page_bytes());
}

}  // namespace dunnock
