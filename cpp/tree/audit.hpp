// Counts everything again from scratch, and throws std::logic_error where the running counts disagree.
#pragma once

#include "tree/leases.hpp"

namespace hicache {

class Audit {
 public:
  Audit(Tree& tree, const Mover& mover, const Leases& leases, const Hints& hints);

 private:
  void claim(Tier tier, std::span<const Block> blocks);
  void count_lease(const Lease& lease);
  void count_transfer(const Mover::Transfer& transfer);
  void check_node(const Node& node);
  void check_slot(const Slot& slot);

  Tree& tree_;
  std::array<std::vector<bool>, 2> claimed_;
  std::array<std::array<int64_t, Slot::kUses>, 2> in_slots_{};
  std::array<std::array<int64_t, kRanks>, 2> in_queues_{};
  std::array<int64_t, 2> abandoned_{};
  std::unordered_map<const Slot*, int> pins_, transfers_;
  std::unordered_map<const Node*, int> holds_, hinted_;
};

}  // namespace hicache
