#include "sampling.h"

#include <nanobind/stl/optional.h>

#include <algorithm>
#include <cmath>
#include <memory>

#include "bindings/bindings.h"
#include "require.h"

namespace dunnock {

namespace {

using Logits = InputArray<float, 1>;

std::span<const float> checked(const Logits& logits) {
  require(is_size(logits.size()), "there must be between 1 and 2^28 logits");
  return {logits.data(), logits.size()};
}

double log_sum_exp(const Isa& isa, const Logits& logits) {
  return isa.kernels.log_sum_exp(logits.data(), static_cast<int>(checked(logits).size()));
}

nb::tuple best_of(const Isa& isa, const Logits& logits, int k) {
  require(k > 0, "k must be positive");
  k = std::min(k, static_cast<int>(checked(logits).size()));
  struct Result {
    std::unique_ptr<int32_t[]> indices;
    std::unique_ptr<float[]> values;
  };
  auto* result = new Result{std::make_unique<int32_t[]>(k), std::make_unique<float[]>(k)};
  const nb::capsule owner(result, [](void* data) noexcept { delete static_cast<Result*>(data); });
  const size_t count =
      top_k(isa.kernels, checked(logits), k, result->indices.get(), result->values.get());
  return nb::make_tuple(nb::ndarray<nb::numpy, int32_t>(result->indices.get(), {count}, owner),
                        nb::ndarray<nb::numpy, float>(result->values.get(), {count}, owner));
}

int draw_token(const Isa& isa, const std::optional<InputArray<int32_t, 1>>& ids,
               const Logits& logits, double temperature, uint64_t seed, uint64_t sample,
               uint64_t step) {
  require(!ids || ids->size() == logits.size(), "there must be one id for each logit");
  require(std::isnormal(temperature) && temperature > 0, "the temperature must be positive");
  return draw(isa.kernels, ids ? ids->data() : nullptr, checked(logits), temperature,
              {seed, sample, step});
}

}  // namespace

void bind_sampling(nb::class_<Isa>& isa) {
  using namespace nb::literals;
  isa.def("log_sum_exp", log_sum_exp)
      .def("top_k", best_of)
      .def("draw", draw_token, "ids"_a.none(), "logits"_a, "temperature"_a, "seed"_a, "sample"_a,
           "step"_a);
}

}  // namespace dunnock
