#include "candidates/candidates.h"

#include <memory>
#include <span>

#include "bindings/bindings.h"
#include "repeats.h"
#include "require.h"
#include "runner/runner.h"

namespace dunnock {

namespace {

using Logits = InputArray<float, 1>;
using Tokens = InputArray<int32_t, 1>;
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

template <class Element, class Fill>
auto filled_array(size_t count, Fill fill) {
  Element* data = new Element[count];
  const nb::capsule owner(data, [](void* own) noexcept { delete[] static_cast<Element*>(own); });
  fill(std::span(data, count));
  return nb::ndarray<nb::numpy, Element>(data, {count}, owner);
}

template <class Element, class Get>
auto new_array(size_t count, Get get) {
  return filled_array<Element>(count, [&](std::span<Element> array) {
    for (size_t i = 0; i < count; ++i) array[i] = get(i);
  });
}

template <class Element>
std::span<const Element> span_of(const InputArray<Element, 1>& array) {
  return {array.data(), array.size()};
}

void bind_repeats(nb::module_& module) {
  nb::class_<Repeats>(module, "Repeats")
      .def("__init__", [](Repeats* self, const Tokens& text,
                          int window) { new (self) Repeats(span_of(text), window); })
      .def("copy", [](const Repeats& self) { return self; })
      .def("append", &Repeats::append)
      .def("followers", [](const Repeats& self, int least) {
        const std::vector<Repeats::Follower> found = self.followers(least);
        return nb::make_tuple(
            new_array<int32_t>(found.size(), [&](size_t i) { return found[i].token; }),
            new_array<int32_t>(found.size(), [&](size_t i) { return found[i].length; }));
      });
}

}  // namespace

void bind_candidates(nb::module_& module, nb::class_<Isa>& isa) {
  using Self = HoldingCandidates;

  isa.def("log_sum_exp", [](const Isa& self, const Logits& logits) {
    require(is_size(logits.size()), "there must be between 1 and 2^28 logits");
    return self.kernels.log_sum_exp(logits.data(), static_cast<int>(logits.size()));
  });
  module.def("coin", [](uint64_t seed, uint64_t sample, uint64_t step) {
    return coin({seed, sample, step});
  });
  bind_repeats(module);

  nb::class_<Self>(module, "Candidates")
      .def(nb::init<const Isa&, int, double>())
      .def("reset", &Self::reset_from)
      .def("divide", &Self::divide)
      .def("replace",
           [](Self& self, const Logits& logits) { return self.replace(span_of(logits)); })
      .def("add",
           [](Self& self, const Tokens& tokens, const InputArray<double, 1>& amounts) {
             self.add(span_of(tokens), span_of(amounts));
           })
      .def("scale", [](Self& self, const Tokens& tokens, double positive,
                       double negative) { self.scale(span_of(tokens), positive, negative); })
      .def("bend", &Self::bend)
      .def("restrict",
           [](Self& self, const InputArray<int32_t, 1>& words) {
             return self.restrict(span_of(words));
           })
      .def("remove", [](Self& self, const Tokens& tokens) { self.remove(span_of(tokens)); })
      .def("keep_best", &Self::keep_best)
      .def("keep_count", &Self::keep_count)
      .def("keep_mass", &Self::keep_mass)
      .def("keep_typical", &Self::keep_typical)
      .def("keep_within", &Self::keep_within)
      .def("__len__", &Self::count)
      .def("count_within", &Self::count_within)
      .def("best",
           [](Self& self, int count) {
             const std::vector<Candidates::Ranked> best = self.best(count);
             return nb::make_tuple(
                 new_array<int32_t>(best.size(), [&](size_t i) { return best[i].token; }),
                 new_array<double>(best.size(), [&](size_t i) { return best[i].gap; }));
           })
      .def("totals",
           [](const Self& self) {
             const auto [least_surprise, entropy] = self.totals();
             return nb::make_tuple(least_surprise, entropy);
           })
      .def("deviation", &Self::deviation)
      .def("gap", &Self::gap)
      .def("logprob", &Self::logprob)
      .def("score", &Self::score)
      .def("ids",
           [](const Self& self) {
             return new_array<int32_t>(self.size(), [&](int i) { return self.id(i); });
           })
      .def("gaps",
           [](const Self& self) {
             return filled_array<float>(self.size(),
                                        [&](std::span<float> gaps) { self.write_gaps(gaps); });
           })
      .def("row",
           [](const Self& self) {
             return filled_array<float>(self.vocabulary,
                                        [&](std::span<float> row) { self.write_row(row); });
           })
      .def("draw", [](const Self& self, uint64_t seed, uint64_t sample, uint64_t step) {
        return self.draw({seed, sample, step});
      });
}

}  // namespace dunnock
