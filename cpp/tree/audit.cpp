#include "tree/audit.hpp"

#include <set>

namespace hicache {
namespace {

void require(bool holds, const char* fault) {
  if (!holds) throw std::logic_error(fault);
}

}  // namespace

Audit::Audit(Tree& tree, const Mover& mover, const Leases& leases, const Hints& hints) : tree_(tree) {
  for (Tier tier : kMemories) {
    claimed_[tier].resize(tree.pool(tier).issued_);
    claim(tier, tree.pool(tier).returned_);
  }
  holds_[tree.root()]++;
  std::set<int> rows(leases.free_rows_.begin(), leases.free_rows_.end());
  for (const auto& [id, lease] : leases.leases_) {
    require(lease.stage == Lease::kWaiting ? !lease.row : rows.insert(lease.row).second,
            "a row has two owners");
    count_lease(lease);
  }
  require(std::ssize(rows) == leases.rows_, "a row has leaked");
  for (const auto& [id, transfer] : mover.transfers_) count_transfer(transfer);
  for (const auto& [id, branches] : hints.hints_) {
    for (const Hint& hint : branches) {
      if (hint.rank == kPin) holds_[hint.node]++;
      require(!hint.node || std::ranges::count(hint.node->hints, &hint) == 1, "a hint has lost its node");
      for (const Node* node = hint.node; node && node->parent; node = node->parent) hinted_[node]++;
    }
  }
  for (const auto& [key, node] : tree.nodes_) {
    check_node(*node);
    for (const State& state : node->states) {
      for (OrderId id : {state.reading, state.loading})
        require(!id || mover.in_flight(id), "a page awaits no order");
    }
  }
  for (Tier tier : kMemories) {
    const Pool& pool = tree.pool(tier);
    require(pool.issued_ <= pool.capacity(), "a tier is over its capacity");
    require(std::ranges::count(claimed_[tier], false) == 0, "a block has leaked");
    require(in_slots_[tier] == pool.in_slots && abandoned_[tier] == pool.abandoned,
            "a tier's counts are off");
    require(in_queues_[tier] == pool.in_queues, "a queue's count is off");
  }
}

void Audit::claim(Tier tier, std::span<const Block> blocks) {
  for (Block block : blocks) {
    require(block > 0 && block <= std::ssize(claimed_[tier]), "a block is out of range");
    require(!claimed_[tier][block - 1], "a block has two owners");
    claimed_[tier][block - 1] = true;
  }
}

void Audit::count_lease(const Lease& lease) {
  holds_[lease.goal]++, holds_[lease.tip]++;
  for (int c = 0; c < tree_.count(); c++) {
    const Component& component = tree_.components[c];
    const Part& part = lease.parts[c];
    claim(kDevice, part.rolling), claim(kDevice, part.checkpoint);
    claim(kDevice, std::span(part.table).subspan(size_t(part.shared - part.first) * component.blocks));
    if (lease.stage == Lease::kSeated) {
      tree_.each({lease.tip, component.reach(lease.tip->end), c}, kDevice,
                 [&](Slot& slot) { pins_[&slot]++; });
    }
    if (lease.stage != Lease::kRunning || !component.paged()) continue;
    require(part.first == component.reach(lease.tip->end), "a lease holds more or less than its window");
    tree_.each({lease.tip, part.first, c}, kDevice, [&](Slot& slot) {
      if (std::max(slot.node->start, part.first) >= part.shared) return;
      require(slot.node->start >= part.first && slot.node->end <= part.shared, "a pin ends inside a node");
      auto in_table = part.table.begin() + size_t(slot.node->start - part.first) * component.blocks;
      require(!slot.empty() && std::equal(slot.blocks.begin(), slot.blocks.end(), in_table),
              "a table is stale");
      pins_[&slot]++;
    });
  }
}

void Audit::count_transfer(const Mover::Transfer& transfer) {
  holds_[transfer.range.last]++;
  for (Tier tier : kMemories) {
    claim(tier, transfer.targets[tier]);
    if (transfer.cancelled) abandoned_[tier] += transfer.targets[tier].size();
    if (!transfer.occupies[tier]) continue;
    tree_.each(transfer.range, tier, [&](Slot& slot) {
      require(!slot.empty(), "a block under transfer was freed");
      transfers_[&slot]++;
    });
  }
}

void Audit::check_node(const Node& node) {
  require(node.sessions + node.pinned_by == hinted_[&node], "a node's hints are off");
  require(node.holds == holds_[&node], "a node's holds are off");
  require(node.holds || node.children || std::ranges::any_of(node.states, &State::resident),
          "a node has leaked");
  require(node.tokens.size() == size_t(node.pages()) * tree_.page_tokens,
          "a node's tokens are not its pages");
  require(node.hashes.empty() || node.hashes.size() == node.pages() * kHashBytes, "a node's hashes are off");
  int children = 0;
  for (const Node* child = node.first_child; child; child = child->next_sibling, children++) {
    require(child->parent == &node && child->start == node.end && child->pages() > 0,
            "a child is out of place");
    require(tree_.child(&node, Tokens(child->tokens), 0, child->mark) == child, "a child cannot be found");
  }
  require(children == node.children, "a node's children are miscounted");
  for (const State& state : node.states) {
    for (const Slot& slot : state.in) check_slot(slot);
  }
}

void Audit::check_slot(const Slot& slot) {
  require(slot.pins == pins_[&slot] && slot.transfers == transfers_[&slot], "a slot's pins are off");
  require(slot.listed == (!slot.empty() && !slot.pins && !slot.leaving), "a slot is wrongly listed");
  require(!slot.leaving || slot.transfers, "a slot is leaving with no transfer");
  require(!slot.evictable() || !tree_.is_void(slot.node), "a cleared page was kept");
  require(slot.empty() || std::ssize(slot.blocks) == tree_.blocks_of(slot.node, slot.component),
          "a slot is part full");
  claim(slot.tier, slot.blocks);
  in_queues_[slot.tier][slot.rank] += slot.listed * slot.blocks.size();
  in_slots_[slot.tier][slot.use()] += slot.blocks.size();
}

}  // namespace hicache
