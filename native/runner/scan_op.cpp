#include "runner/scan_op.h"

#include <algorithm>

#include "require.h"

namespace dunnock {

namespace {

class Scan : public BatchOp {
 public:
  Scan(Program body, State state, std::vector<Slot> slots)
      : body_(std::move(body)), state_(state), slots_(std::move(slots)) {}

  Needs needs() const override {
    return {{slots_.begin(), slots_.end() - 1}, {slots_.back()}, body_.scratch_floats(0)};
  }

  // Nothing is copied: each port points into a slot of the cache, or into the outer frames.
  void run(Step& step, int) const override {
    const std::vector<Strand>& strands = step.rows.strands();
    const size_t count = strands.size(), ports = 1 + slots_.size(), frame = body_.frame_stride();
    std::vector<float*> places(ports * count);  // [ports, strands]
    Rows rows(static_cast<int>(count));
    Step inner = {step.kernels, step.pool, rows, {}, step.scratch, step.body_frames, step.partials};
    inner.profile = step.profile;
    inner.spaces.reserve(kFirstOutput + ports);
    inner.spaces = {{step.body_frames.reserve(count * frame), frame}, {body_.constants(), 0}};
    for (size_t port = 0; port < ports; ++port) {
      inner.spaces.push_back({nullptr, 0, &places[port * count]});
    }
    for (size_t i = 0; i < count; ++i) {
      places[i] = strands[i].slot + state_.offset;
      if (strands[i].fresh) std::fill_n(places[i], state_.size, 0.0f);
    }
    int going = static_cast<int>(count);
    for (int index = 0; index < strands[0].length; ++index) {
      while (strands[going - 1].length <= index) rows.keep_first(--going);
      for (size_t port = 1; port < ports; ++port) {
        for (int i = 0; i < going; ++i) {
          places[port * count + i] = step.at(slots_[port - 1], strands[i].row(index));
        }
      }
      body_.run(inner);
    }
    if (inner.index_out_of_range) step.index_out_of_range = true;
  }

 private:
  Program body_;
  State state_;
  std::vector<Slot> slots_;  // the operands, and then the output
};

}  // namespace

std::unique_ptr<BatchOp> make_scan(const Program& outer, Program body, int state,
                                   std::vector<Slot> operands, Slot output) {
  require(&body.kernels() == &outer.kernels(), "a scan's body was built for other kernels");
  require(!body.layout().has_pages() && !body.layout().has_slots(),
          "a scan's body has no cache of its own");
  const State place = outer.layout().state(state);
  operands.push_back(output);
  std::vector<int> widths = {place.size};
  for (Slot slot : operands) widths.push_back(slot.width);
  require(body.has_ports() && body.widths() == widths,
          "a body's ports must fit its scan's state, operands and output");
  return std::make_unique<Scan>(std::move(body), place, std::move(operands));
}

}  // namespace dunnock
