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

Layout::Layout(std::vector<Channel> channels, const std::vector<int>& state_sizes)
    : channels_(std::move(channels)) {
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

  int floats = 0;
  for (int size : state_sizes) {
    require(is_size(size) && is_size(1LL * floats + size), "a state is empty or too large");
    states_.push_back({floats, size});
    floats += round_up(size, kLineFloats);
  }
  slot_bytes_ = floats * sizeof(float);
}

State Layout::state(int index) const {
  require(index >= 0 && size_t(index) < states_.size(), "the cache has no such state");
  return states_[index];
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

Cache::Cache(Layout layout, int pages, int slots)
    : layout_(std::move(layout)),
      pages_{pages, layout_.page_bytes()},
      slots_{slots, layout_.slot_bytes()} {
  require(is_size(pages) || (pages == 0 && !layout_.has_pages()),
          "a cache with channels needs between 1 and 2^28 pages");
  require(is_size(slots) || (slots == 0 && !layout_.has_slots()),
          "a cache with state needs between 1 and 2^28 slots");
}

char* Cache::get(Shelf& shelf, int number) {
  require(number >= 0 && number < shelf.limit, "a page or slot number is outside the cache");
  if (size_t(number) >= shelf.blocks.size()) shelf.blocks.resize(number + 1);
  Block& block = shelf.blocks[number];
  if (!block) block = arena_.allocate(shelf.bytes);
  return block.get();
}

void Cache::copy(Shelf& shelf, int source, int target) {
  std::memmove(get(shelf, target), get(shelf, source), shelf.bytes);
}

}  // namespace dunnock
