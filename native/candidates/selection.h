// Finding the best few of a vocabulary's logits, with no sorting. Nothing here allocates or throws.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace dunnock {

// Of 32-bit words.
size_t selection_scratch(int size);

// The places, in order, of the best `count` values and of all that tie with the last of them. NaN
// and -infinity are never among them. The result lies within `scratch`.
std::span<int> find_best(std::span<const float> values, int count, void* scratch);

// Copies the values, with -infinity for each whose bit is not set. Bit t % 32 of word t / 32 is
// value t's, and those past the last word have none. `target` may be the values themselves.
void copy_allowed(std::span<const float> values, std::span<const uint32_t> words, float* target);

}  // namespace dunnock
