// A dot product for the baseline CPU, where there is too little work to need a kernel for each instruction set.
#pragma once

#include <cstring>

namespace forecheck {

// Sums in one fixed order, in 16 accumulators.
inline float dot(const float* a, const float* b, int size) {
  using Quad = float __attribute__((vector_size(16)));
  Quad sums[4] = {};
  int i = 0;
  for (; i + 16 <= size; i += 16)
    for (int quad = 0; quad < 4; quad++) {
      Quad left, right;
      std::memcpy(&left, a + i + 4 * quad, sizeof left), std::memcpy(&right, b + i + 4 * quad, sizeof right);
      sums[quad] += left * right;
    }
  const Quad lanes = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  float total = (lanes[0] + lanes[2]) + (lanes[1] + lanes[3]);
  for (; i < size; i++) total += a[i] * b[i];
  return total;
}

}  // namespace forecheck
