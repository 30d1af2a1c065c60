// Attention over one span of positions, and the joining of spans. A score is one sum over the head's dimensions, and
// a span's result one sum over its positions in order, so neither depends on where a token is stored.
#pragma once

FORECHECK_INLINE float* mixed_values(Partial* partial) { return reinterpret_cast<float*>(partial + 1); }

// How many vectors a tile of queries takes at once: as many as the registers hold sums for.
constexpr int vectors_for(int queries) {
  int vectors = kLanes > 8 ? kPageSlots / kLanes : 8;
  while (vectors * queries > kAttentionSums) vectors /= 2;
  return vectors;
}

template <class Cache>
struct Attention {
  using Element = typename Cache::Element;
  // For each position of a span. The padding keeps the rows from falling on the same cache sets.
  using Scores = float[kSpanPositions + kRowPadding];

  // Pages [first, end) are read, their keys and then their values. The history goes on as far as `last`.
  struct Walk {
    const CachedHead& head;
    int first, end, last;
  };

  // The memory to fetch while the keys or the values of one page are read: half a page at a time. Each stream fetches
  // its own part of a different later half, so every half is fetched in one long run.
  struct Lookahead {
    uintptr_t streams[kStreams];

    Lookahead(const Walk& walk, int page, bool values) {
      const int half_size = kPageSlots * walk.head.padded_dim, pages = walk.end - walk.first;
      for (int stream = 0; stream < kStreams; stream++) {
        const int later = page + (values ? pages : 0) + kStreams - stream;
        const Element* half = Cache::keys(walk.head, later < walk.end           ? later
                                                     : later < walk.end + pages ? later - pages
                                                                                : lesser(later - pages, walk.last));
        if (later >= walk.end && later < walk.end + pages) half += half_size;
        streams[stream] = reinterpret_cast<uintptr_t>(half + stream * half_size / kStreams);
      }
    }

    template <int kBytes>
    __attribute__((always_inline)) void fetch(int stream) {
      for (int i = 0; i < kBytes; i += kCacheLine) prefetch(streams[stream] + i);
      streams[stream] += kBytes;
    }
  };

  FORECHECK_INLINE int length(const Query& query) { return query.trunk + query.branch_length; }

  FORECHECK_INLINE int slot_at(const Query& query, int position) {
    return position < query.trunk ? position : query.branch[position - query.trunk];
  }

  // totals[q] += factor(q, i) * cached[i * stride], for each i < count in order.
  template <int kQueries, int kVectors, class Factor>
  FORECHECK_INLINE void add_weighted(Floats (&totals)[kQueries][kVectors], const Factor& factor, const Element* cached,
                                     size_t stride, size_t count, Lookahead& ahead) {
    const auto add = [&](size_t i) __attribute__((always_inline)) {
      const auto term = [&](int q, int v) __attribute__((always_inline)) {
        totals[q][v] = fused(Cache::read(cached + v * kLanes), splat(factor(q, i)), totals[q][v]);
      };
      // The shorter side of the tile stays in registers.
      if constexpr (kQueries > kVectors)
        for_tile<kQueries, kVectors>(term);
      else
        for_tile<kVectors, kQueries>([&](int v, int q) { term(q, v); });
      cached += stride;
    };
    size_t i = 0;
    for (; i + kStreams <= count; i += kStreams) {
      FORECHECK_UNROLL
      for (int stream = 0; stream < kStreams; stream++) {
        ahead.template fetch<sizeof(Element) * kLanes * kVectors>(stream);
        add(i + stream);
      }
    }
    for (; i < count; i++) add(i);
  }

