#pragma once

#include <functional>
#include <vector>

#include "kernels/kernels.h"
#include "runtime/support.h"

namespace forecheck {

// Layers that look equally far back. They share pages, so that those can be freed together.
struct LayerGroup {
  int window;             // the slots that a row reads, its own included
  size_t page_bytes = 0;  // for kPageSlots slots
};

// What a model caches of a sequence, and where.
struct CacheLayout {
  // Some bytes of each page of a group.
  struct Place {
    int group;
    size_t offset;
  };

  // A key-value head of an attention layer.
  struct Head {
    Place place;
    int dim, padded_dim;
  };

  // Moves a state on by some slots of one page.
  using Advance = std::function<void(const float* inputs, int count, float* state)>;

  // A convolution, or a head of a delta net. Its history is one state, and the inputs of the slots that have come
  // since.
  struct Recurrence {
    Place place;  // [kPageSlots, input_floats]
    size_t input_floats, state_offset, state_floats;
    Advance advance;
  };

  // A hidden state that a slot's children read.
  struct Vector {
    Place place;  // [kPageSlots, width]
    int width;
  };

  explicit CacheLayout(const CacheFormat& format) : format(format) {}

  const CacheFormat& format;
  std::vector<LayerGroup> groups;
  std::vector<Vector> vectors;
  std::vector<Head> heads;
  std::vector<Recurrence> recurrences;
  size_t state_floats = 0;

  void add_head(int dim, int window) {
    const int padded_dim = round_up(dim, 16);
    const size_t bytes = 2 * (size_t(format.element_bytes) * padded_dim + format.has_scales * sizeof(float));
    heads.push_back({reserve(window, bytes), dim, padded_dim});
  }

  int add_vector(int width) {
    vectors.push_back({reserve(2, sizeof(float) * round_up(width, 16)), width});
    return int(vectors.size()) - 1;
  }

  void add_recurrence(size_t input_floats, size_t floats, Advance advance) {
    recurrences.push_back({reserve(1, sizeof(float) * input_floats), input_floats, state_floats, floats, advance});
    state_floats += floats;
  }

 private:
  Place reserve(int window, size_t slot_bytes) {
    size_t group = 0;
    while (group < groups.size() && groups[group].window != window) group++;
    if (group == groups.size()) groups.push_back({window});
    const Place place{int(group), groups[group].page_bytes};
    groups[group].page_bytes += kPageSlots * slot_bytes;
    return place;
  }
};

}  // namespace forecheck
