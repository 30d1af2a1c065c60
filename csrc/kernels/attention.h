// Attention over a 16-bit cache. A score is one sum over the head's dimensions, and an output one
// sum over the query's history in order, so neither depends on where a token is stored.
#pragma once

FORECHECK_INLINE Half* page_keys(const CachedHead& head, int page) { return head.pages[page] + head.offset; }

FORECHECK_INLINE Half* slot_value(const CachedHead& head, int slot) {
  return page_keys(head, slot / kPageSlots) + (kPageSlots + slot % kPageSlots) * head.padded_dim;
}

// Saturates, since one infinite key would ruin every later token. NaN passes through.
FORECHECK_INLINE Halves to_cache(const float* source, int count) {
  return to_f16(lesser(splat(65504.f), greater(splat(-65504.f), first_lanes(load<Floats>(source), count, 0))));
}

static void store_key_value(const CachedHead& head, int slot, const float* key, const float* value) {
  Half* keys = page_keys(head, slot / kPageSlots) + slot % kPageSlots;
  for (int d = 0; d < head.dim; d += kLanes) {
    const Halves rounded = to_cache(key + d, head.dim - d);
    for (int lane = 0; lane < kLanes; lane++) keys[(d + lane) * kPageSlots] = rounded[lane];
    store(slot_value(head, slot) + d, to_cache(value + d, head.dim - d));
  }
}

// totals[q] += factors[q][first + i] * cached[i], for each i < count in order. Meanwhile it
// fetches as much of `ahead`.
template <int kQueries, int kVectors>
FORECHECK_INLINE void add_weighted(Floats (*totals)[kVectors], const float* const* factors, int first,
                                   const Half* cached, int stride, int count, const Half* ahead) {
  for (int i = 0; i < count; i++) {
    Floats vectors[kVectors];
    FORECHECK_UNROLL
    for (int v = 0; v < kVectors; v++) {
      if (v * kLanes * sizeof(Half) % kCacheLine == 0) __builtin_prefetch(ahead + i * stride + v * kLanes, 0, 2);
      vectors[v] = F16::read(cached + i * stride + v * kLanes);
    }
    FORECHECK_UNROLL
    for (int q = 0; q < kQueries; q++) {
      FORECHECK_UNROLL
      for (int v = 0; v < kVectors; v++) totals[q][v] = fused(vectors[v], splat(factors[q][first + i]), totals[q][v]);
    }
  }
}

// Scores every slot from `first` to `slots`, seen or not: picking afterwards is cheaper than masking.
template <int kQueries>
static void score_slots(const CachedHead& head, const Query* queries, int first, int slots, float* const* scores) {
  constexpr int kSlots = kAttentionVectors * kLanes;
  const float* vectors[kQueries];
  for (int q = 0; q < kQueries; q++) vectors[q] = queries[q].vector;
  for (int slot = first - first % kSlots; slot < slots; slot += kSlots) {
    const int page = slot / kPageSlots, column = slot % kPageSlots;
    const Half* ahead =
        (page + 1) * kPageSlots < slots ? page_keys(head, page + 1) : slot_value(head, first - first % kPageSlots);
    Floats totals[kQueries][kAttentionVectors] = {};
    add_weighted<kQueries>(totals, vectors, 0, page_keys(head, page) + column, kPageSlots, head.dim, ahead + column);
    FORECHECK_UNROLL
    for (int q = 0; q < kQueries; q++) {
      FORECHECK_UNROLL
      for (int v = 0; v < kAttentionVectors; v++) store(scores[q] + slot + v * kLanes, totals[q][v]);
    }
  }
}

