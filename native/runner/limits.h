// What this machine can do at best on all threads, to set beside a profile.
#pragma once

#include "kernels/kernels.h"
#include "pool.h"

namespace dunnock {

// Bytes a second, from a block of this size, read in whichever way is quickest.
double read_bandwidth(Pool& pool, size_t bytes);

// Multiply-adds a second, of a product whose operands never leave the first-level cache.
double product_peak(Pool& pool, const Kernels& kernels, Format format);

}  // namespace dunnock
