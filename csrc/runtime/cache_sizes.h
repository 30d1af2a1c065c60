// The bytes that each kind of layer caches. Python plans memory with these before it loads a model.
#pragma once

#include <string>
#include <utility>

#include "kernels/kernels.h"
#include "runtime/support.h"

namespace forecheck {

using RecurrentBytes = std::pair<size_t, size_t>;  // for each slot's inputs, and for the one state

constexpr size_t kFloatBytes = sizeof(float), kHeadPadding = 16;

const CacheFormat& find_cache_format(const Kernels& kernels, const std::string& name);

// One slot's key and value.
inline size_t kv_head_bytes(const CacheFormat& format, size_t dim) {
  return (format.is_latent ? 1 : 2) *
         (format.element_bytes * round_up(dim, kHeadPadding) + format.has_scales * kFloatBytes);
}

inline size_t hidden_state_bytes(size_t width) { return kFloatBytes * round_up(width, kHeadPadding); }

inline RecurrentBytes convolution_bytes(size_t width, size_t taps) {
  const size_t input = kFloatBytes * round_up<size_t>(width, kRowPadding);
  return {input, (taps - 1) * input};
}

// A slot's inputs to one head of linear attention are its value, padded, and then its key, decay and beta.
inline RecurrentBytes linear_head_bytes(size_t key_dim, size_t value_dim) {
  const size_t value = kFloatBytes * round_up<size_t>(value_dim, kSegmentColumns);
  return {value + kFloatBytes * (key_dim + 2), key_dim * value};
}

}  // namespace forecheck
