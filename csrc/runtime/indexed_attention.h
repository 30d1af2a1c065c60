#pragma once

#include <vector>

#include "runtime/attention.h"

namespace forecheck {

// Chooses the tokens that a row attends to. A history is divided into blocks of consecutive positions, and the row
// takes the complete blocks whose keys best match its queries, and then the incomplete block at the end.
struct Indexer {
  Value queries, keys;  // a row's key stands for the block that ends with it
  int block_size, top_blocks;
  int cached_keys;  // an index into `CacheLayout::hidden_states`

  int blocks(const Row& row) const { return (row.position() + 1) / block_size; }
  bool drops_tokens(const Row& row) const { return blocks(row) > top_blocks; }
  void store(const Pass& pass) const;
  // The slots that each of rows [first, end) attends to, in the order of their positions.
  std::vector<std::vector<int>> choose(const Pass& pass, int first, int end) const;
};

// Attention over the indexer's choice. The chosen keys and values are copied into pages of their own, a span at a time,
// where the usual kernel reads them. A row that drops nothing therefore gets the very bits of full attention.
struct IndexedAttention {
  KvLayer layer;
  Indexer indexer;
  Value queries;
  float scale;

  void operator()(const Pass& pass, const Value& out) const;
  void attend_chosen(const Pass& pass, int first_row, const std::vector<std::vector<int>>& chosen,
                     const Value& out) const;
};

}  // namespace forecheck
