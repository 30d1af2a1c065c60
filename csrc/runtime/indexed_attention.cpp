#include "runtime/indexed_attention.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "runtime/dot.h"
#include "runtime/graph.h"
#include "runtime/support.h"

namespace forecheck {
namespace {

// Rows are taken this many at a time, which bounds the memory for their scores and their spans' results.
constexpr int kRowsTogether = 32;
constexpr int kBlocksPerItem = 256;
constexpr int kSpanPages = kSpanPositions / kPageSlots;
// Consecutive slots are copied this many at a time, which is the published model's block size.
constexpr int kRunSlots = 4;

int slot_at(const Row& row, int position) {
  return position < row.trunk_length ? position : row.branch[position - row.trunk_length];
}

// Orders blocks by their scores, which are not negative, and puts the earlier of two equal ones first. Unlike floats,
// these numbers can be sorted even if a score is NaN.
uint64_t rank_of(float score, int block) {
  uint32_t bits;
  std::memcpy(&bits, &score, sizeof bits);
  return uint64_t(~bits) << 32 | uint32_t(block);
}

// Copies consecutive slots of one page to consecutive slots of another. `KvHead` describes the layout.
template <class Element, int kSlots>
void copy_run(const KvHead& source, int from, const KvHead& target, int to) {
  const auto page = [](const KvHead& head, int slot) {
    return reinterpret_cast<Element*>(head.pages[slot / kPageSlots] + head.offset);
  };
  const Element* const in = page(source, from);
  Element* const out = page(target, to);
  const size_t dim = source.padded_dim, read = from % kPageSlots, written = to % kPageSlots;
  for (size_t d = 0; d < dim; d++)
    std::memcpy(out + d * kPageSlots + written, in + d * kPageSlots + read, kSlots * sizeof(Element));
  std::copy_n(in + (kPageSlots + read) * dim, kSlots * dim, out + (kPageSlots + written) * dim);
  if constexpr (sizeof(Element) == 1)
    for (size_t scales : {0, kPageSlots})
      std::memcpy(out + 2 * kPageSlots * dim + (scales + written) * kFloatBytes,
                  in + 2 * kPageSlots * dim + (scales + read) * kFloatBytes, kSlots * kFloatBytes);
}

// Copies `slots`, which ascend, to the first slots of `target`.
template <class Element>
void gather(const KvHead& source, const int* slots, int count, const KvHead& target) {
  const auto fits_page = [](int slot) { return slot % kPageSlots + kRunSlots <= kPageSlots; };
  for (int i = 0; i < count;) {
    const bool is_run = i + kRunSlots <= count && slots[i + kRunSlots - 1] == slots[i] + kRunSlots - 1 &&
                        fits_page(slots[i]) && fits_page(i);
    (is_run ? copy_run<Element, kRunSlots> : copy_run<Element, 1>)(source, slots[i], target, i);
    i += is_run ? kRunSlots : 1;
  }
}

}  // namespace

void Indexer::store(const Pass& pass) const {
  pass.for_rows(keys, [&](int r) {
    std::copy_n(pass.at(keys, r), keys.width, pass.rows[r].sequence->hidden_state(cached_keys, pass.rows[r].slot));
  });
}

std::vector<std::vector<int>> Indexer::choose(const Pass& pass, int first, int end) const {
  const int rows = end - first;
  std::vector<std::vector<int>> chosen(rows);
  std::vector<std::vector<uint64_t>> ranks(rows);
  int most_blocks = 0;
  for (int i = 0; i < rows; i++) {
    const Row& row = pass.rows[first + i];
    ranks[i].resize(blocks(row));
    chosen[i].reserve(std::min(blocks(row), top_blocks) * block_size + block_size);
    most_blocks = std::max(most_blocks, blocks(row));
  }
  const int64_t scored = int64_t(rows) * most_blocks;
  const LoopCost cost{scored * queries.width / 6, int64_t(most_blocks) * keys.width * int64_t(kFloatBytes)};
  // Items that read the same keys are adjacent, to share a core's cache.
  pass.pool.for_each(rows * divide_up(most_blocks, kBlocksPerItem), cost, [&](int item, int) {
    const int i = item % rows, start = item / rows * kBlocksPerItem;
    const Row& row = pass.rows[first + i];
    const float* const heads = pass.at(queries, first + i);
    for (int block = start; block < std::min(start + kBlocksPerItem, blocks(row)); block++) {
      const float* key = row.sequence->hidden_state(cached_keys, slot_at(row, (block + 1) * block_size - 1));
      float score = 0;
      for (int head = 0; head < queries.width; head += keys.width)
        score += std::max(dot(heads + head, key, keys.width), 0.f);
      ranks[i][block] = rank_of(score, block);
    }
  });
  pass.pool.for_each(rows, {scored * 16}, [&](int i, int) {
    const Row& row = pass.rows[first + i];
    const auto best = ranks[i].begin(), rest = best + std::min(blocks(row), top_blocks);
    std::nth_element(best, rest, ranks[i].end());
    std::sort(best, rest, [](uint64_t a, uint64_t b) { return uint32_t(a) < uint32_t(b); });
    const auto take = [&](int block) {
      for (int position = block * block_size; position < std::min((block + 1) * block_size, row.position() + 1);
           position++)
        chosen[i].push_back(slot_at(row, position));
    };
    for (auto rank = best; rank != rest; ++rank) take(int(uint32_t(*rank)));
    take(blocks(row));
  });
  return chosen;
}

void IndexedAttention::operator()(const Pass& pass, const Value& out) const {
  indexer.store(pass);
  if (std::none_of(pass.rows.begin(), pass.rows.end(), [&](const Row& row) { return indexer.drops_tokens(row); }))
    return layer.attend(pass, queries, scale, {}, AttentionView::kHistory, out, {});
  for (int first = 0, rows = pass.count(out); first < rows; first += kRowsTogether)
    attend_chosen(pass, first, indexer.choose(pass, first, std::min(rows, first + kRowsTogether)), out);
}

void IndexedAttention::attend_chosen(const Pass& pass, int first_row, const std::vector<std::vector<int>>& chosen,
                                     const Value& out) const {
  const int rows = int(chosen.size()), dim = layer.head_dim, heads = queries.width / dim, group = heads / layer.heads;
  const auto spans_of = [&](int i) { return divide_up(int(chosen[i].size()), kSpanPositions); };
  int spans = 0;
  int64_t elements = 0;
  for (int i = 0; i < rows; i++)
    spans = std::max(spans, spans_of(i)), elements += 2 * chosen[i].size() * dim * layer.heads;

  // The scratch memory has a span of pages for each thread, and then the results [row, query head, span].
  const size_t page_bytes = kPageSlots * kv_head_bytes(layer.format, dim);
  const size_t pages_bytes = pass.pool.threads() * kSpanPages * page_bytes;
  const size_t stride = sizeof(SpanResult) + kFloatBytes * round_up<size_t>(dim, kHeadPadding);
  pass.scratch.reserve(pages_bytes + size_t(rows) * heads * spans * stride);
  const auto partial = [&](int i, int head, int span) {
    return reinterpret_cast<SpanResult*>(pass.scratch.data() + pages_bytes +
                                         ((size_t(i) * heads + head) * spans + span) * stride);
  };

  const LoopCost cost{elements * group / 12, elements * layer.format.element_bytes};
  // The same span of neighbouring rows lies in nearly the same pages, so those items are adjacent.
  pass.pool.for_each(layer.heads * spans * rows, cost, [&](int item, int thread) {
    const int i = item % rows, span = item / rows % spans, kv_head = item / rows / spans;
    const int start = span * kSpanPositions, count = std::min(int(chosen[i].size()) - start, kSpanPositions);
    if (count <= 0) return;
    std::byte* pages[kSpanPages];
    for (int page = 0; page < kSpanPages; page++)
      pages[page] = pass.scratch.data() + (thread * kSpanPages + page) * page_bytes;
    const KvHead cached = pass.rows[first_row + i].sequence->head(layer.first_head + kv_head);
    KvHead gathered = cached;
    gathered.pages = pages, gathered.offset = 0;
    (layer.format.has_scales ? gather<int8_t> : gather<Half>)(cached, chosen[i].data() + start, count, gathered);
    for (int head = kv_head * group, end = head + group; head < end;) {
      Query tile[kMaxQueries];
      int members = 0;
      for (; members < kMaxQueries && head < end; head++)
        tile[members++] = {pass.at(queries, first_row + i) + head * dim, count, nullptr, 0, 0, partial(i, head, span)};
      layer.format.attend(gathered, tile, members, 0, scale);
    }
  });
  pass.pool.for_each(rows * heads, {int64_t(rows) * queries.width * spans / 4}, [&](int item, int) {
    const int i = item / heads, head = item % heads;
    layer.kernels.merge(partial(i, head, 0), stride, spans_of(i), scale, -INFINITY, dim,
                        pass.at(out, first_row + i) + head * dim);
  });
}

int Graph::attend_indexed(int queries_number, int keys_number, int values_number, int head_dim, float scale,
                          int index_queries, int index_keys, int block_size, int top_blocks) {
  const Value queries = value(queries_number), keys = value(keys_number), values = value(values_number);
  Indexer indexer{value(index_queries), value(index_keys), block_size, top_blocks, 0};
  for (const Value& input : {queries, keys, values, indexer.queries, indexer.keys})
    require(!input.wanted_only, "attend_indexed needs every row of the batch");
  require(queries.width % keys.width == 0 && indexer.queries.width % indexer.keys.width == 0 && scale > 0,
          "attend_indexed needs the same number of query heads for each key head, and a positive scale");
  require(block_size > 0 && block_size <= kMaxSize && top_blocks > 0, "attend_indexed needs to choose some blocks");
  const KvLayer layer = add_layer(cache_format_, keys, values, head_dim, std::nullopt);
  indexer.cached_keys = layout_.add_hidden_state(indexer.keys.width, layer.window);
  record_store(layer, keys, values);
  const IndexedAttention attention{layer, indexer, hadamard(queries, layer), scale};
  return record_run({attention.queries, indexer.queries, indexer.keys}, queries.width, false, attention);
}

}  // namespace forecheck
