#pragma once

#include <string>

#include "runtime/operation.h"

namespace forecheck {

// The slots that a row attends to, as far back as the layer's window goes.
enum class View {
  kHistory,     // "history": its ancestors and itself
  kAfterFirst,  // "after_first": the same, but for the text's first token, which follows no hidden state
  kBlock,       // "block": every slot of its sequence, the later ones too
  kContext,     // "context": its sequence's context alone. As in transformers, a window then has one slot more
};

View find_view(const std::string& name);

// The key-value heads that one layer caches. Later layers may read them too.
struct CachedLayer {
  const Kernels& kernels;
  const CacheFormat& format;
  int first_head;  // in the cache's layout
  int heads, head_dim;
  int window;  // how many positions a row sees, its own included

  void store(const Piece& piece, const Value& keys, const Value& values) const;
  // Threads divide the heads, the queries and the spans of their history.
  void attend(const Pass& pass, const Value& queries, float scale, const std::vector<float>& sinks, View view,
              const Value& out, const Maps& epilogue) const;
};

}  // namespace forecheck
