// Lowest priority first, and least recently used among equals. A node has the highest priority of the
// requests that used it, so a head never ranks below its tail.
#pragma once

#include "tree/eviction/lru.hpp"

namespace hicache {

class ByPriority final : public Queue {
 public:
  void add(Slot& slot) override {
    slot.stamp = slot.node->priority;
    levels_[slot.stamp].add(slot);
  }

  void add_head(Slot& head, Slot& tail) override {
    head.stamp = tail.stamp;
    levels_[tail.stamp].add_head(head, tail);
  }

  void remove(Slot& slot) override {
    auto level = levels_.find(slot.stamp);
    level->second.remove(slot);
    if (level->second.empty()) levels_.erase(level);
  }

  Slot* victim() override {
    for (auto& [priority, level] : levels_) {
      if (Slot* slot = level.victim()) return slot;
    }
    return nullptr;
  }

 private:
  std::map<int64_t, Lru> levels_;
};

}  // namespace hicache
