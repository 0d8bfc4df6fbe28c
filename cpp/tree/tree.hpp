// The HiRadixTree: which prefixes are known (tree.cpp), and which blocks hold them (slots.cpp).
//
// Nodes are deleted only in release(), so a pointer is safe while its node or a descendant is held.
// Nothing recurses.
#pragma once

#include <functional>
#include <unordered_map>

#include "tree/eviction/lru.hpp"
#include "tree/pool.hpp"

namespace hicache {

constexpr size_t kHashBytes = 32;

// Continues the chain of prefix hashes over whole pages. `previous` is empty at the root.
using Hasher = std::function<std::string(std::string_view previous, std::string_view mark,
                                         std::span<const Token> tokens)>;

// The longest prefix along a path that memory can serve.
struct Match {
  int pages = 0;
  int full_pages = 0;  // if only full attention counted
};

// A node's pages came to a tier or left it, or all was cleared.
struct Event {
  enum Kind { kStored, kRemoved, kCleared } kind;
  Tier tier = kDevice;
  int start = 0;
  std::string hashes{};
  std::string parent{}, mark{};  // these three only when stored
  std::vector<Token> tokens{};
};

class Tree {
 public:
  Tree(std::vector<Component> components, int page_tokens, int device_blocks, int host_blocks,
       const std::string& policy, Hasher hasher);

  const std::vector<Component> components;
  const int page_tokens;
  double now_s = 0;
  int watched = -1;  // the component that makes events, if any
  std::vector<Event> events;

  int count() const { return components.size(); }
  bool has(Component::Kind kind) const;
  bool hybrid() const { return has(Component::kWindow) || has(Component::kRecurrent); }
  size_t nodes() const { return nodes_.size(); }
  Node* root() const { return root_; }
  bool is_void(const Node* node) const { return node->epoch != root_->epoch; }

  // Follows the whole pages of `tokens` down from `from`. Returns the last node entered and the page reached.
  std::pair<Node*, int> descend(Node* from, const Tokens& tokens, const Marks& marks) const;
  // As descend, but adds what is missing, and returns a node that ends there. Hold it.
  Node* insert(Node* from, const Tokens& tokens, const Marks& marks);
  // The node that ends at `page` on the path to `node`, split off if need be.
  Node* at(Node* node, int page);
  // Joins the nodes after `first` that differ in nothing, as decoding leaves one per page.
  void compact(Node* last, int first);
  Node* hold(Node* node) { return node->holds++, node; }
  void release(Node* node);
  // Every node becomes void: no new lease finds it, and its blocks go as soon as nothing uses them.
  void clear();

  Match match(Node* last, int limit) const;
  // Whether a node like this one was computed and then deleted. A hint, for the reason of a miss.
  bool was_evicted(const Node* node) const { return ghosts_[ghost(node) % ghosts_.size()] == ghost(node); }
  std::string hashes(Node* last, int first);

  // The nodes from page `first` to `last`, head first.
  static std::vector<Node*> path(Node* last, int first);
  // Tail first.
  template <class Visit>
  void each(const Range& range, Tier tier, Visit visit) const {
    for (Node* node = range.last; node->end > range.first; node = node->parent) {
      visit(node->states[range.component].in[tier]);
    }
  }
  // What a boundary at `node` needs of a component, with a node edge made where that begins.
  Range needed(Node* node, int component);
  int64_t blocks_of(const Node* node, int component) const {
    const Component& c = components[component];
    return int64_t{c.blocks} * (c.paged() ? node->pages() : 1);
  }

  Pool& pool(Tier tier) { return tiers_[tier].pool; }
  void fill(Slot& slot, std::span<const Block> blocks);
  void drop(Slot& slot);
  void pin(Slot& slot, int change);
  void pin(const Range& range, Tier tier, int change);
  void occupy(const Range& range, Tier tier, int change);
  void leave(Slot& slot);
  // Counts as a use just now, unless it is spare.
  void renew(Slot& slot, bool spare);
  // Moves it to another queue if its node's hints have changed.
  void rerank(Slot& slot);
  // Makes spare all that is at or below a node, tails first.
  void retire(Node* top);
  Slot* victim(Tier tier);
  Policy& policy() { return *policy_; }

 private:
  friend class Audit;

  struct Memory {
    Pool pool;
    std::array<std::unique_ptr<Queue>, kRanks> queues{};
  };

  std::unique_ptr<Node> make_node(const History& history, int start, int end);
  Node* adopt(std::unique_ptr<Node> node, Node* parent);
  std::unique_ptr<Node> disown(Node* node);
  Node* child(const Node* parent, const Tokens& tokens, size_t at, std::string_view mark) const;
  uint64_t digest(uint64_t seed, const Tokens& tokens, size_t at) const;
  uint64_t ghost(const Node* node) const;
  Node* split(Node* tail, int page);
  void merge(Node* head, Node* tail);

  void split_slot(Slot& head, Slot& tail);
  void merge_slot(Slot& head, Slot& tail);
  Queue& queue_of(const Slot& slot) { return *tiers_[slot.tier].queues[slot.rank]; }
  static std::vector<Node*> subtree(Node* top);
  void unlist(Slot& slot);
  void announce(const Slot& slot);
  template <class Change>
  void update(Slot& slot, Change change);

  Hasher hasher_;
  std::unique_ptr<Policy> policy_;
  std::array<Memory, 2> tiers_;
  std::unordered_multimap<uint64_t, std::unique_ptr<Node>> nodes_;  // by key: parent, mark and first page
  std::vector<uint64_t> ghosts_;
  uint64_t last_id_ = 0;
  Node* root_;
};

}  // namespace hicache
