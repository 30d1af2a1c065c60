#include "isa/dispatch.h"

#include <stdexcept>
#include <utility>

#if defined(FORECHECK_X86)
#include <cpuid.h>
#elif defined(FORECHECK_ARM) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace forecheck {

// clang-format off: one line for each kernel path.
namespace zen4 { extern const Kernels kKernels; }
namespace avx512 { extern const Kernels kKernels; }
namespace avxvnni { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace neon { extern const Kernels kKernels; }
namespace generic { extern const Kernels kKernels; }
// clang-format on

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> paths;
#if defined(FORECHECK_X86)
  // CPUID is read directly, since not every compiler's __builtin_cpu_supports knows F16C or AVX-VNNI.
  unsigned eax, ebx, ecx, edx;
  const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  const bool has_vnni = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & bit_AVXVNNI);
  const bool has_avx2 = has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512vnni")) {
    paths = {&avx512::kKernels, &zen4::kKernels};
    if (__builtin_cpu_is("amd")) std::swap(paths[0], paths[1]);
  }
  if (has_avx2 && has_vnni) paths.push_back(&avxvnni::kKernels);
  if (has_avx2) paths.push_back(&avx2::kKernels);
#elif defined(FORECHECK_ARM) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) paths.push_back(&neon::kKernels);
#elif defined(FORECHECK_ARM) && defined(__ARM_FEATURE_DOTPROD)
  // Outside Linux, NEON is offered only if the compiler's own baseline has dot products, as on macOS.
  paths.push_back(&neon::kKernels);
#endif
  paths.push_back(&generic::kKernels);
  return paths;
}

const Kernels& find_kernels(const std::string& path) {
  for (const Kernels* kernels : supported_kernels())
    if (path == kernels->name) return *kernels;
  throw std::invalid_argument("this CPU has no such kernel path");
}

}  // namespace forecheck
