#pragma once

#include <string>
#include <vector>

#include "kernels/kernels.h"

namespace forecheck {

// The kernel paths that this CPU can run, fastest first.
std::vector<const Kernels*> supported_kernels();
const Kernels& find_kernels(const std::string& path);

}  // namespace forecheck
