// Least recently used: one list, oldest first. A node is always listed after its children, so the oldest slot
// is a tail, and no call depends on how many there are.
#pragma once

#include "tree/eviction/policy.hpp"

namespace hicache {

class Lru final : public Queue {
 public:
  Lru() { ends_.older = ends_.newer = &ends_; }
  Lru(const Lru&) = delete;

  bool empty() const { return ends_.newer == &ends_; }

  void add(Slot& slot) override { add_head(slot, *ends_.older); }

  void add_head(Slot& head, Slot& tail) override {
    head.older = &tail, head.newer = tail.newer;
    tail.newer = tail.newer->older = &head;
  }

  void remove(Slot& slot) override { slot.older->newer = slot.newer, slot.newer->older = slot.older; }

  Slot* victim() override {
    Slot* slot = ends_.newer;
    while (slot != &ends_ && !slot->evictable()) slot = slot->newer;  // passes only transfers in flight
    return slot == &ends_ ? nullptr : slot;
  }

 private:
  Slot ends_;
};

}  // namespace hicache
