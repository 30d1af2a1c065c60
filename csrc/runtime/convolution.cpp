#include "runtime/convolution.h"

#include <algorithm>

namespace forecheck {

void Convolution::advance(const float* inputs, int count, float* state) const {
  const size_t width = padded_width(), held = taps - 1, fresh = std::min<size_t>(count, held);
  float* const rest = std::copy(state + fresh * width, state + held * width, state);
  std::copy_n(inputs + (count - fresh) * width, fresh * width, rest);
}

void Convolution::operator()(const Pass& pass, const Value& out) const {
  const size_t width = padded_width();
  pass.for_rows(x, [&](int r) {
    std::copy_n(pass.at(x, r), x.width, pass.rows[r].sequence->inputs(recurrence, pass.rows[r].slot));
  });
  pass.for_rows(x, [&](int r) {
    const Sequence& sequence = *pass.rows[r].sequence;
    std::fill_n(pass.at(out, r), width, 0.f);
    for (int tap = taps - 1, slot = pass.rows[r].slot; tap >= 0; tap--) {
      const bool is_cached = slot >= sequence.min_restorable_length();
      const float* input =
          is_cached ? sequence.inputs(recurrence, slot)
                    : sequence.state(recurrence) + (taps - 1 - (sequence.min_restorable_length() - slot)) * width;
      kernels.add_product(input, weights.data() + tap * width, x.width, pass.at(out, r));
      slot = is_cached ? sequence.parent(slot) : slot - 1;
    }
  });
}

}  // namespace forecheck
