#include "runner/runner.h"

#include <numbers>
#include <utility>

#include "require.h"
#include "runner/limits.h"

#ifndef _WIN32
#include <unistd.h>
#endif

namespace dunnock {

namespace {

constexpr int kMostThreads = 1024;

int this_process() {
#ifdef _WIN32
  return 0;  // it has no fork
#else
  return getpid();
#endif
}

Output new_output(size_t rows, int width) {
  // Whole panels, so that a linear can write straight into it, and then an odd number of cache
  // lines, so that the rows of a tile fall in different cache sets.
  const size_t stride = round_up(width, kWidestPanel) + kLineFloats;
  void* data = ::operator new(rows * stride * sizeof(float), Output::kAlignment);
  return {std::unique_ptr<float, Output::Free>(static_cast<float*>(data)), rows, size_t(width),
          stride};
}

void check(const Noise& noise, const Program& program) {
  require(noise.doses.size() == program.doses(), "a noise needs one dose for each site");
  for (float dose : noise.doses) {
    require(dose >= 0 && dose <= std::numbers::pi_v<float>, "a dose is an angle from 0 to pi");
  }
}

}  // namespace

Runner::Runner(const Kernels& kernels, int threads) : kernels_(kernels) {
  require(threads >= 1 && threads <= kMostThreads, "a runner has from 1 to 1024 threads");
  scratch_.resize(threads);
}

Runner::~Runner() { disown_inherited_pool(); }

// A forked child has the parent's pool but none of its threads, so it can neither use nor stop it.
void Runner::disown_inherited_pool() {
  if (pool_ && pool_process_ != this_process()) (void)pool_.release();
}

Pool& Runner::pool() {
  disown_inherited_pool();
  if (!pool_) {
    pool_ = std::make_unique<Pool>(static_cast<int>(scratch_.size()));
    pool_process_ = this_process();
  }
  return *pool_;
}

std::vector<Output> Runner::run(Program& program, Cache& cache, const std::vector<Span>& spans,
                                std::span<const Mask> masks) {
  require(&program.kernels() == &kernels_, "the program was built for other kernels");
  require(program.layout() == cache.layout(), "the program was built for another cache layout");
  require(!program.has_ports(), "only a scan can run a body");
  for (const Span& span : spans) {
    if (span.noise) check(*span.noise, program);
    require(span.given.size() == span.tokens.size() * program.given(),
            "each token needs as many floats as the program is given");
  }
  const std::lock_guard lock(mutex_);
  if (profile_) profile_->begin_step();
  const Rows rows(spans, cache);
  require(masks.empty() || masks.size() == size_t(rows.count(true)),
          "each wanted row needs a mask, or None");
  for (Workspace& scratch : scratch_) scratch.reserve(program.scratch_floats(rows.most_visible()));

  const size_t frame = program.frame_stride();
  Step step = {kernels_,  pool(), rows,          {}, scratch_, body_frames_,
               partials_, masks,  profile_.get()};
  step.spaces = {{frames_.reserve(rows.count(false) * frame), frame}, {program.constants(), 0}};
  std::vector<Output> outputs;
  for (int width : program.widths()) {
    const Output& output = outputs.emplace_back(new_output(rows.count(true), width));
    step.spaces.push_back({output.data.get(), output.stride});
  }
  if (profile_) profile_->lap(Profile::kRunner);
  program.run(step);
  if (step.index_out_of_range) throw OutsideTableError();
  return outputs;
}

void Runner::copy_page(Cache& cache, int source, int target) {
  const std::lock_guard lock(mutex_);
  cache.copy_page(source, target);
}

void Runner::copy_slot(Cache& cache, int source, int target) {
  const std::lock_guard lock(mutex_);
  cache.copy_slot(source, target);
}

void Runner::start_profile() {
  const std::lock_guard lock(mutex_);
  profile_ = std::make_unique<Profile>();
}

Profile Runner::stop_profile() {
  const std::lock_guard lock(mutex_);
  require(profile_ != nullptr, "no profile has been started");
  return *std::exchange(profile_, nullptr);
}

double Runner::read_bandwidth(size_t bytes) {
  const std::lock_guard lock(mutex_);
  return dunnock::read_bandwidth(pool(), bytes);
}

double Runner::product_peak(Format format) {
  const std::lock_guard lock(mutex_);
  return dunnock::product_peak(pool(), kernels_, format);
}

}  // namespace dunnock
