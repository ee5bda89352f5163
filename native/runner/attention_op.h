// Ops across rows. Every row first stores its keys and values, and then attention or a shift reads
// the cache. Even the newest key is read back from it, so chunking cannot change a result.
#pragma once

#include <memory>
#include <optional>

#include "cache.h"
#include "runner/op.h"
#include "runner/scoring.h"

namespace dunnock {

std::unique_ptr<RowOp> make_remember(const Layout& layout, int channel, std::optional<Slot> keys,
                                     Slot values);

// The value that was stored `distance` positions back, or `initial` if that is before the start.
std::unique_ptr<BatchOp> make_shift(const Layout& layout, int channel, int distance, Slot initial,
                                    Slot output);

// Query head h reads key/value head h / (query heads / key heads). A row sees the `window` latest
// positions, its own included, or all of them if that is 0.
std::unique_ptr<BatchOp> make_attention(const Layout& layout, int channel, Slot queries,
                                        float scale, int window, std::optional<Scoring> scoring,
                                        Slot output);

}  // namespace dunnock
