// Attention over one span of positions, and the merging of spans. A score is one sum over the head's dimensions, and a
// span's result one sum over its positions in order, so neither depends on the slot in which a token is stored.
#pragma once

FORECHECK_INLINE float* value_sums(SpanResult* partial) { return reinterpret_cast<float*>(partial + 1); }

// The number of vectors that a tile of queries handles at once: as many as fit the accumulator registers.
constexpr int vectors_per_tile(int queries) {
  int vectors = kLanes > 8 ? kPageSlots / kLanes : 8;
  while (vectors * queries > kAttentionAccumulators) vectors /= 2;
  return vectors;
}

template <class Cache>
struct Attention {
  using Element = typename Cache::Element;
  // A score for each position of a span. The padding keeps the queries' rows off the same CPU cache sets.
  using Scores = float[kSpanPositions + kRowPadding];

  // Pages [first, end) are read: all their keys, and then all their values. `last` is the history's last page.
  struct PageRange {
    const KvHead& head;
    int first, end, last;
  };

  // Prefetches half a page while the keys or the values of one page are read. Each stream fetches its own part of a
  // different later half, so every half is fetched in one long run.
  struct PagePrefetcher {
    uintptr_t streams[kStreams];

    PagePrefetcher(const PageRange& range, int page, bool values) {
      const int half_size = kPageSlots * range.head.padded_dim, pages = range.end - range.first;
      for (int stream = 0; stream < kStreams; stream++) {
        const int later = page + (values ? pages : 0) + kStreams - stream;
        const Element* half = Cache::keys(range.head, later < range.end           ? later
                                                      : later < range.end + pages ? later - pages
                                                                                  : min_of(later - pages, range.last));
        if (later >= range.end && later < range.end + pages) half += half_size;
        streams[stream] = reinterpret_cast<uintptr_t>(half + stream * half_size / kStreams);
      }
    }

    template <int kBytes>
    __attribute__((always_inline)) void fetch(int stream) {
      for (int i = 0; i < kBytes; i += kCacheLine) prefetch(streams[stream] + i);
      streams[stream] += kBytes;
    }
  };

  // Latents are scored in the order in which they lie, and are still in the CPU cache when they are read as values.
  struct NoPrefetcher {
    NoPrefetcher(const PageRange&, int, bool) {}

    template <int kBytes>
    void fetch(int) {}
  };

  using Prefetcher = std::conditional_t<Cache::kIsLatent, NoPrefetcher, PagePrefetcher>;

  FORECHECK_INLINE int length(const Query& query) { return query.trunk_length + query.branch_length; }

  FORECHECK_INLINE int slot_at(const Query& query, int position) {
    return position < query.trunk_length ? position : query.branch[position - query.trunk_length];
  }

