// A segment is kSegmentColumns consecutive values of one row: the unit in which rows are converted.
#pragma once

constexpr int kSegmentVectors = kSegmentColumns / kLanes;

struct Segment {
  Floats vectors[kSegmentVectors];

  float largest_magnitude() const {
    Floats largest = magnitude(vectors[0]);
    for (int v = 1; v < kSegmentVectors; v++) largest = greater(largest, magnitude(vectors[v]));
    return largest_lane(largest);
  }

  // Zero if all values are finite, and NaN otherwise.
  float poison() const {
    Floats zeros = {};
    for (Floats v : vectors) zeros += v * 0.f;
    return lane_sum(zeros);
  }
};

// Reads segment `index` of a row of `columns` values, with zeros past its end.
template <class Type>
FORECHECK_INLINE Segment read_segment(const void* row, int columns, int index) {
  constexpr size_t kSize = sizeof(typename Type::Element);
  const std::byte* source = static_cast<const std::byte*>(row) + index * kSegmentColumns * kSize;
  std::byte padded[kSegmentColumns * kSize];
  if (const int left = columns - index * kSegmentColumns; left < kSegmentColumns) {
    __builtin_memset(padded, 0, sizeof padded);
    __builtin_memcpy(padded, source, left * kSize);
    source = padded;
  }
  Segment segment;
  for (int v = 0; v < kSegmentVectors; v++) segment.vectors[v] = Type::read(source + v * kLanes * kSize);
  return segment;
}

FORECHECK_INLINE float inverse_or_zero(float scale) { return __builtin_fabsf(scale) >= 0x1p-126f ? 1 / scale : 0; }

// GGUF's Q8_0 rule.
FORECHECK_INLINE void quantise_bytes(const Segment& segment, float scale, int8_t* levels) {
  const float inverse = inverse_or_zero(scale);
  for (int v = 0; v < kSegmentVectors; v++) store_bytes(levels + v * kLanes, round_away(segment.vectors[v] * inverse));
}
