#include "isa.h"

#include <stdexcept>

#ifdef DUNNOCK_X86
#include <cpuid.h>
#elif defined(DUNNOCK_ARM) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(DUNNOCK_ARM) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace dunnock {

// clang-format off
namespace generic { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace avx512 { extern const Kernels kKernels; }
namespace neon { extern const Kernels kKernels; }
namespace avx2_emulated { extern const Kernels kKernels; }
namespace avx512_emulated { extern const Kernels kKernels; }
// clang-format on

namespace {

#ifdef DUNNOCK_X86
// `__builtin_cpu_supports` also checks that the operating system saves the wider registers.
bool has_avx2() {
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  return f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512vnni");
}
#endif

#ifdef DUNNOCK_ARM
bool has_dot_product() {
#if defined(__APPLE__)
  // macOS 11 does not know this name, but every Mac with an Arm CPU has the instructions.
  int present = 0;
  size_t size = sizeof present;
  return sysctlbyname("hw.optional.arm.FEAT_DotProd", &present, &size, nullptr, 0) != 0 || present;
#elif defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
  return false;
#endif
}
#endif

std::vector<const Kernels*> detect() {
  std::vector<const Kernels*> usable;
#ifdef DUNNOCK_X86
  if (has_avx512()) usable.push_back(&avx512::kKernels);
  if (has_avx2()) usable.push_back(&avx2::kKernels);
#endif
#ifdef DUNNOCK_ARM
  if (has_dot_product()) usable.push_back(&neon::kKernels);
#endif
  usable.push_back(&generic::kKernels);
#ifdef DUNNOCK_WITH_EMULATION
  usable.push_back(&avx512_emulated::kKernels);
  usable.push_back(&avx2_emulated::kKernels);
#endif
  return usable;
}

}  // namespace

const std::vector<const Kernels*>& usable_kernels() {
  static const std::vector<const Kernels*> usable = detect();
  return usable;
}

const Kernels& kernels_named(const std::string& name) {
  for (const Kernels* kernels : usable_kernels()) {
    if (name == kernels->name) return *kernels;
  }
  throw std::invalid_argument("no usable instruction set is named " + name);
}

}  // namespace dunnock
