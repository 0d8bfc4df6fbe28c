// Every change to a slot goes through update(), which keeps the pool's counts and the policy's list true.
#include "sequences.hpp"
#include "tree.hpp"

namespace hicache {

Policy& Tree::list_for(const Slot& slot) {
  return slot.spare ? tiers_[slot.tier].spares : *tiers_[slot.tier].policy;
}

void Tree::unlist(Slot& slot) {
  if (slot.listed) list_for(slot).remove(slot);
  slot.listed = false;
}

template <class Change>
void Tree::update(Slot& slot, Change change) {
  Pool& blocks = pool(slot.tier);
  blocks.in_slots[slot.use()] -= slot.blocks.size();
  change();
  if (slot.pins) slot.leaving = false;
  if (!slot.pins && !slot.transfers && (slot.leaving || is_void(slot.node))) {
    blocks.evicted += slot.leaving ? slot.blocks.size() : 0;
    blocks.give_all(slot.blocks);
    slot.leaving = false;
  }
  blocks.in_slots[slot.use()] += slot.blocks.size();

  if (slot.empty() || slot.pins || slot.leaving) {
    unlist(slot);
    slot.spare = false;
  } else if (!slot.listed) {
    list_for(slot).add(slot);
    slot.listed = true;
  }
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
  unlist(slot);
  update(slot, [&] { slot.spare = spare; });
}

Slot* Tree::victim(Tier tier) {
  Slot* spare = tiers_[tier].spares.victim();
  return spare ? spare : tiers_[tier].policy->victim();
}

void Tree::split_slot(Slot& head, Slot& tail) {
  head.pins = tail.pins, head.transfers = tail.transfers;
  head.leaving = tail.leaving, head.spare = tail.spare, head.listed = tail.listed;
  if (!tail.empty()) move_front(tail.blocks, head.blocks, blocks_of(head.node, head.component));
  if (tail.listed) list_for(tail).add_head(head, tail);
}

void Tree::merge_slot(Slot& head, Slot& tail) {
  unlist(head);
  prepend(head.blocks, tail.blocks);
}

}  // namespace hicache