// Turns scores by slot into unnormalised weights by position. Returns their sum.
static float weigh_history(const Query& query, float scale, float* scores) {
  for (int i = 0; i < query.branch_length; i++) scores[query.trunk + i] = scores[query.branch[i]];
  const int length = query.trunk + query.branch_length - query.first;
  scores += query.first;
  Floats best = splat(-kInfinity);
  for (int i = 0; i < length; i += kLanes)
    best = greater(best, first_lanes(load<Floats>(scores + i), length - i, -kInfinity));
  const float top = largest_lane(best);
  return ordered_sum(length, [=](int i) {
    const Floats weights = exp_negative((load<Floats>(scores + i) - top) * scale);
    store(scores + i, weights);
    return weights;
  });
}

// Adds one query's values at positions [begin, end), as far as its history goes.
template <int kVectors>
FORECHECK_INLINE void mix_alone(const CachedHead& head, const Query& query, const float* weights, int begin, int end,
                                int d, Floats (*totals)[kVectors]) {
  for (int position = begin; position < lesser(end, query.trunk + query.branch_length); position++) {
    const Half* value = slot_value(head, position < query.trunk ? position : query.branch[position - query.trunk]) + d;
    add_weighted<1>(totals, &weights, position, value, 0, 1, value);
  }
}

// Dimensions [d, d + kVectors * kLanes) of each query's output.
template <int kQueries, int kVectors>
static void mix_values(const CachedHead& head, const Query* queries, const float* const* weights, const float* sums,
                       int d) {
  // The slots that all the queries see, which are read once.
  int begin = 0, end = queries[0].trunk;
  for (int q = 0; q < kQueries; q++) begin = greater(begin, queries[q].first), end = lesser(end, queries[q].trunk);
  Floats totals[kQueries][kVectors] = {};
  FORECHECK_UNROLL
  for (int q = 0; q < kQueries; q++) mix_alone(head, queries[q], weights[q], queries[q].first, begin, d, totals + q);
  for (int slot = begin, next; slot < end; slot = next) {
    next = lesser(end, slot - slot % kPageSlots + kPageSlots);
    const Half* ahead = slot_value(head, next < end ? next : slot) + d;
    add_weighted<kQueries>(totals, weights, slot, slot_value(head, slot) + d, head.padded_dim, next - slot, ahead);
  }
  FORECHECK_UNROLL
  for (int q = 0; q < kQueries; q++) {
    const Query& query = queries[q];
    mix_alone(head, query, weights[q], greater(begin, end), INT32_MAX, d, totals + q);
    float out[kVectors * kLanes];
    FORECHECK_UNROLL
    for (int v = 0; v < kVectors; v++) store(out + v * kLanes, totals[q][v] / sums[q]);
    // The next head's output follows at once, and may be another thread's.
    __builtin_memcpy(query.out + d, out, lesser(kVectors * kLanes, head.dim - d) * sizeof(float));
  }
}

template <int kQueries = kMaxQueries>
static void attend(const CachedHead& head, const Query* queries, int count, float scale, float* scratch,
                   size_t scratch_stride) {
  if constexpr (kQueries > 1)
    if (count < kQueries) return attend<kQueries - 1>(head, queries, count, scale, scratch, scratch_stride);
  float* scores[kQueries];
  float sums[kQueries];
  int first = queries[0].first, slots = 0;
  for (int q = 0; q < kQueries; q++) {
    const Query& query = queries[q];
    scores[q] = scratch + q * scratch_stride;
    first = lesser(first, query.first);
    slots = greater(slots, query.branch_length ? query.branch[query.branch_length - 1] + 1 : query.trunk);
  }
  score_slots<kQueries>(head, queries, first, slots, scores);
  for (int q = 0; q < kQueries; q++) sums[q] = weigh_history(queries[q], scale, scores[q]);
  int d = 0;
  for (; d + kAttentionVectors * kLanes <= head.dim; d += kAttentionVectors * kLanes)
    mix_values<kQueries, kAttentionVectors>(head, queries, scores, sums, d);
  for (; d < head.dim; d += kLanes) mix_values<kQueries, 1>(head, queries, scores, sums, d);
}
