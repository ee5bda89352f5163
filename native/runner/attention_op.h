// Attention, as two ops: every row first stores its keys and values, and then queries read the
// cache. Even the newest key is read back from it, so chunking cannot change a result.
#pragma once

#include <memory>

#include "cache.h"
#include "runner/op.h"

namespace dunnock {

std::unique_ptr<RowOp> make_remember(const Layout& layout, int channel, Slot keys, Slot values);

// Query head h reads key/value head h / (query heads / key heads). A row sees the `window` latest
// positions, its own included, or all of them if that is 0.
std::unique_ptr<BatchOp> make_attention(const Layout& layout, int channel, Slot queries,
                                        float scale, int window, Slot output);

}  // namespace dunnock
