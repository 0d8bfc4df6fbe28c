#include "tree/mover.hpp"

namespace hicache {
namespace {

constexpr int kMostTouches = 1024;
constexpr int kWriteBackShare = 64;  // writing back stalls a step, so take this share of the device at once

}  // namespace

Mover::Mover(Tree& tree, WritePolicy policy, bool has_store, int order_blocks)
    : policy(policy), tree_(tree), has_store_(has_store), order_blocks_(order_blocks) {}

int64_t Mover::blocks_of(const Range& range) const {
  return int64_t{pages_of(range)} * tree_.components[range.component].blocks;
}

// The longest head of a range that fits in `blocks`. It may have no pages.
Range Mover::shorten(const Range& range, int64_t blocks) {
  if (blocks >= blocks_of(range)) return range;
  int pages = std::max<int64_t>(0, blocks) / tree_.components[range.component].blocks;
  if (!pages) return {range.last, range.last->end, range.component};
  return {tree_.at(range.last, range.first + pages), range.first, range.component};
}

// The unbroken parts of a range whose nodes are wanted, head first. Each snapshot is a part of its own.
template <class Wanted>
std::vector<Range> Mover::runs(const Range& range, Wanted wanted) const {
  std::vector<Range> found;
  const bool paged = tree_.components[range.component].paged();
  for (Node* node = range.last; node->end > range.first; node = node->parent) {
    if (!wanted(*node, node->states[range.component])) continue;
    if (!paged || found.empty() || found.back().first != node->end)
      found.push_back({node, 0, range.component});
    found.back().first = paged ? node->start : node->end - 1;
  }
  std::ranges::reverse(found);
  return found;
}

template <class Visit>
void Mover::in_pieces(Range range, Visit visit) {
  const int64_t most = std::max(order_blocks_, tree_.components[range.component].blocks);
  while (pages_of(range)) {
    Range piece = shorten(range, most);
    range.first = piece.last->end;
    visit(piece);
  }
}

Blocks Mover::gather(const Range& range, Tier tier) const {
  Blocks blocks(blocks_of(range));
  auto end = blocks.end();
  tree_.each(range, tier,
             [&](Slot& slot) { end = std::copy_backward(slot.blocks.begin(), slot.blocks.end(), end); });
  return blocks;
}

// A slot that was filled in the meantime keeps what it has.
void Mover::scatter(const Range& range, Tier tier, std::span<const Block> blocks) {
  tree_.each(range, tier, [&](Slot& slot) {
    auto own = blocks.last(tree_.blocks_of(slot.node, range.component));
    blocks = blocks.first(blocks.size() - own.size());
    slot.empty() ? tree_.fill(slot, own) : tree_.pool(tier).give(own);
  });
}

OrderId Mover::start(Order order, Transfer transfer) {
  order.id = ++last_id_, order.component = transfer.range.component;
  tree_.hold(transfer.range.last);
  for (Tier tier : kMemories) {
    if (transfer.occupies[tier]) tree_.occupy(transfer.range, tier, +1);
  }
  transfers_.emplace(order.id, std::move(transfer));
  orders.push_back(std::move(order));
  return last_id_;
}

Room Mover::reserve(Tier tier, int64_t count) {
  Pool& pool = tree_.pool(tier);
  if (pool.free() >= count) return Room::kNow;
  if (pool.room_later() < count) return Room::kNone;
  int64_t goal = count;
  if (tier == kDevice && policy == WritePolicy::kBack)
    goal = std::max(count, pool.capacity() / kWriteBackShare);
  auto coming = [&] { return pool.free() + pool.in_slots[Slot::kLeaving]; };
  while (coming() < goal && pool.in_slots[Slot::kIdle]) evict(tier, goal - coming());
  return pool.free() >= count ? Room::kNow : Room::kLater;
}

void Mover::evict_all(Tier tier) {
  Pool& pool = tree_.pool(tier);
  while (pool.in_slots[Slot::kIdle]) evict(tier, pool.capacity());
}

// Evicts one victim. Full attention is trimmed from its tail, and takes along all else that its pages had.
void Mover::evict(Tier tier, int64_t count) {
  Slot& victim = *tree_.victim(tier);
  Node* node = tree_.hold(victim.node);
  const bool whole_node = tree_.components[victim.component].kind == Component::kFull;
  auto goes = [&](int c) {
    return node->states[c].in[tier].evictable() && (whole_node || c == victim.component);
  };
  if (whole_node) {
    int64_t page_blocks = 0;
    for (int c = 0; c < tree_.count(); c++) {
      if (goes(c))
        (tree_.components[c].paged() ? page_blocks += tree_.components[c].blocks
                                     : count -= tree_.components[c].blocks);
    }
    int64_t pages = std::max<int64_t>(1, (count + page_blocks - 1) / page_blocks);
    if (pages < node->pages()) tree_.at(node, node->end - pages);
  }
  const int first = node->start;
  for (int c = 0; c < tree_.count(); c++) {
    // Writing back may split the node, so this is a range from here on.
    Range range{node, tree_.components[c].paged() ? first : node->end - 1, c};
    if (!goes(c)) continue;
    if (tier == kDevice && policy == WritePolicy::kBack) {
      tree_.each(range, tier, [&](Slot& slot) { slot.node->states[c].backed_up = false; });
      save(range, 0);
    }
    tree_.each(range, tier, [&](Slot& slot) { tree_.leave(slot); });
  }
  tree_.release(node);
}

void Mover::copy(const Range& range, Tier to) {
  Blocks targets;
  tree_.pool(to).take(blocks_of(range), targets);
  scatter(range, to, targets);
  Order::Kind kind = to == kDevice ? Order::kLoad : Order::kBackup;
  start({.kind = kind, .device = gather(range, kDevice), .host = gather(range, kHost)},
        {.kind = kind, .range = range, .occupies = {true, true}});
}

void Mover::back_up(const Range& range) {
  Range fitting = shorten(range, tree_.pool(kHost).room());
  if (!pages_of(fitting)) return;
  reserve(kHost, blocks_of(fitting));
  copy(fitting, kHost);
  tree_.each(fitting, kHost, [&](Slot& slot) { slot.node->states[range.component].backed_up = true; });
}

void Mover::write(const Range& range, Tier from, bool overwrite) {
  const int64_t limit = std::max(tree_.pool(kHost).capacity() / 2, tree_.pool(kDevice).capacity());
  Range fitting = shorten(range, limit - writing_blocks);
  skipped_write_blocks += blocks_of(range) - blocks_of(fitting);
  in_pieces(fitting, [&](const Range& piece) {
    Order order{
        .kind = Order::kWrite, .hashes = tree_.hashes(piece.last, piece.first), .overwrite = overwrite};
    (from == kDevice ? order.device : order.host) = gather(piece, from);
    tree_.each(piece, from, [&](Slot& slot) { slot.node->states[piece.component].stored = true; });
    writing_blocks += blocks_of(piece);
    start(std::move(order),
          {.kind = Order::kWrite, .range = piece, .occupies = {from == kDevice, from == kHost}});
  });
}

void Mover::save(const Range& range, int uses, bool overwrite) {
  if (tree_.is_void(range.last)) return;
  auto offers = [&](const Node& node, const Slot& slot) {
    return node.uses >= uses && !slot.empty() && !slot.spare;
  };
  if (tree_.pool(kHost).capacity()) {
    auto wanted = [&](const Node& node, const State& state) {
      return offers(node, state.in[kDevice]) && state.in[kHost].empty() && !state.backed_up;
    };
    for (const Range& run : runs(range, wanted)) back_up(run);
  }
  if (!has_store_) return;
  for (Tier from : {kHost, kDevice}) {
    auto wanted = [&](const Node& node, const State& state) {
      return offers(node, state.in[from]) && !state.stored && (from == kHost || state.in[kHost].empty());
    };
    for (const Range& run : runs(range, wanted)) write(run, from, overwrite);
  }
}

void Mover::touch(const Range& range) {
  if (!has_store_ || tree_.is_void(range.last) || touches_ >= kMostTouches) return;
  std::vector<Range> stored = runs(range, [](const Node&, const State& state) { return state.stored; });
  for (auto run = stored.rbegin(); run != stored.rend(); ++run, touches_++) {
    start({.kind = Order::kTouch, .hashes = tree_.hashes(run->last, run->first)},
          {.kind = Order::kTouch, .range = *run});
  }
}

void Mover::persist(Node* node) {
  if (!has_store_ || !node->parent) return;
  for (int c = 0; c < tree_.count(); c++) {
    const Range range = tree_.needed(node, c);
    // A superseded boundary is spare, and would not be written.
    for (Tier tier : kMemories) tree_.each(range, tier, [&](Slot& slot) { tree_.renew(slot, false); });
    touch(range), save(range, 0);
  }
}

int64_t Mover::lacking(const Range& range) const {
  int64_t blocks = 0;
  tree_.each(range, kDevice, [&](Slot& slot) {
    const State& state = slot.node->states[range.component];
    if (slot.empty() && (state.resident() || !state.reading))
      blocks += tree_.blocks_of(slot.node, range.component);
  });
  return blocks;
}

void Mover::load(const Range& range) {
  auto wanted = [](const Node&, const State& state) { return state.in[kDevice].empty() && state.resident(); };
  for (const Range& run : runs(range, wanted)) {
    copy(run, kDevice);
    tree_.each(run, kDevice, [&](Slot& slot) {
      State& state = slot.node->states[run.component];
      state.loading = last_id_;
      if (state.fresh_before != kFresh || state.origin != kStore) state.origin = kHost;
      state.fresh_before = kFresh;
    });
  }
}

void Mover::read(const Range& range, bool to_device) {
  Pool& host = tree_.pool(kHost);
  auto wanted = [](const Node&, const State& state) { return !state.resident() && !state.reading; };
  for (Range run : runs(range, wanted)) {
    // A prefetch is a guess, so it may not turn over the whole host tier.
    if (!to_device) run = shorten(run, std::min(host.room(), host.capacity() / 2 - prefetching_blocks_));
    in_pieces(run, [&](const Range& piece) {
      const int64_t count = blocks_of(piece);
      Order order{.kind = Order::kRead, .hashes = tree_.hashes(piece.last, piece.first)};
      if (to_device) tree_.pool(kDevice).take(count, order.device);
      if (host.room() >= count) reserve(kHost, count), host.take(count, order.host);
      if (!to_device) prefetching_blocks_ += count;
      OrderId id =
          start(order, {.kind = Order::kRead, .range = piece, .targets = {order.device, order.host}});
      tree_.each(piece, kDevice, [&](Slot& slot) { slot.node->states[piece.component].reading = id; });
    });
  }
}

OrderId Mover::lookup(Node* last, int first) {
  Order order{.kind = Order::kLookup, .hashes = tree_.hashes(last, first)};
  for (int c = 0; c < tree_.count(); c++) {
    std::string& resident = order.resident.emplace_back(last->end - first, 0);
    for (Node* node = last; node->end > first; node = node->parent) {
      int from = tree_.components[c].paged() ? std::max(first, node->start) : node->end - 1;
      std::fill_n(&resident[from - first], node->end - from, node->states[c].resident());
    }
  }
  return start(std::move(order), {.kind = Order::kLookup, .range = {last, first, 0}});
}

OrderId Mover::clear_store() {
  return start({.kind = Order::kClear}, {.kind = Order::kClear, .range = {tree_.root(), 0, 0}});
}

void Mover::cancel(OrderId id) {
  auto found = transfers_.find(id);
  if (found == transfers_.end() || found->second.cancelled) return;
  found->second.cancelled = true;
  for (Tier tier : kMemories) tree_.pool(tier).abandoned += found->second.targets[tier].size();
  orders.push_back({.kind = Order::kCancel, .id = id});
}

void Mover::cancel_all(bool only_device_writes) {
  for (auto& [id, transfer] : transfers_) {
    if (transfer.kind == Order::kLoad || transfer.kind == Order::kBackup || transfer.kind == Order::kClear)
      continue;
    if (!only_device_writes || (transfer.kind == Order::kWrite && transfer.occupies[kDevice])) cancel(id);
  }
}

void Mover::finish_read(Transfer& transfer, int good_end) {
  const Range& range = transfer.range;
  const Range good =
      shorten(range, int64_t{good_end - range.first} * tree_.components[range.component].blocks);
  if (transfer.targets[kDevice].empty()) prefetching_blocks_ -= blocks_of(range);
  tree_.each(range, kDevice, [&](Slot& slot) {
    State& state = slot.node->states[range.component];
    state.reading = 0;
    if (state.resident()) return;
    state.stored = state.backed_up = slot.node->end <= good_end;
    state.origin = kStore, state.fresh_before = kFresh;
    slot.node->computed |= state.stored;
  });
  for (Tier tier : kMemories) {
    std::span<const Block> blocks = transfer.targets[tier];
    if (blocks.empty()) continue;
    if (transfer.cancelled) tree_.pool(tier).abandoned -= blocks.size();
    scatter(good, tier, blocks.first(blocks_of(good)));
    tree_.pool(tier).give(blocks.subspan(blocks_of(good)));
  }
}

int Mover::complete(OrderId id, int pages, bool faulted) {
  auto entry = transfers_.extract(id);
  if (!entry)
    throw InputError("order " + std::to_string(id) + " is not in flight; report each completion once");
  Transfer& transfer = entry.mapped();
  const Range& range = transfer.range;
  const int good_end = range.first + std::clamp(pages, 0, pages_of(range));

  if (transfer.kind == Order::kRead) finish_read(transfer, good_end);
  if (transfer.kind == Order::kWrite) writing_blocks -= blocks_of(range);
  if (transfer.kind == Order::kTouch) touches_--;
  if (transfer.kind == Order::kLoad) {
    tree_.each(range, kDevice, [&](Slot& slot) { slot.node->states[range.component].loading = 0; });
  }
  const bool repair = transfer.kind == Order::kTouch && !faulted;
  if ((transfer.kind == Order::kWrite || repair) && good_end < range.last->end) {
    if (tree_.components[range.component].paged()) tree_.at(range.last, good_end);
    Range lost{range.last, good_end, range.component};
    tree_.each(lost, kDevice, [&](Slot& slot) { slot.node->states[range.component].stored = false; });
    if (repair) save(lost, 0);
  }
  for (Tier tier : kMemories) {
    if (transfer.occupies[tier]) tree_.occupy(range, tier, -1);
  }
  tree_.release(range.last);
  return good_end;
}

}  // namespace hicache
