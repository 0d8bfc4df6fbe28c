// Lowest priority first, and least recently used among equals. A node has the highest priority of the
// requests that used it, so a head never scores below its tail.
#pragma once

#include "tree/eviction/lru.hpp"

namespace hicache {

class ByPriority final : public Queue {
 public:
  void add(Entry& entry) override {
    entry.stamp = entry.node->priority;
    levels_[entry.stamp].add(entry);
  }

  void add_head(Entry& head, Entry& tail) override {
    head.stamp = tail.stamp;
    levels_[tail.stamp].add_head(head, tail);
  }

  void remove(Entry& entry) override {
    auto level = levels_.find(entry.stamp);
    level->second.remove(entry);
    if (level->second.empty()) levels_.erase(level);
  }

  void put_back(Entry& entry) override { levels_[entry.stamp].put_back(entry); }

  Entry* victim() override {
    for (auto& [priority, level] : levels_) {
      if (Entry* entry = level.victim()) return entry;
    }
    return nullptr;
  }

 private:
  std::map<int64_t, Lru> levels_;
};

}  // namespace hicache
