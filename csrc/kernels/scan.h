// Scans of one row of logits, which has no padding.
#pragma once

FORECHECK_INLINE float largest_in_segment(const float* x) {
  Floats best = load<Floats>(x);
  for (int i = kLanes; i < kSegmentColumns; i += kLanes) best = greater(best, load<Floats>(x + i));
  return largest_lane(best);
}

static float largest(const float* x, int size) {
  float best = -kInfinity;
  int i = 0;
  for (; i + kSegmentColumns <= size; i += kSegmentColumns) best = greater(largest_in_segment(x + i), best);
  for (; i < size; i++) best = greater(x[i], best);
  return best;
}

static int at_least(const float* x, int size, float floor, int32_t* ids) {
  int count = 0;
  for (int start = 0; start < size; start += kSegmentColumns) {
    const int end = lesser(size, start + kSegmentColumns);
    if (end - start == kSegmentColumns && largest_in_segment(x + start) < floor) continue;
    for (int i = start; i < end; i++) ids[count] = i, count += x[i] >= floor;
  }
  return count;
}

// Short runs are added up in doubles, so that the many small terms are not rounded away.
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