  // totals[q] += factor(q, i) * cached[i * stride], for each i < count in order.
  template <int kQueries, int kVectors, class Factor>
  FORECHECK_INLINE void add_weighted(Floats (&totals)[kQueries][kVectors], const Factor& factor, const Element* cached,
                                     size_t stride, size_t count, Prefetcher& ahead) {
    const auto add = [&](size_t i) __attribute__((always_inline)) {
      const auto term = [&](int q, int v) __attribute__((always_inline)) {
        totals[q][v] = mul_add(Cache::read(cached + v * kLanes), splat(factor(q, i)), totals[q][v]);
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

  // Scores every slot of the range before `end`, visible or not: gathering afterwards is cheaper than masking.
  template <int kQueries>
  __attribute__((flatten, noinline)) static void score_slots(const PageRange& range, const Query* queries, int end,
                                                             Scores* scores) {
    constexpr int kVectors = vectors_per_tile(kQueries);
    const float* vectors[kQueries];
    for (int q = 0; q < kQueries; q++) vectors[q] = queries[q].vector;
    for (int page = range.first; page < range.end; page++) {
      Prefetcher ahead(range, page, false);
      for (int slot = page * kPageSlots; slot < min_of(end, (page + 1) * kPageSlots); slot += kVectors * kLanes) {
        Floats totals[kQueries][kVectors] = {};
        add_weighted(
            totals, [&](int q, size_t d) { return vectors[q][d]; }, Cache::keys(range.head, page) + slot % kPageSlots,
            kPageSlots, range.head.dim, ahead);
        for_tile<kQueries, kVectors>([&](int q, int v) {
          if constexpr (Cache::kHasScales)
            totals[q][v] *= load<Floats>(Cache::key_scale(range.head, slot) + v * kLanes);
          store(scores[q] + slot % kSpanPositions + v * kLanes, totals[q][v]);
        });
      }
    }
  }

  // The same for latents, whose dimensions lie along the lanes. A tile of slots never crosses a page's end.
  template <int kQueries>
  __attribute__((flatten, noinline)) static void score_latents(const PageRange& range, const Query* queries, int end,
                                                               Scores* scores) {
    constexpr int kSlots = 2 * kQueries * kSumVectors <= kAttentionAccumulators ? 2 : 1;
    const int dim = range.head.dim;
    const float* vectors[kQueries];
    for (int q = 0; q < kQueries; q++) vectors[q] = queries[q].vector;
    for (int slot = range.first * kPageSlots; slot < min_of(end, range.end * kPageSlots); slot += kSlots) {
      const Element* const latents = Cache::value(range.head, slot);
      Floats sums[kQueries][kSlots][kSumVectors] = {};
      for (int d = 0; d < dim; d += kSumLanes)
        for_tile<kSlots * kSumVectors, kQueries>([&](int i, int q) {
          const int s = i / kSumVectors, v = i % kSumVectors, at = d + v * kLanes;
          sums[q][s][v] = mul_add(Cache::read(latents + s * dim + at), load<Floats>(vectors[q] + at), sums[q][s][v]);
        });
      for_tile<kQueries, kSlots>([&](int q, int s) { scores[q][slot % kSpanPositions + s] = total_of(sums[q][s]); });
    }
  }

  // Copies a branch's scores from the span of slots at `from` to their positions in the span at `start`.
  static void gather_branch_scores(const Query& query, int start, int from, const float* by_slot, float* by_position) {
    const int end = min_of(start + kSpanPositions, length(query));
    for (int position = max_of(start, max_of(query.window_start, query.trunk_length)); position < end; position++)
      if (const int index = slot_at(query, position) - from; index >= 0 && index < kSpanPositions)
        by_position[position - start] = by_slot[index];
  }

  // Turns the scores of positions [first, end) into unnormalised softmax weights, times any scales of the values.
  __attribute__((noinline)) static void to_softmax_weights(const KvHead& head, const Query& query, int first, int end,
                                                           float scale, float* scores) {
    const int count = end - first;
    store(scores + count, splat(-kInfinity));
    Floats best[2] = {splat(-kInfinity), splat(-kInfinity)};
    store(scores + count + kLanes, best[0]);
    for (int i = 0; i < count; i += 2 * kLanes)
      for (int v = 0; v < 2; v++) best[v] = max_of(best[v], load<Floats>(scores + i + v * kLanes));
    const float max_score = reduce_max(max_of(best[0], best[1]));
    *query.partial = {max_score, ordered_sum(count, [=](int i) {
                        const Floats weights = exp_negative((load<Floats>(scores + i) - max_score) * scale);
                        store(scores + i, weights);
                        return weights;
                      })};
    if constexpr (Cache::kHasScales)
      for (int position = first, run; position < end; position += run) {
        run = max_of(1, min_of(min_of(end, query.trunk_length) - position, kPageSlots - position % kPageSlots));
        const float* scales = Cache::key_scale(head, slot_at(query, position)) + kPageSlots;
        for (int i = 0; i < run; i++) scores[position - first + i] *= scales[i];
      }
  }

  // Adds the weighted values that one query sees at positions [begin, end) of a span.
  __attribute__((noinline)) static void add_query_values(const KvHead& head, const Query& query, const Scores& weights,
                                                         int begin, int end) {
    float* const sums = value_sums(query.partial);
    for (int position = max_of(begin, query.window_start); position < min_of(end, length(query)); position++) {
      const Element* value = Cache::value(head, slot_at(query, position));
      const Floats weight = splat(weights[position % kSpanPositions]);
      for (int d = 0; d < head.dim; d += kLanes)
        store(sums + d, mul_add(Cache::read(value + d), weight, load<Floats>(sums + d)));
    }
  }

  // Adds the weighted values of slots [begin, end), which lie in one page, to each query's dimensions from `d` on.
  template <int kQueries, int kVectors = vectors_per_tile(kQueries)>
  FORECHECK_INLINE void add_shared_values(const KvHead& head, const Query* queries, const Scores* weights, int begin,
                                          int end, int d, Prefetcher& ahead) {
    const auto sums = [&](int q, int v) { return value_sums(queries[q].partial) + d + v * kLanes; };
    const size_t first = begin % kSpanPositions;
    for (; d + (kVectors - 1) * kLanes < head.dim; d += kVectors * kLanes) {
      Floats totals[kQueries][kVectors];
      for_tile<kQueries, kVectors>([&](int q, int v) { totals[q][v] = load<Floats>(sums(q, v)); });
      add_weighted(
          totals, [&](int q, size_t i) { return weights[q][first + i]; }, Cache::value(head, begin) + d,
          head.padded_dim, end - begin, ahead);
      for_tile<kQueries, kVectors>([&](int q, int v) { store(sums(q, v), totals[q][v]); });
    }
    if constexpr (kVectors > 1) add_shared_values<kQueries, 1>(head, queries, weights, begin, end, d, ahead);
  }

  template <int kQueries>
  __attribute__((flatten, noinline)) static void add_tile_values(const PageRange& range, const Query* queries,
                                                                 int start, const Scores* weights) {
    // Slots [begin, end) are visible to all the queries, so their values are read only once.
    int begin = start, end = start + kSpanPositions;
    for (int q = 0; q < kQueries; q++)
      begin = max_of(begin, queries[q].window_start), end = min_of(end, queries[q].trunk_length);
    for (int q = 0; q < kQueries; q++) {
      __builtin_memset(value_sums(queries[q].partial), 0, range.head.padded_dim * sizeof(float));
      add_query_values(range.head, queries[q], weights[q], start, begin);
    }
    for (int slot = begin, next; slot < end; slot = next) {
      next = min_of(end, slot - slot % kPageSlots + kPageSlots);
      Prefetcher ahead(range, slot / kPageSlots, true);
      add_shared_values<kQueries>(range.head, queries, weights, slot, next, 0, ahead);
    }
    for (int q = 0; q < kQueries; q++)
      add_query_values(range.head, queries[q], weights[q], max_of(begin, end), start + kSpanPositions);
  }

  template <int kQueries>
  static void attend_tile(const KvHead& head, const Query* queries, int start, float scale) {
    const int stop = start + kSpanPositions;
    int first = stop, end = 0, last = 0;  // slot indices, which on a branch are larger than positions
    for (int q = 0; q < kQueries; q++) {
      const Query& query = queries[q];
      first = min_of(first, max_of(start, query.window_start));
      end = max_of(end, slot_at(query, min_of(stop, length(query)) - 1) + 1);
      last = max_of(last, slot_at(query, length(query) - 1));
    }
    const auto range = [&](int from) {
      return PageRange{head, max_of(from, first) / kPageSlots,
                       divide_up(min_of(end, from + kSpanPositions), kPageSlots), last / kPageSlots};
    };
    alignas(64) Scores scores[kQueries], later_scores[kQueries];
    for (int from = start; from < end; from += kSpanPositions) {
      Scores* const by_slot = from == start ? scores : later_scores;
      if constexpr (Cache::kIsLatent)
        score_latents<kQueries>(range(from), queries, end, by_slot);
      else
        score_slots<kQueries>(range(from), queries, end, by_slot);
      for (int q = 0; q < kQueries; q++) gather_branch_scores(queries[q], start, from, by_slot[q], scores[q]);
    }
    for (int q = 0; q < kQueries; q++) {
      const int own_first = max_of(start, queries[q].window_start);
      to_softmax_weights(head, queries[q], own_first, min_of(stop, length(queries[q])), scale,
                         scores[q] + own_first - start);
    }
    add_tile_values<kQueries>(range(start), queries, start, scores);
  }

  static void attend(const KvHead& head, const Query* queries, int count, int span, float scale) {
    dispatch_constant<1, kMaxQueries>(
        count, [&](auto constant) { attend_tile<constant>(head, queries, span * kSpanPositions, scale); });
  }

  static constexpr CacheFormat format(const char* name) {
    return {name, sizeof(Element), Cache::kHasScales, Cache::kIsLatent, Cache::store_slot, Cache::move, attend};
  }
};

static void merge_spans(SpanResult* first, size_t stride, int spans, float scale, float sink, int dim, float* out) {
  const auto partial = [&](int span) { return first + span * (stride / sizeof(SpanResult)); };
  float max_score = first->max_score;
  for (int span = 1; span < spans; span++) max_score = max_of(max_score, partial(span)->max_score);
  const float sink_gap = sink - max_score * scale, ratio = exp_negative(-magnitude(splat(sink_gap)))[0];
  float sum = sink_gap > 0 ? 1 / ratio : ratio;
  float* const total = value_sums(first);
  for (int span = 0; span < spans; span++) {
    const Floats weight = exp_negative(splat((partial(span)->max_score - max_score) * scale));
    sum += weight[0] * partial(span)->weight_sum;
    for (int d = 0; d < dim; d += kLanes)
      store(total + d,
            mul_add(load<Floats>(value_sums(partial(span)) + d), weight, span ? load<Floats>(total + d) : Floats{}));
  }
  // No padding is written: the next head's output follows at once, and may be another thread's.
  for (int d = 0; d < dim; d++) out[d] = total[d] / sum;
}
