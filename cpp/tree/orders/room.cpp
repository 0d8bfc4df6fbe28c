// Making room in a tier. The eviction policy names the victims.
#include "tree/orders/mover.hpp"

namespace hicache {
namespace {

// Writing back stalls a step, so it frees at least one part in this many of the device at once.
constexpr int kWriteBackShare = 64;

}  // namespace

Room Mover::make_room(Tier tier, int64_t count) {
  Pool& pool = tree_.pool(tier);
  if (pool.free() >= count) return Room::kNow;
  if (pool.room_later() < count) return Room::kNone;
  const bool writes_back = tier == kDevice && policy == WritePolicy::kBack;
  const int64_t goal = writes_back ? std::max(count, pool.capacity() / kWriteBackShare) : count;
  auto coming = [&] { return pool.free() + pool.in_entries[Entry::kLeaving]; };
  while (coming() < goal && pool.in_entries[Entry::kIdle]) evict(tier, goal - coming());
  if (pool.free() >= count) return Room::kNow;
  is_awaited = true;
  return Room::kLater;
}

void Mover::evict_all(Tier tier) {
  Pool& pool = tree_.pool(tier);
  while (pool.in_entries[Entry::kIdle]) evict(tier, pool.capacity());
}

// Evicts one victim, or as much of it as frees `count` blocks. Full attention is trimmed from its tail, and
// takes along all else that its pages had.
void Mover::evict(Tier tier, int64_t count) {
  const Entry& victim = *tree_.victim(tier);
  Node* node = tree_.retain(victim.node);
  const bool whole_node = tree_.components[victim.component].kind == Component::kFull;
  auto goes = [&](int c) {
    return node->states[c].in[tier].evictable() && (whole_node || c == victim.component);
  };
  if (whole_node) {
    int64_t page_blocks = 0, snapshot_blocks = 0;
    for (int c = 0; c < tree_.count(); c++) {
      const Component& component = tree_.components[c];
      if (goes(c)) (component.paged() ? page_blocks : snapshot_blocks) += component.blocks;
    }
    const int64_t pages = std::max<int64_t>(1, (count - snapshot_blocks + page_blocks - 1) / page_blocks);
    if (pages < node->pages()) tree_.at(node, node->end - pages);
  }
  const int first = node->start;
  for (int c = 0; c < tree_.count(); c++) {
    if (!goes(c)) continue;
    // Writing back may split the node, so this is a range from here on.
    const Range range{node, tree_.components[c].paged() ? first : node->end - 1, c};
    if (tier == kDevice && policy == WritePolicy::kBack) {
      tree_.each(range, tier, [&](Entry& entry) { state_of(entry).backed_up = false; });
      save(range, {});
    }
    tree_.each(range, tier, [&](Entry& entry) { tree_.leave(entry); });
  }
  tree_.release(node);
}

}  // namespace hicache
