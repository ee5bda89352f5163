#include "cache.h"

#include <cstring>

#include "require.h"

namespace dunnock {

namespace {

size_t block_bytes(const Channel& channel, int size) {
  return size_t(size) * kPagePositions * (channel.halves ? 2 : 4);
}

size_t head_bytes(const Channel& channel) {
  return block_bytes(channel, channel.key_size) + block_bytes(channel, channel.value_size);
}

}  // namespace

Layout::Layout(std::vector<Channel> channels) : channels_(std::move(channels)) {
  require(channels_.size() <= 1 << 16, "the cache has too many channels");
  size_t offset = 0;
  for (const Channel& channel : channels_) {
    require(is_size(channel.heads) && is_size(1LL * channel.heads * channel.value_size) &&
                (channel.key_size == 0 || is_size(1LL * channel.heads * channel.key_size)),
            "a cache channel needs heads and values");
    offsets_.push_back(offset);
    offset += channel.heads * head_bytes(channel);
  }
  page_bytes_ = offset + kWidestPanel * sizeof(float);  // see HeadLayout
}

const Channel& Layout::channel(int index) const {
  require(index >= 0 && size_t(index) < channels_.size(), "the cache has no such channel");
  return channels_[index];
}

HeadLayout Layout::head(int channel, int head) const {
  const Channel& shape = channels_[channel];
  const size_t start = offsets_[channel] + head * head_bytes(shape);
  return {shape.halves, shape.key_size, shape.value_size, start,
          start + block_bytes(shape, shape.key_size)};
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
