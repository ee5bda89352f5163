#include "candidates.h"

#include <memory>

#include "bindings/bindings.h"
#include "require.h"
#include "runner/runner.h"

namespace dunnock {

namespace {

using Logits = InputArray<float, 1>;
using LogitRows = nb::ndarray<const float, nb::ndim<2>, nb::device::cpu>;

// Candidates that keep the logits which they borrow alive.
struct HoldingCandidates : Candidates {
  HoldingCandidates(const Isa& isa, int vocabulary, double temperature)
      : Candidates(isa.kernels, temperature), vocabulary(vocabulary) {
    require(is_size(vocabulary), "the vocabulary must have between 1 and 2^28 tokens");
  }

  bool reset_from(nb::handle source, int row) {
    if (nb::isinstance<Output>(source)) {
      const Output& output = *nb::inst_ptr<Output>(source);
      const bool sound =
          reset_row(output.data.get(), output.rows, output.width, output.stride, row);
      held_output = nb::borrow(source);
      return sound;
    }
    LogitRows array;
    require(nb::try_cast(source, array, false) && (array.stride(1) == 1 || array.shape(1) == 1),
            "logits are float32 [rows, vocabulary], each row in one piece");
    const bool sound =
        reset_row(array.data(), array.shape(0), array.shape(1), array.stride(0), row);
    held_array = array;
    return sound;
  }

  bool reset_row(const float* data, size_t rows, size_t width, ptrdiff_t stride, int row) {
    require(row >= 0 && size_t(row) < rows && vocabulary <= width, "the logits have no such row");
    return reset({data + row * stride, vocabulary});
  }

  size_t vocabulary;
  nb::object held_output;
  LogitRows held_array;
};

template <class Element, class Get>
auto new_array(size_t count, Get get) {
  Element* data = new Element[count];
  const nb::capsule owner(data, [](void* own) noexcept { delete[] static_cast<Element*>(own); });
  for (size_t i = 0; i < count; ++i) data[i] = get(i);
  return nb::ndarray<nb::numpy, Element>(data, {count}, owner);
}

}  // namespace

void bind_candidates(nb::module_& module, nb::class_<Isa>& isa) {
  using namespace nb::literals;
  using Self = HoldingCandidates;

  isa.def("log_sum_exp", [](const Isa& self, const Logits& logits) {
    require(is_size(logits.size()), "there must be between 1 and 2^28 logits");
    return self.kernels.log_sum_exp(logits.data(), static_cast<int>(logits.size()));
  });

  nb::class_<Self>(module, "Candidates")
      .def(nb::init<const Isa&, int, double>())
      .def("reset", &Self::reset_from)
      .def("replace",
           [](Self& self, const Logits& logits) { self.replace({logits.data(), logits.size()}); })
      .def("keep_best", [](Self& self, int count) { self.keep_best(count); })
      .def("draw", [](const Self& self, uint64_t seed, uint64_t sample,
                      uint64_t step) { return self.draw({seed, sample, step}); })
      .def("logprob", [](const Self& self, int token) { return self.logprob(token); })
      .def("ids",
           [](const Self& self) {
             return new_array<int32_t>(self.logits().size(), [&](size_t i) { return self.id(i); });
           })
      .def("logits",
           [](const Self& self) {
             const std::span<const float> logits = self.logits();
             return new_array<float>(logits.size(), [=](size_t i) { return logits[i]; });
           })
      .def("__len__", [](const Self& self) { return self.logits().size(); })
      .def_prop_ro("temperature", [](const Self& self) { return self.temperature(); });
}

}  // namespace dunnock
