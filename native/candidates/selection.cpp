#include "candidates/selection.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>

#include "candidates/numerics.h"
#include "require.h"

namespace dunnock {

namespace {

using namespace passes;

constexpr Floats kNothing = {-kInfinity, -kInfinity, -kInfinity, -kInfinity};
constexpr int kPart = 16;  // values that one peak stands for: a cache line
// With fewer values than this for each that is wanted, peaks would rule too few out.
constexpr int kSparse = 3 * kPart;

Floats load(const float* source) {
  Floats values;
  std::memcpy(&values, source, sizeof values);
  return values;
}

// It passes over a NaN in `a`.
Floats larger(Floats a, Floats b) { return a > b ? a : b; }

// The largest value of each part.
void find_peaks(std::span<const float> values, float* peaks) {
  size_t start = 0;
  for (; start + 4 * kPart <= values.size(); start += 4 * kPart, peaks += 4) {
    Floats parts[4] = {kNothing, kNothing, kNothing, kNothing};
    for (int part = 0; part < 4; ++part) {
      for (int i = 0; i < kPart; i += 4) {
        parts[part] = larger(load(&values[start + part * kPart + i]), parts[part]);
      }
    }
    const auto halved = [](Floats a, Floats b) {
      return larger(Floats{a[0], a[2], b[0], b[2]}, Floats{a[1], a[3], b[1], b[3]});
    };
    const Floats four = halved(halved(parts[0], parts[1]), halved(parts[2], parts[3]));
    std::memcpy(peaks, &four, sizeof four);
  }
  for (size_t i = 0; start + i < values.size(); ++i) {
    peaks[i / kPart] = std::max(i % kPart ? peaks[i / kPart] : -kInfinity, values[start + i]);
  }
}

int count_from(std::span<const float> values, float bar) {
  Ints counts[2] = {};
  size_t i = 0;
  for (; i + 16 <= values.size(); i += 16) {
    for (int j = 0; j < 4; ++j) counts[j % 2] -= load(&values[i + 4 * j]) >= bar;
  }
  counts[0] += counts[1];
  int count = counts[0][0] + counts[0][1] + counts[0][2] + counts[0][3];
  for (; i < values.size(); ++i) count += values[i] >= bar;
  return count;
}

// Floats in order, as integers. The same flip turns them back.
int32_t flipped(int32_t bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; }

// Raises `bar` until from `least` to `most` values reach it, or as near to that as ties allow.
// Counting has no branch to mispredict, so this is several times quicker than a quickselect.
float raised(float bar, std::span<const float> values, int least, int most) {
  int64_t low = flipped(std::bit_cast<int32_t>(bar));
  int64_t high = int64_t{std::bit_cast<int32_t>(kInfinity)} + 1;
  for (int reaching = count_from(values, bar); reaching > most && high - low > 1;) {
    const int64_t middle = low + (high - low) / 2;
    const float tried = std::bit_cast<float>(flipped(static_cast<int32_t>(middle)));
    if (const int count = count_from(values, tried); count < least) {
      high = middle;
    } else {
      low = middle, bar = tried, reaching = count;
    }
  }
  return bar;
}

struct Selection {
  std::span<int> places;  // of all the values that reach the bar
  float bar;
};

Selection select(std::span<const float> values, int least, int most, float* scratch) {
  const int size = static_cast<int>(values.size());
  int* places = reinterpret_cast<int*>(scratch);
  int found = 0;
  if (size / kSparse < least) {
    const float bar = raised(std::numeric_limits<float>::lowest(), values, least, most);
    for (int i = 0; i < size; ++i) {
      places[found] = i;
      found += values[i] >= bar;
    }
    return {{places, size_t(found)}, bar};
  }
  // The best values are no worse than the last of the best peaks, so most parts need no more look.
  float *gathered = scratch + size, *peaks = gathered + size;
  const size_t parts = divide_up(size, kPart);
  find_peaks(values, peaks);
  const Selection best = select({peaks, parts}, least, least + least / 4, peaks + parts);
  for (const int part : best.places) {
    for (int i = part * kPart, end = std::min(size, i + kPart); i < end; ++i) {
      places[found] = i;
      found += values[i] >= best.bar;
    }
  }
  for (int i = 0; i < found; ++i) gathered[i] = values[places[i]];
  const float bar = raised(best.bar, {gathered, size_t(found)}, least, most);
  int kept = 0;
  for (int i = 0; i < found; ++i) {
    places[kept] = places[i];
    kept += gathered[i] >= bar;
  }
  return {{places, size_t(kept)}, bar};
}

}  // namespace

// Two words for each value, and three for each peak, peak of peaks, and so on.
size_t selection_scratch(int size) { return 2 * size_t(size) + size / 4 + 32; }

std::span<int> find_best(std::span<const float> values, int count, void* scratch) {
  return select(values, count, count, static_cast<float*>(scratch)).places;
}

void copy_allowed(std::span<const float> values, std::span<const uint32_t> words, float* target) {
  const size_t covered = std::min(values.size(), 32 * words.size());
  size_t start = 0;
  for (; start + 32 <= covered; start += 32) {
    const Ints bits = Ints{} + static_cast<int32_t>(words[start / 32]);
    for (int i = 0; i < 32; i += 4) {
      const Floats four = (bits & Ints{1, 2, 4, 8} << i) == 0 ? kNothing : load(&values[start + i]);
      std::memcpy(target + start + i, &four, sizeof four);
    }
  }
  for (size_t i = start; i < values.size(); ++i) {
    target[i] = i < covered && words[i / 32] >> i % 32 & 1 ? values[i] : -kInfinity;
  }
}

}  // namespace dunnock