  // Scores every slot of the walk's pages before `end`, seen or not: picking afterwards is cheaper than masking.
  template <int kQueries>
  __attribute__((flatten, noinline)) static void score_slots(const Walk& walk, const Query* queries, int end,
                                                             Scores* scores) {
    constexpr int kVectors = vectors_for(kQueries);
    const float* vectors[kQueries];
    for (int q = 0; q < kQueries; q++) vectors[q] = queries[q].vector;
    for (int page = walk.first; page < walk.end; page++) {
      Lookahead ahead(walk, page, false);
      for (int slot = page * kPageSlots; slot < lesser(end, (page + 1) * kPageSlots); slot += kVectors * kLanes) {
        Floats totals[kQueries][kVectors] = {};
        add_weighted(
            totals, [&](int q, size_t d) { return vectors[q][d]; }, Cache::keys(walk.head, page) + slot % kPageSlots,
            kPageSlots, walk.head.dim, ahead);
        for_tile<kQueries, kVectors>([&](int q, int v) {
          if constexpr (Cache::kHasScales) totals[q][v] *= load<Floats>(Cache::key_scale(walk.head, slot) + v * kLanes);
          store(scores[q] + slot % kSpanPositions + v * kLanes, totals[q][v]);
        });
      }
    }
  }

  // Gives the positions of a branch in the span at `start` their scores, from those of the slots at `from`.
  static void pick_branch(const Query& query, int start, int from, const float* by_slot, float* by_position) {
    const int end = lesser(start + kSpanPositions, length(query));
    for (int position = greater(start, greater(query.first, query.trunk)); position < end; position++)
      if (const int index = slot_at(query, position) - from; index >= 0 && index < kSpanPositions)
        by_position[position - start] = by_slot[index];
  }

  // Turns the scores of positions [first, end) into what their stored values are multiplied by.
  __attribute__((noinline)) static void weigh(const CachedHead& head, const Query& query, int first, int end,
                                              float scale, float* scores) {
    const int count = end - first;
    store(scores + count, splat(-kInfinity));
    Floats best[2] = {splat(-kInfinity), splat(-kInfinity)};
    store(scores + count + kLanes, best[0]);
    for (int i = 0; i < count; i += 2 * kLanes)
      for (int v = 0; v < 2; v++) best[v] = greater(best[v], load<Floats>(scores + i + v * kLanes));
    const float top = largest_lane(greater(best[0], best[1]));
    *query.partial = {top, ordered_sum(count, [=](int i) {
                        const Floats weights = exp_negative((load<Floats>(scores + i) - top) * scale);
                        store(scores + i, weights);
                        return weights;
                      })};
    if constexpr (Cache::kHasScales)
      for (int position = first, run; position < end; position += run) {
        run = greater(1, lesser(lesser(end, query.trunk) - position, kPageSlots - position % kPageSlots));
        const float* scales = Cache::key_scale(head, slot_at(query, position)) + kPageSlots;
        for (int i = 0; i < run; i++) scores[position - first + i] *= scales[i];
      }
  }

  // Adds one query's values at positions [begin, end) of a span, as far as it sees them.
  __attribute__((noinline)) static void mix_alone(const CachedHead& head, const Query& query, const Scores& weights,
                                                  int begin, int end) {
    float* const mixed = mixed_values(query.partial);
    for (int position = greater(begin, query.first); position < lesser(end, length(query)); position++) {
      const Element* value = Cache::value(head, slot_at(query, position));
      const Floats weight = splat(weights[position % kSpanPositions]);
      for (int d = 0; d < head.dim; d += kLanes)
        store(mixed + d, fused(Cache::read(value + d), weight, load<Floats>(mixed + d)));
    }
  }

  // Adds the values of slots [begin, end), which lie in one page, to each query's dimensions from `d` on.
  template <int kQueries, int kVectors = vectors_for(kQueries)>
  FORECHECK_INLINE void mix_together(const CachedHead& head, const Query* queries, const Scores* weights, int begin,
                                     int end, int d, Lookahead& ahead) {
    const auto mixed = [&](int q, int v) { return mixed_values(queries[q].partial) + d + v * kLanes; };
    const size_t first = begin % kSpanPositions;
    for (; d + (kVectors - 1) * kLanes < head.dim; d += kVectors * kLanes) {
      Floats totals[kQueries][kVectors];
      for_tile<kQueries, kVectors>([&](int q, int v) { totals[q][v] = load<Floats>(mixed(q, v)); });
      add_weighted(
          totals, [&](int q, size_t i) { return weights[q][first + i]; }, Cache::value(head, begin) + d,
          head.padded_dim, end - begin, ahead);
      for_tile<kQueries, kVectors>([&](int q, int v) { store(mixed(q, v), totals[q][v]); });
    }
    if constexpr (kVectors > 1) mix_together<kQueries, 1>(head, queries, weights, begin, end, d, ahead);
  }

