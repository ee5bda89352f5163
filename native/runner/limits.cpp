#include "runner/limits.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <vector>

#include "matrix.h"
#include "require.h"

namespace dunnock {

namespace {

// The quickest of several trials, as whatever else the machine does can only slow one down.
template <class Task>
double least_seconds(Pool& pool, int trials, int tasks, const Task& task) {
  using Clock = std::chrono::steady_clock;
  Clock::duration least = Clock::duration::max();
  for (int trial = 0; trial < trials; ++trial) {
    const Clock::time_point start = Clock::now();
    pool.run(pool.threads(), tasks, task);
    least = std::min(least, Clock::now() - start);
  }
  return std::chrono::duration<double>(least).count();
}

// One byte of each line brings in all of it, so this needs no vector instruction.
void touch_lines(const char* data, size_t bytes, int streams) {
  constexpr size_t kAhead = 8 * kLineBytes;
  // An odd number of lines apart, so that the streams fall in different cache sets.
  const size_t length = ((bytes / streams / kLineBytes - 1) | 1) * kLineBytes;
  for (size_t offset = 0; offset < length; offset += kLineBytes) {
    for (int stream = 0; stream < streams; ++stream) {
      const volatile char* line = data + stream * length + offset;
      __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(line) + kAhead));
      [[maybe_unused]] const char byte = *line;
    }
  }
}

}  // namespace

double read_bandwidth(Pool& pool, size_t bytes) {
  constexpr size_t kPart = 2 << 20;
  require(bytes >= kPart && is_size(bytes / kPart), "a block to read is too small or too large");
  const int parts = static_cast<int>(bytes / kPart);
  const Block block = map_memory(parts * kPart);
  // Pages that were never written would all be the same page of zeros.
  pool.run(pool.threads(), parts,
           [&](int part, int) { std::memset(block.get() + part * kPart, 1, kPart); });
  double best = 0;
  for (int streams : {1, 2, 4, 8, 16}) {
    const auto read = [&](int part, int) {
      touch_lines(block.get() + part * kPart, kPart, streams);
    };
    best = std::max(best, parts * kPart / least_seconds(pool, 3, parts, read));
  }
  return best;
}

double product_peak(Pool& pool, const Kernels& kernels, Format format) {
  constexpr int kRows = 12;  // whole tiles, of four rows or of six
  constexpr size_t kMostBytes = 24 << 10;
  constexpr int kRepeats = 64, kTasksPerThread = 8;
  const auto input_floats = [&](int columns) {
    return is_integer(format) ? kernels.rounded_floats(format, columns) : columns;
  };
  const auto bytes = [&](int columns) {
    return kernels.panel_bytes(format, columns) + kRows * input_floats(columns) * sizeof(float);
  };
  int columns = 2 * kRotationBlock;
  while (bytes(columns + kRotationBlock) <= kMostBytes) columns += kRotationBlock;

  const size_t input_stride = round_up(input_floats(columns), kLineFloats) | kLineFloats;
  const size_t output_floats = kRows * kWidestPanel;
  const Block panel = map_memory(kernels.panel_bytes(format, columns));
  std::memset(panel.get(), 0, kernels.panel_bytes(format, columns));
  Workspace input;
  std::fill_n(input.reserve(kRows * input_stride), kRows * input_stride, 0.0f);
  std::vector<Workspace> outputs(pool.threads());
  for (Workspace& output : outputs) output.reserve(output_floats);

  const int tasks = kTasksPerThread * pool.threads();
  const double seconds = least_seconds(pool, 20, tasks, [&](int, int thread) {
    // With no spacing and no size, every panel that it reads or fetches ahead is the one panel.
    Product product{};
    product.format = format;
    product.panels = panel.get();
    product.columns = columns;
    product.panel_count = kStreams;
    product.rows = kRows;
    product.input = input.data();
    product.input_stride = input_stride;
    product.output = outputs[thread].data();
    product.output_stride = kWidestPanel;
    for (int repeat = 0; repeat < kRepeats; ++repeat) kernels.multiply(product);
  });
  return 1.0 * tasks * kRepeats * kRows * kStreams * kernels.panel_width * columns / seconds;
}

}  // namespace dunnock
