// Lowest priority first, and least recently used among equals. A node has the highest priority of the
// requests that used it, so a head never scores below its tail.
#pragma once

#include "tree/eviction/lru.hpp"

namespace hicache {

class ByPriority final : public Queue {
 public:
  using Queue::Queue;

  void add(Entry& entry) override {
    listing_of(entry).stamp = entry.node->priority;
    level_of(entry).add(entry);
  }

  void add_head(Entry& head, Entry& tail) override {
    listing_of(head).stamp = listing_of(tail).stamp;
    level_of(tail).add_head(head, tail);
  }

  void remove(Entry& entry) override {
    auto level = levels_.find(listing_of(entry).stamp);
    level->second.remove(entry);
    if (level->second.empty()) levels_.erase(level);
  }

  void put_back(Entry& entry) override { level_of(entry).put_back(entry); }

  Entry* victim() override {
    for (auto& [priority, level] : levels_) {
      if (Entry* entry = level.victim()) return entry;
    }
    return nullptr;
  }

 private:
  Lru& level_of(Entry& entry) { return levels_.try_emplace(listing_of(entry).stamp, members_).first->second; }

  std::map<int64_t, Lru> levels_;
};

}  // namespace hicache
