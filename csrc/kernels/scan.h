// Scans of one row of logits, for the sampler. The row has no padding.
#pragma once

FORECHECK_INLINE float segment_max(const float* x) {
  Floats best = load<Floats>(x);
  for (int i = kLanes; i < kSegmentColumns; i += kLanes) best = max_of(best, load<Floats>(x + i));
  return reduce_max(best);
}

static float max_value(const float* x, int size) {
  float best = -kInfinity;
  int i = 0;
  for (; i + kSegmentColumns <= size; i += kSegmentColumns) best = max_of(segment_max(x + i), best);
  for (; i < size; i++) best = max_of(x[i], best);
  return best;
}

static int indices_at_least(const float* x, int size, float threshold, int32_t* ids) {
  int count = 0;
  for (int start = 0; start < size; start += kSegmentColumns) {
    const int end = min_of(size, start + kSegmentColumns);
    if (end - start == kSegmentColumns && segment_max(x + start) < threshold) continue;
    for (int i = start; i < end; i++) ids[count] = i, count += x[i] >= threshold;
  }
  return count;
}

// The sums of short runs are added as doubles, so that the many small terms are not rounded away.
static double sum_exp(const float* x, int size, float best, float factor) {
  constexpr int kRun = 512;
  const auto weigh = [=](Floats v) { return exp_negative((v - best) * factor); };
  double total = 0;
  for (int start = 0; start < size; start += kRun) {
    float padded[kRun];
    const float* run = x + start;
    if (size - start < kRun) {
      for (int i = 0; i < kRun; i++) padded[i] = i < size - start ? run[i] : -kInfinity;
      run = padded;
    }
    total += ordered_sum(kRun, [=](int i) { return weigh(load<Floats>(run + i)); });
  }
  return total;
}
