#include "tree/eviction/learned.hpp"

#include <random>

#include "tree/tree.hpp"

namespace hicache {
namespace {

constexpr int64_t kRemembered = 33, kMostRememberedPages = 1 << 24;  // times the capacity
constexpr size_t kDraws = 16, kRunnersUp = 4;
constexpr int kLongestWalk = 8;

int64_t full_blocks(const Tree& tree) {
  int64_t blocks = 0;
  for (const Component& c : tree.components) blocks += c.kind == Component::kFull ? c.blocks : 0;
  return blocks;
}

class Tails final : public Queue {
 public:
  explicit Tails(Learned& policy) : policy_(policy) {}

  void add(Slot& slot) override {
    slot.stamp = ++clock_;
    all_.add(slot);
    expose(slot);
  }

  void add_head(Slot& head, Slot& tail) override {
    head.stamp = tail.stamp;
    all_.add_head(head, tail);
    expose(head);
  }

  void remove(Slot& slot) override {
    all_.remove(slot);
    if (slot.place >= 0) strike(slot);
  }

  void expose(Slot& slot) override {
    if (slot.place >= 0 || !policy_.is_tail(slot)) return;
    slot.place = tails_.size();
    tails_.push_back(&slot);
    if (shortlist_.size() < 2 * kRunnersUp) shortlist_.push_back(&slot);
  }

  Slot* victim() override {
    ranked_.clear();
    if (tails_.size() <= kDraws) shortlist_ = tails_;
    for (size_t i = 0; tails_.size() > kDraws && i < kDraws; i++) {
      shortlist_.push_back(tails_[random_() % tails_.size()]);
    }
    drawn_.clear(), drawn_.swap(shortlist_);
    for (Slot* slot : drawn_) __builtin_prefetch(slot);
    for (Slot* slot : drawn_)
      __builtin_prefetch(&slot->node->run), __builtin_prefetch(&slot->node->first_child);
    for (Slot* slot : drawn_) {
      if (slot->place >= 0 && !policy_.is_tail(*slot)) strike(*slot);  // something has grown from it since
      if (slot->place < 0 || !slot->evictable()) continue;
      ranked_.push_back({policy_.worth(*slot), slot->stamp, slot->place, slot});
    }
    if (ranked_.empty()) return all_.victim();
    std::ranges::sort(ranked_);
    ranked_.erase(std::unique(ranked_.begin(), ranked_.end()), ranked_.end());
    for (size_t i = 1; i < std::min(ranked_.size(), 1 + kRunnersUp); i++)
      shortlist_.push_back(std::get<3>(ranked_[i]));
    return std::get<3>(ranked_[0]);
  }

 private:
  void strike(Slot& slot) {
    tails_.back()->place = slot.place;
    tails_[slot.place] = tails_.back();
    tails_.pop_back();
    slot.place = -1;
    std::erase(shortlist_, &slot);
  }

  Learned& policy_;
  Lru all_;  // for when every tail drawn is under transfer
  std::vector<Slot*> tails_, shortlist_, drawn_;
  std::vector<std::tuple<float, int64_t, int, Slot*>> ranked_;
  std::minstd_rand random_;
  int64_t clock_ = 0;
};

}  // namespace

Learned::Learned(Tree& tree, int64_t capacity)
    : tree_(tree),
      hybrid_(tree.hybrid()),
      page_blocks_(full_blocks(tree)),
      // Without full attention, few blocks stand for many pages.
      trails_(model_, page_blocks_ ? std::min(kMostRememberedPages, kRemembered * capacity / page_blocks_ + 1)
                                   : kMostRememberedPages) {}

std::unique_ptr<Queue> Learned::make_queue() { return std::make_unique<Tails>(*this); }

void Learned::observe(const Visit& visit) {
  const size_t size = tree_.page_tokens, second = std::min<size_t>(1, size - 1);
  prints_.resize(visit.last->end);
  for (const Node* node = visit.last; node->parent; node = node->parent) {
    const Token* page = node->tokens.data();
    for (int i = node->start; i < node->end; i++, page += size) {
      uint32_t ends = uint32_t(page[0]) * 0x9e3779b1u + uint32_t(page[size - 1]) * 0x85ebca6bu;
      prints_[i] =
          ends + uint32_t(page[second]) * 0xc2b2ae35u + uint32_t(page[size / 2]) * 0x27d4eb2fu + node->scope;
    }
  }
  const Trails::Runs& runs = trails_.follow(prints_, visit.arrived_s, tree_.now_s, visit.output_tokens);
  Node* node = visit.last;
  for (size_t i = runs.size(); i--;) {
    const int start = i ? runs[i - 1].first : 0;
    for (; node->end > start; node = node->parent) {
      if (node->start < start) tree_.at(node, start);
      node->run = runs[i].second;
    }
  }
}

// Windows and snapshots stand alone, so each is a tail.
bool Learned::is_tail(const Slot& slot) const {
  if (tree_.components[slot.component].kind != Component::kFull) return true;
  for (const Node* child = slot.node->first_child; child; child = child->next_sibling) {
    if (child->states[slot.component].in[slot.tier].stays()) return false;
  }
  return true;
}

float Learned::worth(const Slot& slot) {
  Node& node = *slot.node;
  // No request that used it has ended yet: it was prefetched, or its lease is running or suspended.
  if (!node.run) node.run = std::make_shared<Run>(Run{model_.kind({}), tree_.now_s});
  const float promise = model_.promise(*node.run->kind, tree_.now_s - node.run->since_s);
  return hybrid_ ? promise * density(slot) : promise;
}

// Pages that a hit here gains over one at the last fork or landmark, for each block that this takes.
float Learned::density(const Slot& slot) const {
  const Node* node = slot.node;
  const bool full = tree_.components[slot.component].kind == Component::kFull;
  const Node* top = node;
  for (int i = 0; i < kLongestWalk; i++, top = top->parent) {
    if (!top->parent->parent || top->parent->children > 1 || top->parent->keep == Keep::kLandmark) break;
  }
  const int64_t pages = node->end - top->start;
  int64_t blocks = pages * page_blocks_;
  for (int c = 0; c < tree_.count(); c++) {
    const Component& component = tree_.components[c];
    if (component.kind == Component::kFull) continue;
    // Pages that end at no boundary serve nobody, unless a lease is still at work on them.
    const State& state = node->states[c];
    if (full && !state.resident() && !state.stored && !node->holds && !node->children) return 0;
    blocks +=
        int64_t{component.blocks} * (component.paged() ? std::min<int64_t>(component.window, pages) : 1);
  }
  return float(pages) / blocks;
}

}  // namespace hicache
