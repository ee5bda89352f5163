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
// `__builtin_cpu_supports` would need a runtime library that Clang does not link on Windows.
struct Cpuid {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;  // they stay so if the CPU has no such leaf
  explicit Cpuid(unsigned leaf) { __get_cpuid_count(leaf, 0, &eax, &ebx, &ecx, &edx); }
};

bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// The registers that the operating system saves. Only a CPU with OSXSAVE can be asked.
unsigned saved_registers() {
  unsigned low, high;
  __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

bool has_avx2() {
  constexpr unsigned kXmmAndYmm = 0x06;
  return has_all(Cpuid(1).ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C) &&
         has_all(Cpuid(7).ebx, bit_AVX2) && has_all(saved_registers(), kXmmAndYmm);
}

bool has_avx512() {
#ifdef __APPLE__
  constexpr unsigned kMasksAndZmm = 0;  // macOS saves them from a thread's first use of them
#else
  constexpr unsigned kMasksAndZmm = 0xe0;
#endif
  const Cpuid features(7);
  return has_avx2() && has_all(saved_registers(), kMasksAndZmm) &&
         has_all(features.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL) &&
         has_all(features.ecx, bit_AVX512VNNI);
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
