// Replaces `isa/dispatch.cpp` with the one emulated kernel path, whatever the CPU supports.
#include "isa/dispatch.h"

namespace forecheck::EMULATED_PATH {
extern const Kernels kKernels;
}

const forecheck::Kernels& forecheck::find_kernels(const std::string&) { return EMULATED_PATH::kKernels; }
