// Least recently used: one list, oldest first. A node is always listed after its children, so the oldest
// entry is a tail, and no call depends on how many there are.
#pragma once

#include "tree/eviction/policy.hpp"

namespace hicache {

class Lru final : public Queue {
 public:
  Lru() {
    for (Entry* ends : {&ends_, &aside_}) ends->older = ends->newer = ends;
  }
  Lru(const Lru&) = delete;

  bool empty() const { return ends_.newer == &ends_ && aside_.newer == &aside_; }

  void add(Entry& entry) override { add_head(entry, *ends_.older); }

  void add_head(Entry& head, Entry& tail) override {
    head.older = &tail;
    head.newer = tail.newer;
    head.set_aside = tail.set_aside;
    tail.newer = tail.newer->older = &head;
  }

  void remove(Entry& entry) override {
    entry.older->newer = entry.newer;
    entry.newer->older = entry.older;
    entry.set_aside = false;
  }

  void put_back(Entry& entry) override { move_behind(entry, ends_); }

  // Entries under transfer are set aside, so that a stalled store does not make every eviction pass them.
  Entry* victim() override {
    while (ends_.newer != &ends_ && !ends_.newer->evictable()) {
      Entry& busy = *ends_.newer;
      move_behind(busy, aside_);
      busy.set_aside = true;
    }
    return ends_.newer == &ends_ ? nullptr : ends_.newer;
  }

 private:
  void move_behind(Entry& entry, Entry& ends) {
    remove(entry);
    add_head(entry, ends);
  }

  Entry ends_;
  Entry aside_;
};

}  // namespace hicache
