#include "isa/dispatch.h"

#ifdef FORECHECK_X86
#include <cpuid.h>
#endif

namespace forecheck {

namespace avx512 {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace generic {
extern const Kernels kKernels;
}

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> paths;
#ifdef FORECHECK_X86
  unsigned eax, ebx, ecx, edx;
  const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  const bool has_avx2 = has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni"))
    paths.push_back(&avx512::kKernels);
  if (has_avx2) paths.push_back(&avx2::kKernels);
#endif
  paths.push_back(&generic::kKernels);
  return paths;
}

}  // namespace forecheck
