// One head of a gated delta net or of Mamba-2. A lane holds a column of the recurrent state, so no sum crosses lanes.
#pragma once

// Each segment of the state goes through all the steps while it is in the CPU cache. One loop updates the state, and
// multiplies it by this step's query and the next step's key. A step gives the same bits whether or not it is first.
// Only the delta rule subtracts what the state already recalls for a key from the new value.
template <bool kIsDeltaRule>
static void recurrent_steps(const RecurrentStep* steps, int count, int key_dim, int value_dim, float* state,
                            float* scratch) {
  const auto each = [](const auto& body) { for_tile<1, kSegmentVectors>([&](int, int v) { body(v, v * kLanes); }); };
  for (int column = 0; column < value_dim; column += kSegmentColumns) {
    const float* source = state + size_t(column) * key_dim;
    float* const target = scratch ? scratch : state + size_t(column) * key_dim;
    Floats recalled[kSegmentVectors] = {};
    for (int k = 0; kIsDeltaRule && k < key_dim; k++)
      each([&](int v, int at) {
        recalled[v] = mul_add(load<Floats>(source + k * kSegmentColumns + at), splat(steps[0].key[k]), recalled[v]);
      });
    for (int i = 0; i < count; i++, source = target) {
      const RecurrentStep step = steps[i];
      const float* next_key = steps[min_of(i + 1, count - 1)].key;
      Floats deltas[kSegmentVectors], outputs[kSegmentVectors] = {};
      each([&](int v, int at) {
        deltas[v] = (load<Floats>(step.value + column + at) - recalled[v] * step.decay) * step.beta;
        recalled[v] = Floats{};
      });
      for (int k = 0; k < key_dim; k++) {
        const Floats key = splat(step.key[k]), query = splat(step.query[k]), next = splat(next_key[k]);
        each([&](int v, int at) {
          const Floats cell = mul_add(deltas[v], key, load<Floats>(source + k * kSegmentColumns + at) * step.decay);
          store(target + k * kSegmentColumns + at, cell);
          outputs[v] = mul_add(cell, query, outputs[v]);
          if constexpr (kIsDeltaRule) recalled[v] = mul_add(cell, next, recalled[v]);
        });
      }
      if (!step.out) continue;
      // No padding is written: the next head's output follows at once, and may be another thread's.
      float output[kSegmentColumns];
      each([&](int v, int at) { store(output + at, outputs[v]); });
      __builtin_memcpy(step.out + column, output, min_of(kSegmentColumns, value_dim - column) * sizeof(float));
    }
  }
}
