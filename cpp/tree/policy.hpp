// The seam for eviction policies. There is one policy per tier.
#pragma once

#include <memory>

#include "node.hpp"

namespace hicache {

// The tree lists each slot that has blocks and no pins. A path is listed again, from its tail to its head,
// whenever a lease ends. Any choice of victim is safe; tails make the best ones, since a page is useless
// without those before it.
class Policy {
 public:
  virtual ~Policy() = default;
  virtual void add(Slot& slot) = 0;
  virtual void remove(Slot& slot) = 0;
  // `head` was cut from the front of `tail`, which is listed. List it as well.
  virtual void add_head(Slot& head, Slot& tail) = 0;
  // A listed slot that is evictable(), or null if there is none. It stays listed.
  virtual Slot* victim() = 0;
};

std::unique_ptr<Policy> make_policy(const std::string& name);

}  // namespace hicache
