#include "hints.hpp"

namespace hicache {

void Hints::count(Node* last, Rank rank, int change) {
  for (Node* node = last; node->parent; node = node->parent) {
    (rank == kPin ? node->pinned_by : node->sessions) += change;
    for (State& state : node->states) {
      for (Slot& slot : state.in) tree_.rerank(slot);
    }
  }
}

void Hints::place(Hint& hint, Node* last) {
  count(last, hint.rank, +1);
  lift(hint);
  hint.node = last;
  last->hints.push_back(&hint);
}

void Hints::lift(Hint& hint) {
  if (!hint.node) return;
  count(hint.node, hint.rank, -1);
  std::erase(hint.node->hints, &hint);
}

void Hints::follow(HintId id, Node* last) {
  if (auto found = hints_.find(id); found != hints_.end()) place(found->second, last);
}

// Unlike a session, a pin holds its node, so that it also covers pages that are computed later.
void Hints::pin(HintId id, Node* last) {
  hints_[id].rank = kPin;
  place(hints_[id], tree_.hold(last));
  last->keep = Keep::kLandmark;
  for (int c = 0; c < tree_.count(); c++) {
    for (Tier tier : kMemories) {
      tree_.each(tree_.needed(last, c), tier, [&](Slot& slot) { tree_.renew(slot, false); });
    }
  }
}

void Hints::drop(HintId id, bool done) {
  auto entry = hints_.extract(id);
  Hint& hint = entry.mapped();
  lift(hint);
  if (hint.rank == kPin) tree_.release(hint.node);
  Node* top = nullptr;
  for (Node* node = done ? hint.node : nullptr; node && node->only_session == id; node = node->parent)
    top = node;
  if (top) tree_.retire(top);
}

}  // namespace hicache
