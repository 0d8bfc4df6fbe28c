#include "tree/eviction/hints.hpp"

namespace hicache {
namespace {

constexpr size_t kMostBranches = 16;  // an agent's sub-tasks take turns in one session

bool leads_to(const Node* node, const Node* last) {
  while (last->end > node->end) last = last->parent;
  return last == node;
}

}  // namespace

void Hints::count(Node* last, Rank rank, int change) {
  for (Node* node = last; node->parent; node = node->parent) {
    (rank == kPin ? node->pinned_by : node->sessions) += change;
    for (State& state : node->states) {
      for (Slot& slot : state.in) tree_.rerank(slot);
    }
  }
}

void Hints::place(HintId id, Node* last, Rank rank) {
  count(last, rank, +1);
  last->hints.push_back(&hints_[id].emplace_back(Hint{last, rank}));
}

// If `retired` names a session, what only it used along this path becomes spare.
void Hints::lift(Hint& hint, HintId retired) {
  if (!hint.node) return;
  count(hint.node, hint.rank, -1);
  std::erase(hint.node->hints, &hint);
  Node* top = nullptr;
  for (Node* node = hint.node; retired && node->only_session == retired && !node->sessions;
       node = node->parent) {
    top = node;
  }
  if (top) tree_.retire(top);
  if (hint.rank == kPin) tree_.release(hint.node);
}

void Hints::follow(HintId id, Node* last) {
  if (!hints_.contains(id)) return;
  place(id, last, kSession);
  std::list<Hint>& branches = hints_[id];
  branches.remove_if([&](Hint& hint) {
    const bool outgrown = &hint != &branches.back() && (!hint.node || leads_to(hint.node, last));
    if (outgrown) lift(hint, 0);
    return outgrown;
  });
  if (branches.size() > kMostBranches) lift(branches.front(), id), branches.pop_front();
}

// Unlike a session, a pin holds its node, so that it also covers pages that are computed later.
void Hints::pin(HintId id, Node* last) {
  place(id, tree_.hold(last), kPin);
  last->keep = Keep::kLandmark;
  for (int c = 0; c < tree_.count(); c++) {
    for (Tier tier : kMemories) {
      tree_.each(tree_.needed(last, c), tier, [&](Slot& slot) { tree_.renew(slot, false); });
    }
  }
}

void Hints::drop(HintId id, bool done) {
  for (Hint& hint : hints_.at(id)) lift(hint, done ? id : 0);
  hints_.erase(id);
}

}  // namespace hicache
