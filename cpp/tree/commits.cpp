// How a running lease grows, forks and ends.
//
// Full-attention pages are published as they fill. Window pages and snapshots stay the lease's own, and are
// published only for a kept boundary.
#include "tree/leases.hpp"

namespace hicache {

void Leases::publish(Lease& lease, Slot& slot, std::span<const Block> blocks) {
  State& state = slot.node->states[slot.component];
  if (!state.resident() || lease.overwrite) state.stored = false;
  state.backed_up = false, state.origin = kDevice;
  tree_.fill(slot, blocks);
}

void Leases::write_through(const Lease& lease, const Range& range) {
  if (mover_.policy == WritePolicy::kBack) return;
  mover_.save(range, mover_.policy == WritePolicy::kSelective ? 2 : 0, lease.overwrite);
}

// Hands the lease's own pages before `upto` to the tree. Where another lease was first, its blocks serve
// both.
void Leases::share(Lease& lease, int component, Node* upto) {
  Part& part = lease.parts[component];
  if (part.shared >= upto->end) return;
  tree_.at(upto, part.shared);
  const Range range{upto, part.shared, component};
  tree_.each(range, kDevice, [&](Slot& slot) {
    size_t at = size_t(slot.node->start - part.first) * tree_.components[component].blocks;
    std::span own(&part.table[at], tree_.blocks_of(slot.node, component));
    tree_.pin(slot, +1);
    if (slot.empty()) return publish(lease, slot, own);
    tree_.pool(kDevice).give(own);
    std::ranges::copy(slot.blocks, own.begin());
    if (OrderId load = slot.node->states[component].loading) lease.loads.push_back(load);
  });
  part.shared = upto->end;
  write_through(lease, range);
}

void Leases::forget_before(Lease& lease, int component, int page) {
  Part& part = lease.parts[component];
  if (page <= part.first) return;
  const int pinned_end = std::min(page, part.shared), blocks = tree_.components[component].blocks;
  if (pinned_end > part.first)
    tree_.pin({tree_.at(lease.tip, pinned_end), part.first, component}, kDevice, -1);
  auto at = [&](int p) { return part.table.begin() + size_t(p - part.first) * blocks; };
  tree_.pool(kDevice).give({at(pinned_end), at(page)});
  part.table.erase(part.table.begin(), at(page));
  part.first = page, part.shared = std::max(part.shared, page);
}

void Leases::keep_windows(Lease& lease, Node* node) {
  for (int c = 0; c < tree_.count(); c++) {
    if (tree_.components[c].kind != Component::kWindow) continue;
    forget_before(lease, c, tree_.components[c].reach(node->end));
    share(lease, c, node);
  }
}

void Leases::keep_snapshots(Lease& lease, Node* node) {
  for (int c = 0; c < tree_.count(); c++) {
    if (tree_.components[c].paged()) continue;
    Slot& slot = node->states[c].in[kDevice];
    if (slot.empty()) publish(lease, slot, std::exchange(lease.parts[c].rolling, {}));
    tree_.pool(kDevice).give_all(lease.parts[c].rolling);
    tree_.renew(slot, false);
    write_through(lease, {node, node->end - 1, c});
  }
  lease.rolling_at = -1;
}

void Leases::commit(Lease& lease, const Tokens& tokens) {
  const int before = lease.tip->end;
  std::vector<Token>& open = lease.open_page;
  const size_t size = open.size() + tokens.size(), rest = size % tree_.page_tokens;
  if (rest == size) return tokens.append_to(open, 0, tokens.size());
  if (!open.empty()) tokens.append_to(open, 0, tokens.size());
  move(lease.tip, tree_.insert(lease.tip, open.empty() ? tokens : Tokens(open), lease.marks));
  open.clear();
  tokens.append_to(open, tokens.size() - rest, tokens.size());

  for (Node* node = lease.tip; node->end > before; node = node->parent) {
    // Opening counted the use of the prompt.
    if (!node->uses || node->end > lease.goal->end) count_use(lease, *node);
    node->computed = true;
  }
  bool snapshot = false;
  for (int c = 0; c < tree_.count(); c++) {
    Part& part = lease.parts[c];
    if (tree_.components[c].kind == Component::kFull) share(lease, c, lease.tip);
    if (part.rolling.empty() || !open.empty()) continue;
    mover_.orders.push_back(
        {.kind = Order::kSnapshot, .component = c, .device = part.rolling, .row = lease.row});
    snapshot = true, lease.rolling_at = lease.tip->end;
  }
  if (!tree_.hybrid()) return;

  const bool recurrent = tree_.has(Component::kRecurrent);
  for (Node* node : Tree::path(lease.tip, before)) {
    if (node->keep == Keep::kNo || node->end < lease.kept_from) continue;
    if (recurrent && !(snapshot && node == lease.tip)) continue;
    keep_windows(lease, node);
    keep_snapshots(lease, node);
    if (node->end <= lease.turn) lease.anchor = node->end;
  }
  for (int c = 0; c < tree_.count(); c++) {
    const Component& component = tree_.components[c];
    if (component.kind == Component::kWindow) forget_before(lease, c, component.reach(lease.tip->end));
  }
}

// The end of the reply is a boundary too. It is only known to be the end now.
void Leases::keep_last(Lease& lease) {
  if (lease.tip->end < lease.kept_from) return;
  const bool at_tip = lease.rolling_at == lease.tip->end;
  if (at_tip || !tree_.has(Component::kRecurrent)) keep_windows(lease, lease.tip);
  if (at_tip || (lease.rolling_at >= 0 && !tree_.has(Component::kWindow))) {
    keep_snapshots(lease, tree_.at(lease.tip, lease.rolling_at));
  }
}

std::pair<Room, Lease*> Leases::fork(Lease& parent) {
  if (parent.tip->end < parent.kept_from)
    throw InputError("this lease lacks its window; commit up to its keep_from() before a fork");
  if (free_rows_.empty()) return {Room::kNone, nullptr};
  int64_t count = 0;
  for (const Component& c : tree_.components) count += c.paged() && !parent.open_page.empty() ? c.blocks : 0;
  if (Room room = mover_.reserve(kDevice, count); room != Room::kNow) return {room, nullptr};

  keep_last(parent);
  keep_windows(parent, parent.tip);
  Lease& lease = make(parent.goal, parent.tip, parent.marks);
  static_cast<Request&>(lease) = parent;
  lease.stage = Lease::kRunning;
  lease.open_page = parent.open_page, lease.loads = parent.loads;
  lease.turn = parent.turn, lease.anchor = parent.anchor, lease.hit = lease.tip->end;
  lease.row = free_rows_.back(), free_rows_.pop_back();
  for (Node* node = lease.tip; node->parent; node = node->parent) count_use(lease, *node);
  for (int c = 0; c < tree_.count(); c++) {
    const Component& component = tree_.components[c];
    Order clone{.kind = Order::kClone, .component = c, .device = {parent.row}, .host = {lease.row}};
    if (component.paged()) {
      Part &from = parent.parts[c], &part = lease.parts[c];
      auto shared_end = from.table.begin() + size_t(from.shared - from.first) * component.blocks;
      part.first = from.first, part.shared = from.shared;
      part.table.assign(from.table.begin(), shared_end);
      tree_.pin({lease.tip, part.first, c}, kDevice, +1);
      if (lease.open_page.empty()) continue;
      tree_.pool(kDevice).take(component.blocks, part.table);
      clone.device.assign(shared_end, shared_end + component.blocks);
      clone.host.assign(part.table.end() - component.blocks, part.table.end());
    }
    mover_.orders.push_back(std::move(clone));
  }
  return {Room::kNow, &lease};
}

// Tail first, so that a head outlasts its tail. Windows and snapshots before the anchor become spare, unless
// a landmark or a fork needs them.
void Leases::renew_path(Node* last, int anchor) {
  std::vector<int> needed_from(tree_.count(), last->end);
  for (Node* node = last; node->parent; node = node->parent) {
    const bool kept =
        node->end >= anchor || node->keep == Keep::kLandmark || node->children > 1 || !node->hints.empty();
    if (!kept) node->keep = Keep::kNo;
    for (bool full : {false, true}) {
      for (int c = 0; c < tree_.count(); c++) {
        if ((tree_.components[c].kind == Component::kFull) != full) continue;
        if (kept) needed_from[c] = tree_.components[c].reach(node->end);
        for (Slot& slot : node->states[c].in) tree_.renew(slot, node->end <= needed_from[c]);
      }
    }
  }
}

void Leases::vacate(Lease& lease, bool suspending) {
  unseat(lease);
  if (lease.stage != Lease::kRunning) return;
  keep_last(lease);
  const int64_t replied = std::max<int64_t>(0, length(lease) - lease.prompt_tokens);
  Pool& pool = tree_.pool(kDevice);
  for (int c = 0; c < tree_.count(); c++) {
    Part& part = lease.parts[c];
    if (tree_.components[c].paged()) forget_before(lease, c, lease.tip->end);
    pool.give(part.table), pool.give(part.rolling), pool.give(part.checkpoint);
    part = {};
  }
  free_rows_.push_back(std::exchange(lease.row, 0));
  lease.stage = Lease::kWaiting, lease.spoiled = false, lease.kept_from = 0;
  lease.restored = lease.rolling_at = -1;
  lease.open_page.clear(), lease.loads.clear();

  tree_.compact(lease.tip, lease.hit);
  if (!suspending && lease.tip->parent && !tree_.is_void(lease.tip)) {
    tree_.policy().observe(
        {lease.tip, lease.arrived_s, lease.output_tokens < 0 ? replied : lease.output_tokens});
    hints_.follow(lease.session, lease.tip);
  }
  renew_path(lease.tip, lease.anchor);
  for (int c = 0; c < tree_.count(); c++) {
    // This catches up on writes that were skipped, or that waited for a second use.
    const Range whole{lease.tip, 0, c};
    suspending&& mover_.policy != WritePolicy::kBack ? mover_.save(whole, 0) : write_through(lease, whole);
    if (!suspending) mover_.touch(whole);
  }
}

void Leases::suspend(Lease& lease) {
  if (lease.stage == Lease::kRunning) {
    lease.limit = lease.tip->end;
    if (tree_.at(lease.goal, std::min(lease.goal->end, lease.limit)) != lease.tip)
      move(lease.goal, lease.tip);
  }
  vacate(lease, true);
}

void Leases::close(Lease& lease) {
  vacate(lease, false);
  tree_.release(lease.tip), tree_.release(lease.goal);
  leases_.erase(lease.id);
}

}  // namespace hicache
