// Argument checks and sizes, for the whole runtime.
#pragma once

#include <cstddef>
#include <stdexcept>

namespace forecheck {

// The limit on every width, vocabulary and count, so that sums and small multiples of them fit an int.
constexpr int kMaxSize = 1 << 24;

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

template <class T>
constexpr T divide_up(T count, T unit) {
  return (count + unit - 1) / unit;
}

template <class T>
constexpr T round_up(T count, T unit) {
  return divide_up(count, unit) * unit;
}

}  // namespace forecheck
