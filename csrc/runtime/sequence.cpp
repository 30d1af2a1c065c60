#include "runtime/sequence.h"

#include <algorithm>
#include <numeric>

namespace forecheck {

// Copies memory that another sequence holds too, and makes it if there is none.
static void make_own(std::shared_ptr<Memory>& memory, size_t bytes) {
  if (memory.use_count() == 1) return;
  auto own = std::make_shared<Memory>(bytes);
  if (memory) std::copy_n(memory->data(), bytes, own->data());
  memory = std::move(own);
}

void Sequence::PageTable::truncate(size_t count) {
  pages.resize(std::min(pages.size(), count));
  starts.resize(pages.size());
}

Sequence::Sequence(const CacheLayout& layout) : layout_(layout), tables_(layout.groups.size()) {
  if (layout.state_floats) make_own(state_, layout.state_floats * sizeof(float));
}

Sequence::Sequence(const CacheLayout& layout, int length, int floor) : Sequence(layout) {
  require(floor >= 0 && floor <= length && length <= kMaxSize, "a sequence's floor lies within its length");
  parents_.resize(length);
  std::iota(parents_.begin(), parents_.end(), kNoParent);
  trunk_ = context_ = length, floor_ = floor;
  for (size_t group = 0; group < tables_.size(); group++) {
    PageTable& table = tables_[group];
    const auto [first, end] = live_pages(group);
    table.first = first;
    table.pages.resize(end), table.starts.resize(end);
    for (int page = first; page < end; page++) {
      make_own(table.pages[page], layout.groups[group].page_bytes);
      table.starts[page] = table.pages[page]->data();
    }
  }
}

Sequence::Sequence(const Sequence& source, int length) : Sequence(source) {
  require(length >= floor_ && length <= std::min(trunk_, context_),
          "only a sequence's trunk can be shared, from its floor on");
  trunk_ = context_ = length;
  parents_.resize(length);
  for (size_t group = 0; group < tables_.size(); group++) {
    PageTable& table = tables_[group];
    table.truncate(divide_up(length, kPageSlots));
    // The state says all that these pages did, and one of them may be larger than it.
    if (length == floor_ && layout_.groups[group].window == 1 && !table.pages.empty()) table.pages.back().reset();
  }
}

std::pair<int, int> Sequence::live_pages(size_t group) const {
  const int oldest = std::max(0, floor_ - (layout_.groups[group].window - 1)), first = oldest / kPageSlots;
  return {first, oldest == length() ? first : divide_up(length(), kPageSlots)};
}

std::vector<Sequence::Block> Sequence::blocks() const {
  require(trunk_ == length() && context_ == length(), "only a chain has blocks");
  std::vector<Block> all;
  for (size_t group = 0; group < tables_.size(); group++) {
    const auto [window, bytes] = layout_.groups[group];
    for (auto [page, end] = live_pages(group); page < end; page++)
      all.push_back({page, window == kMaxSize, tables_[group].pages[page], bytes});
  }
  if (state_) all.push_back({-1, false, state_, layout_.state_floats * sizeof(float)});
  return all;
}

void Sequence::make_writable(int slot) {
  const size_t index = slot / kPageSlots;
  for (size_t group = 0; group < tables_.size(); group++) {
    PageTable& table = tables_[group];
    table.starts.resize(std::max(table.starts.size(), index + 1));
    table.pages.resize(table.starts.size());
    make_own(table.pages[index], layout_.groups[group].page_bytes);
    table.starts[index] = table.pages[index]->data();
  }
}

int Sequence::append(int parent, bool is_draft) {
  const int slot = length();
  require(is_draft || context_ == slot, "a draft head's slots must be dropped before the model's next pass");
  require(parent >= floor_ - 1 && parent < slot, "a row's parent must be an earlier slot that its sequence still has");
  require(slot < kMaxSize, "a sequence holds at most 2^24 tokens");
  make_writable(slot);
  parents_.push_back(parent);
  if (trunk_ == slot && parent == slot - 1) trunk_++;
  if (!is_draft) context_++;
  return slot;
}

void Sequence::keep(int kept, const std::vector<int>& branch, ThreadPool& pool) {
  require(kept >= floor_ && kept <= length(), "cannot keep more slots than the sequence has, or fewer than its floor");
  int parent = kept - 1;
  for (int slot : branch) {
    require(slot >= kept && slot < context_ && parents_[slot] == parent,
            "a kept branch must descend from the last kept slot");
    parent = slot;
  }
  for (int i = 0; i < int(branch.size()); i++) make_writable(kept + i);
  if (parent != kept + int(branch.size()) - 1) move_slots(branch, kept, pool);
  parents_.resize(kept);
  trunk_ = std::min(trunk_, kept);
  context_ = std::min(context_, kept);
  for (size_t i = 0; i < branch.size(); i++) append(length() - 1);
  // A spare page saves mapping one anew whenever a rejected draft crosses a page's edge.
  for (PageTable& table : tables_) table.truncate(divide_up(length(), kPageSlots) + 1);
}

void Sequence::move_slots(const std::vector<int>& from, int to, ThreadPool& pool) {
  const int heads = int(layout_.heads.size());
  // A key has a cache line for each dimension.
  const Effort effort{0, int64_t(from.size() * heads) * 64 * (heads ? layout_.heads[0].dim : 0)};
  pool.for_each(heads + int(layout_.recurrences.size()), effort, [&](int index, int) {
    for (int i = 0; i < int(from.size()); i++) {
      if (from[i] == to + i) continue;
      if (const int r = index - heads; r < 0)
        layout_.format.move(head(index), from[i], to + i);
      else
        std::copy_n(inputs(r, from[i]), layout_.recurrences[r].input_floats, inputs(r, to + i));
    }
  });
  for (int index = 0; index < int(layout_.vectors.size()); index++)
    for (int i = 0; i < int(from.size()); i++)
      if (from[i] != to + i) std::copy_n(vector(index, from[i]), layout_.vectors[index].width, vector(index, to + i));
}

void Sequence::release(int length, ThreadPool& pool) {
  require(trunk_ == this->length() && length <= context_, "only a chain can be released, and no further than its end");
  if (length <= floor_) return;
  if (state_) advance_state(length, pool);
  for (size_t group = 0; group < tables_.size(); group++) {
    PageTable& table = tables_[group];
    const int earlier = layout_.groups[group].window - 1;  // the slots that a row reads before its own
    for (; int(table.first + 1) * kPageSlots <= length - earlier; table.first++) {
      table.pages[table.first].reset();
      table.starts[table.first] = nullptr;
      floor_ = std::max(floor_, int(table.first + 1) * kPageSlots + earlier);
    }
  }
}

void Sequence::advance_state(int length, ThreadPool& pool) {
  make_own(state_, layout_.state_floats * sizeof(float));
  const int64_t floats = layout_.state_floats;
  pool.for_each(int(layout_.recurrences.size()), {floats * (length - floor_) / 8, floats * 8}, [&](int index, int) {
    const CacheLayout::Recurrence& recurrence = layout_.recurrences[index];
    for (int slot = floor_, next; slot < length; slot = next) {
      next = std::min(length, slot - slot % kPageSlots + kPageSlots);
      recurrence.advance(inputs(index, slot), next - slot, state(index));
    }
  });
  floor_ = length;
}

int Sequence::history(int slot, std::vector<int>& branch) const {
  branch.clear();
  for (; slot >= trunk_; slot = parents_[slot]) branch.push_back(slot);
  std::reverse(branch.begin(), branch.end());
  return slot + 1;
}

CachedHead Sequence::head(int index) const {
  const CacheLayout::Head& head = layout_.heads[index];
  return {tables_[head.place.group].starts.data(), head.place.offset, head.dim, head.padded_dim};
}

int Sequence::first_held(int head) const { return int(tables_[layout_.heads[head].place.group].first) * kPageSlots; }

float* Sequence::vector(int index, int slot) const {
  const auto& [place, width] = layout_.vectors[index];
  return reinterpret_cast<float*>(tables_[place.group].starts[slot / kPageSlots] + place.offset) +
         size_t(slot % kPageSlots) * width;
}

float* Sequence::inputs(int index, int slot) const {
  const CacheLayout::Recurrence& recurrence = layout_.recurrences[index];
  std::byte* page = tables_[recurrence.place.group].starts[slot / kPageSlots];
  return reinterpret_cast<float*>(page + recurrence.place.offset) + slot % kPageSlots * recurrence.input_floats;
}

float* Sequence::state(int index) const { return state_->data<float>() + layout_.recurrences[index].state_offset; }

double Sequence::bytes() const {
  const auto share = [](const std::shared_ptr<Memory>& memory, double bytes) {
    return memory ? bytes / std::max(1L, memory.use_count() - memory->loans()) : 0;
  };
  double total = share(state_, layout_.state_floats * sizeof(float));
  for (size_t group = 0; group < tables_.size(); group++)
    for (size_t i = tables_[group].first; i < tables_[group].pages.size(); i++)
      total += share(tables_[group].pages[i], layout_.groups[group].page_bytes);
  return total;
}

}  // namespace forecheck
