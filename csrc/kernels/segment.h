// A segment is kSegmentColumns consecutive values of one row: the unit in which rows are converted.
#pragma once

constexpr int kSegmentVectors = kSegmentColumns / kLanes;

struct Segment {
  Floats vectors[kSegmentVectors];

  float abs_max() const {
    Floats largest = magnitude(vectors[0]);
    for (int v = 1; v < kSegmentVectors; v++) largest = max_of(largest, magnitude(vectors[v]));
    return reduce_max(largest);
  }

  // Returns zero if all the values are finite, and NaN otherwise.
  float nan_check() const {
    Floats zeros = {};
    for (Floats v : vectors) zeros += v * 0.f;
    return reduce_sum(zeros);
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

// Quantises a segment by GGUF's rule for Q8_0.
FORECHECK_INLINE void quantise_q8_0(const Segment& segment, float scale, int8_t* levels) {
  const float inverse = inverse_or_zero(scale);
  for (int v = 0; v < kSegmentVectors; v++) store_bytes(levels + v * kLanes, round_away(segment.vectors[v] * inverse));
}
