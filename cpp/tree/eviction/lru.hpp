// Least recently used: one list, oldest first. A node is always listed after its children, so the oldest
// entry is a tail, and no call depends on how many there are.
#pragma once

#include "tree/eviction/policy.hpp"

namespace hicache {

class Lru final : public Queue {
 public:
  Lru() { ends_.older = ends_.newer = &ends_; }
  Lru(const Lru&) = delete;

  bool empty() const { return ends_.newer == &ends_; }

  void add(Entry& entry) override { add_head(entry, *ends_.older); }

  void add_head(Entry& head, Entry& tail) override {
    head.older = &tail, head.newer = tail.newer;
    tail.newer = tail.newer->older = &head;
  }

  void remove(Entry& entry) override { entry.older->newer = entry.newer, entry.newer->older = entry.older; }

  Entry* victim() override {
    Entry* entry = ends_.newer;
    while (entry != &ends_ && !entry->evictable()) entry = entry->newer;  // passes only transfers in flight
    return entry == &ends_ ? nullptr : entry;
  }

 private:
  Entry ends_;
};

}  // namespace hicache
