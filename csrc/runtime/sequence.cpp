#include "runtime/sequence.h"

#include <algorithm>

#include "runtime/support.h"

namespace forecheck {

static void move_slot(const CachedHead& head, int from, int to) {
  const Half* source = head.pages[from / kPageSlots] + head.offset;
  Half* target = head.pages[to / kPageSlots] + head.offset;
  for (int d = 0; d < head.dim; d++)
    target[d * kPageSlots + to % kPageSlots] = source[d * kPageSlots + from % kPageSlots];
  std::copy_n(source + (kPageSlots + from % kPageSlots) * head.padded_dim, head.padded_dim,
              target + (kPageSlots + to % kPageSlots) * head.padded_dim);
}

void PageLayout::add_head(int dim) {
  const int padded_dim = round_up(dim, 16);
  heads.push_back({halves, dim, padded_dim});
  halves += size_t(2 * kPageSlots) * padded_dim;
}

Sequence::Sequence(const Sequence& source, int length) : layout_(source.layout_), trunk_(length) {
  require(length >= 0 && length <= source.trunk_, "only a sequence's trunk can be shared");
  const int pages = divide_up(length, kPageSlots);
  parents_.assign(source.parents_.begin(), source.parents_.begin() + length);
  pages_.assign(source.pages_.begin(), source.pages_.begin() + pages);
  page_starts_.assign(source.page_starts_.begin(), source.page_starts_.begin() + pages);
}

void Sequence::make_writable(int slot) {
  const size_t index = slot / kPageSlots;
  if (index < pages_.size() && pages_[index].use_count() == 1) return;
  auto page = std::make_shared<Memory>(layout_.halves * sizeof(Half));
  if (index < pages_.size()) {
    std::copy_n(page_starts_[index], layout_.halves, page->data<Half>());
  } else {
    page_starts_.resize(index + 1);
    pages_.resize(index + 1);
  }
  page_starts_[index] = page->data<Half>();
  pages_[index] = std::move(page);
}

int Sequence::append(int parent) {
  const int slot = length();
  require(parent >= kNoParent && parent < slot, "a row's parent must be an earlier slot of its sequence");
  require(slot < kMaxSize, "a sequence holds at most 2^24 tokens");
  make_writable(slot);
  parents_.push_back(parent);
  if (trunk_ == slot && parent == slot - 1) trunk_++;
  return slot;
}

void Sequence::keep(int kept, const std::vector<int>& branch, ThreadPool& pool) {
  require(kept >= 0 && kept <= length(), "cannot keep more slots than the sequence has");
  int parent = kept - 1;
  for (int slot : branch) {
    require(slot >= kept && slot < length() && parents_[slot] == parent,
            "a kept branch must descend from the last kept slot");
    parent = slot;
  }
  for (int i = 0; i < int(branch.size()); i++) make_writable(kept + i);
  if (parent != kept + int(branch.size()) - 1)
    pool.for_each(int(layout_.heads.size()), [&](int index, int) {
      for (int i = 0; i < int(branch.size()); i++)
        if (branch[i] != kept + i) move_slot(head(index), branch[i], kept + i);
    });
  parents_.resize(kept);
  trunk_ = std::min(trunk_, kept);
  for (size_t i = 0; i < branch.size(); i++) append(length() - 1);
  // A spare page saves mapping one anew whenever a rejected draft crosses a page's edge.
  const size_t pages = std::min(pages_.size(), size_t(divide_up(length(), kPageSlots)) + 1);
  pages_.resize(pages);
  page_starts_.resize(pages);
}

int Sequence::history(int slot, std::vector<int>& branch) const {
  branch.clear();
  for (; slot >= trunk_; slot = parents_[slot]) branch.push_back(slot);
  std::reverse(branch.begin(), branch.end());
  return slot + 1;
}

double Sequence::pages() const {
  double count = 0;
  for (const auto& page : pages_) count += 1.0 / page.use_count();
  return count;
}

CachedHead Sequence::head(int index) const {
  const PageLayout::Head& head = layout_.heads[index];
  return {page_starts_.data(), head.offset, head.dim, head.padded_dim};
}

}  // namespace forecheck
