// Every change to a slot goes through update(), which keeps the pool's counts and the queues true.
#include "tree/sequences.hpp"
#include "tree/tree.hpp"

namespace hicache {

namespace {

Rank rank_of(const Slot& slot) {
  return slot.spare ? kSpare : slot.node->pinned_by ? kPin : slot.node->sessions ? kSession : kPlain;
}

}  // namespace

void Tree::unlist(Slot& slot) {
  if (slot.listed) queue_of(slot).remove(slot);
  slot.listed = false;
}

void Tree::announce(const Slot& slot) {
  Node* node = slot.node;
  Event event{slot.empty() ? Event::kRemoved : Event::kStored, slot.tier, node->start,
              hashes(node, node->start)};
  if (!slot.empty()) {
    if (node->start) event.parent = hashes(node->parent, node->start - 1);
    event.mark = node->mark, event.tokens = node->tokens;
  }
  events.push_back(std::move(event));
}

template <class Change>
void Tree::update(Slot& slot, Change change) {
  Pool& blocks = pool(slot.tier);
  auto account = [&](int64_t sign) {
    blocks.in_slots[slot.use()] += sign * std::ssize(slot.blocks);
    blocks.in_queues[slot.rank] += sign * slot.listed * std::ssize(slot.blocks);
  };
  const bool stayed = slot.stays(), was_empty = slot.empty();
  account(-1);
  change();
  if (slot.pins) slot.leaving = false;
  if (!slot.pins && !slot.transfers && (slot.leaving || is_void(slot.node))) {
    blocks.evicted += slot.leaving ? slot.blocks.size() : 0;
    blocks.give_all(slot.blocks);
    slot.leaving = false;
  }
  if (!slot.stays() || slot.pins) {
    unlist(slot);
    slot.spare = false;
  } else if (!slot.listed) {
    slot.rank = rank_of(slot), slot.listed = true;
    queue_of(slot).add(slot);
  }
  account(+1);
  if (stayed && !slot.stays()) {
    Slot& before = slot.node->parent->states[slot.component].in[slot.tier];
    if (before.listed) queue_of(before).expose(before);
  }
  if (slot.component == watched && was_empty != slot.empty() && !is_void(slot.node)) announce(slot);
}

void Tree::fill(Slot& slot, std::span<const Block> blocks) {
  update(slot, [&] { slot.blocks.assign(blocks.begin(), blocks.end()); });
}

void Tree::drop(Slot& slot) {
  update(slot, [&] { pool(slot.tier).give_all(slot.blocks); });
}

void Tree::leave(Slot& slot) {
  update(slot, [&] { slot.leaving = true; });
}

void Tree::pin(Slot& slot, int change) {
  update(slot, [&] { slot.pins += change; });
}

void Tree::pin(const Range& range, Tier tier, int change) {
  each(range, tier, [&](Slot& slot) { pin(slot, change); });
}

void Tree::occupy(const Range& range, Tier tier, int change) {
  each(range, tier, [&](Slot& slot) { update(slot, [&] { slot.transfers += change; }); });
}

void Tree::renew(Slot& slot, bool spare) {
  if (!slot.listed || (spare && slot.spare)) return;
  update(slot, [&] { unlist(slot), slot.spare = spare; });
}

void Tree::rerank(Slot& slot) {
  if (slot.rank != rank_of(slot)) renew(slot, slot.spare);
}

void Tree::retire(Node* top) {
  std::vector<Node*> nodes = subtree(top);
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
    for (State& state : (*node)->states) {
      for (Slot& slot : state.in) renew(slot, slot.spare || !(*node)->pinned_by);
    }
  }
}

// Pins may keep half of a tier, and hints of both kinds three quarters. What is over that goes first.
Slot* Tree::victim(Tier tier) {
  const Pool& blocks = pool(tier);
  const int64_t pinned = blocks.in_queues[kPin], hinted = pinned + blocks.in_queues[kSession];
  const Rank over = 2 * pinned > blocks.capacity()       ? kPin
                    : 4 * hinted > 3 * blocks.capacity() ? kSession
                                                         : kSpare;
  for (Rank rank : {kSpare, over, kPlain, kSession, kPin}) {
    if (Slot* slot = tiers_[tier].queues[rank]->victim()) return slot;
  }
  return nullptr;
}

void Tree::split_slot(Slot& head, Slot& tail) {
  head.pins = tail.pins, head.transfers = tail.transfers;
  head.leaving = tail.leaving, head.spare = tail.spare, head.listed = tail.listed, head.rank = tail.rank;
  if (!tail.empty()) move_front(tail.blocks, head.blocks, blocks_of(head.node, head.component));
  if (tail.listed) queue_of(tail).add_head(head, tail);
}

void Tree::merge_slot(Slot& head, Slot& tail) {
  unlist(head);
  prepend(head.blocks, tail.blocks);
}

}  // namespace hicache