  template <int kQueries>
  __attribute__((flatten, noinline)) static void mix_values(const Walk& walk, const Query* queries, int start,
                                                            const Scores* weights) {
    // The slots that all the queries see, which are read once.
    int begin = start, end = start + kSpanPositions;
    for (int q = 0; q < kQueries; q++) begin = greater(begin, queries[q].first), end = lesser(end, queries[q].trunk);
    for (int q = 0; q < kQueries; q++) {
      __builtin_memset(mixed_values(queries[q].partial), 0, walk.head.padded_dim * sizeof(float));
      mix_alone(walk.head, queries[q], weights[q], start, begin);
    }
    for (int slot = begin, next; slot < end; slot = next) {
      next = lesser(end, slot - slot % kPageSlots + kPageSlots);
      Lookahead ahead(walk, slot / kPageSlots, true);
      mix_together<kQueries>(walk.head, queries, weights, slot, next, 0, ahead);
    }
    for (int q = 0; q < kQueries; q++)
      mix_alone(walk.head, queries[q], weights[q], greater(begin, end), start + kSpanPositions);
  }

  template <int kQueries>
  static void attend_tile(const CachedHead& head, const Query* queries, int start, float scale) {
    const int stop = start + kSpanPositions;
    int first = stop, end = 0, last = 0;  // slots: those of a branch lie further on than its positions
    for (int q = 0; q < kQueries; q++) {
      const Query& query = queries[q];
      first = lesser(first, greater(start, query.first));
      end = greater(end, slot_at(query, lesser(stop, length(query)) - 1) + 1);
      last = greater(last, slot_at(query, length(query) - 1));
    }
    const auto walk = [&](int from) {
      return Walk{head, greater(from, first) / kPageSlots, divide_up(lesser(end, from + kSpanPositions), kPageSlots),
                  last / kPageSlots};
    };
    alignas(64) Scores scores[kQueries], further[kQueries];
    for (int from = start; from < end; from += kSpanPositions) {
      Scores* const by_slot = from == start ? scores : further;
      score_slots<kQueries>(walk(from), queries, end, by_slot);
      for (int q = 0; q < kQueries; q++) pick_branch(queries[q], start, from, by_slot[q], scores[q]);
    }
    for (int q = 0; q < kQueries; q++) {
      const int own_first = greater(start, queries[q].first);
      weigh(head, queries[q], own_first, lesser(stop, length(queries[q])), scale, scores[q] + own_first - start);
    }
    mix_values<kQueries>(walk(start), queries, start, scores);
  }

  static void attend(const CachedHead& head, const Query* queries, int count, int span, float scale) {
    with_constant<1, kMaxQueries>(
        count, [&](auto constant) { attend_tile<constant>(head, queries, span * kSpanPositions, scale); });
  }

  static constexpr CacheFormat format(const char* name) {
    return {name, sizeof(Element), Cache::kHasScales, Cache::put, Cache::move, attend};
  }
};

static void merge_spans(Partial* first, size_t stride, int spans, float scale, float sink, int dim, float* out) {
  const auto partial = [&](int span) { return first + span * (stride / sizeof(Partial)); };
  float top = first->top;
  for (int span = 1; span < spans; span++) top = greater(top, partial(span)->top);
  const float lead = sink - top * scale, ratio = exp_negative(-magnitude(splat(lead)))[0];
  float sum = lead > 0 ? 1 / ratio : ratio;
  float* const total = mixed_values(first);
  for (int span = 0; span < spans; span++) {
    const Floats weight = exp_negative(splat((partial(span)->top - top) * scale));
    sum += weight[0] * partial(span)->sum;
    for (int d = 0; d < dim; d += kLanes)
      store(total + d,
            fused(load<Floats>(mixed_values(partial(span)) + d), weight, span ? load<Floats>(total + d) : Floats{}));
  }
  // The next head's output follows at once, and may be another thread's.
  for (int d = 0; d < dim; d++) out[d] = total[d] / sum;
}
