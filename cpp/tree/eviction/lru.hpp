// Least recently used: one list, oldest first. A node is always listed after its children, so the oldest
// entry is a tail, and no call depends on how many there are.
#pragma once

#include "tree/eviction/policy.hpp"

namespace hicache {

class Lru final : public Queue {
 public:
  explicit Lru(Members members) : Queue(members) {
    for (Listing* ends : {&ends_, &aside_}) ends->older = ends->newer = ends;
  }
  Lru(const Lru&) = delete;

  bool empty() const { return ends_.newer == &ends_ && aside_.newer == &aside_; }

  void add(Entry& entry) override { link(listing_of(entry), *ends_.older); }
  void add_head(Entry& head, Entry& tail) override { link(listing_of(head), listing_of(tail)); }
  void remove(Entry& entry) override { unlink(listing_of(entry)); }

  void put_back(Entry& entry) override {
    remove(entry);
    link(listing_of(entry), ends_);
  }

  // Entries under transfer are set aside, so that a stalled store does not make every eviction pass them.
  Entry* victim() override {
    while (ends_.newer != &ends_ && !entry_of(*ends_.newer).evictable()) {
      Listing& busy = *ends_.newer;
      unlink(busy);
      link(busy, aside_);
      busy.set_aside = true;
    }
    return ends_.newer == &ends_ ? nullptr : &entry_of(*ends_.newer);
  }

 private:
  static void link(Listing& listing, Listing& older) {
    listing.older = &older;
    listing.newer = older.newer;
    listing.set_aside = older.set_aside;
    older.newer = older.newer->older = &listing;
  }

  static void unlink(Listing& listing) {
    listing.older->newer = listing.newer;
    listing.newer->older = listing.older;
    listing.set_aside = false;
  }

  Listing ends_;
  Listing aside_;
};

}  // namespace hicache
