#include "tree/leases.hpp"

namespace hicache {
namespace {

constexpr int kTemplateTokens = 16;  // chat templates rewrite up to this many of a prompt's last tokens
constexpr int kSiblingsCompared = 16;

Node* after(Node* last, int page) {
  while (last->start > page) last = last->parent;
  return last;
}

}  // namespace

Leases::Leases(Tree& tree, Mover& mover, Hints& hints, int rows, int interval)
    : tree_(tree), mover_(mover), hints_(hints), rows_(rows), interval_(interval) {
  for (int row = rows; row > 0; row--) free_rows_.push_back(row);
}

Lease& Leases::get(LeaseId id) { return leases_.at(id); }

Lease& Leases::make(Node* goal, Node* tip, Marks marks) {
  Lease& lease = leases_[++last_id_];
  lease.id = last_id_;
  lease.goal = tree_.hold(goal), lease.tip = tree_.hold(tip);
  lease.marks = std::move(marks);
  lease.parts.resize(tree_.count());
  return lease;
}

void Leases::count_use(const Lease& lease, Node& node) {
  if (!node.uses++)
    node.reply_from = lease.turn, node.priority = lease.priority, node.only_session = lease.session;
  if (node.only_session != lease.session) node.only_session = 0;
  node.priority = std::max(node.priority, lease.priority);
}

Lease& Leases::open(const Tokens& prompt, Marks marks, int limit, std::optional<Request> request) {
  Node* goal = tree_.insert(tree_.root(), prompt, marks);
  Lease& lease = make(goal, tree_.root(), std::move(marks));
  lease.limit = std::min(limit, goal->end);
  lease.turn = std::max<int64_t>(0, std::ssize(prompt) - kTemplateTokens) / tree_.page_tokens;
  if (!request) {
    renew_path(goal, 0);
    return lease;
  }
  static_cast<Request&>(lease) = *request;
  lease.prompt_tokens = prompt.size(), lease.arrived_s = tree_.now_s;
  Node* seen = tree_.root();
  for (Node* node = goal; node->parent; node = node->parent) {
    if (node->uses && !seen->parent) seen = node;
    count_use(lease, *node);
  }
  lease.seen = seen->end;
  plan(lease, seen);
  return lease;
}

void Leases::plan(Lease& lease, Node* seen) {
  const bool forks = seen->parent && seen != lease.goal && seen->children > 1;
  const bool rewrites = forks && retire_dead_branch(lease, seen);
  if (!tree_.hybrid()) return;
  // Even where no fork shows, an earlier prompt may have gone another way in its last, partial page.
  keep_at(lease, std::min(lease.seen, lease.limit), forks && !rewrites ? Keep::kLandmark : Keep::kTurn);
  keep_at(lease, lease.turn, Keep::kTurn);
  for (int page = (lease.turn - 1) / interval_ * interval_; page > lease.seen; page -= interval_) {
    keep_at(lease, page, Keep::kLandmark);
  }
}

void Leases::keep_at(Lease& lease, int page, Keep keep) {
  if (page <= 0 || page > lease.goal->end) return;
  Node* node = tree_.at(lease.goal, page);
  node->keep = std::max(node->keep, keep);
}

// A prompt that parts from a reply that nobody has used since has rewritten it, and it will not come back.
bool Leases::retire_dead_branch(const Lease& lease, Node* fork) {
  if (fork->children != 2) return false;
  Node* node = fork->first_child;
  if (node == after(lease.goal, fork->end)) node = node->next_sibling;
  // Another session's reply is its own to rewrite.
  if (node->uses != 1 || node->reply_from > fork->end || node->only_session != lease.session) return false;
  tree_.retire(node);
  return true;
}

std::optional<int64_t> Leases::next_boundary(const Lease& lease) const {
  if (!tree_.has(Component::kRecurrent)) return std::nullopt;
  int page = std::max(lease.goal->end, lease.tip->end + 1);
  for (const Node* node = lease.goal; node->end > lease.tip->end; node = node->parent) {
    if (node->keep != Keep::kNo) page = node->end;
  }
  return int64_t{page} * tree_.page_tokens;
}

int Leases::common(const Lease& a, const Lease& b) const {
  const Node *x = a.goal, *y = b.goal;
  if (x->epoch != y->epoch) return 0;
  while (x != y) (x->end >= y->end ? x : y) = (x->end >= y->end ? x : y)->parent;
  return x->end;
}

// Snapshots and windows come first: without them no page is of use, and the model waits for a snapshot whole.
std::vector<Range> Leases::pin_boundary(Node* node, Tier tier) {
  std::vector<Range> ranges;
  for (auto kind : {Component::kRecurrent, Component::kWindow, Component::kFull}) {
    for (int c = 0; c < tree_.count(); c++) {
      if (tree_.components[c].kind == kind) tree_.pin(ranges.emplace_back(tree_.needed(node, c)), tier, +1);
    }
  }
  return ranges;
}

std::pair<Room, std::vector<OrderId>> Leases::seat(Lease& lease, int boundary) {
  if (!lease.row && free_rows_.empty()) return {Room::kNone, {}};
  Node* node = tree_.at(lease.goal, boundary);
  std::vector<Range> ranges = pin_boundary(node, kDevice);
  const int restored = lease.restored;
  unseat(lease);
  lease.stage = Lease::kSeated;
  move(lease.tip, node);
  lease.row = free_rows_.back(), free_rows_.pop_back();  // the same row, if it had one
  lease.restored = restored == boundary ? restored : -1;

  int64_t lacking = 0;
  for (const Range& range : ranges) lacking += mover_.lacking(range);
  if (lacking) pin_boundary(node, kHost);  // making room must not evict the sources
  const Room room = mover_.reserve(kDevice, lacking);
  const bool fits = room == Room::kNow;
  std::vector<OrderId> reads;
  bool has_snapshots = true;
  for (const Range& range : fits ? ranges : std::vector<Range>()) {
    if (lacking) mover_.load(range), mover_.read(range, true);
    tree_.each(range, kDevice, [&](Slot& slot) {
      const State& state = slot.node->states[range.component];
      if (slot.empty() && (reads.empty() || reads.back() != state.reading)) reads.push_back(state.reading);
      if (state.loading) lease.loads.push_back(state.loading);
    });
    if (tree_.components[range.component].paged()) continue;
    has_snapshots &= reads.empty();
    if (has_snapshots && lease.restored != boundary) restore(lease, range.component);
  }
  if (fits && has_snapshots) lease.restored = boundary;
  for (const Range& range : ranges) {
    if (lacking) tree_.pin(range, kHost, -1);
  }
  if (!fits) unseat(lease);
  return {room, reads};
}

bool Leases::seat_at_once(Lease& lease, bool may_wait) {
  const int resident = tree_.match(lease.goal, lease.limit).pages;
  return (!may_wait || resident == lease.limit) && seat(lease, resident).first == Room::kNow && loaded(lease);
}

void Leases::restore(Lease& lease, int component) {
  mover_.orders.push_back({.kind = Order::kRestore,
                           .component = component,
                           .device = lease.tip->states[component].in[kDevice].blocks,
                           .row = lease.row});
}

void Leases::unseat(Lease& lease) {
  if (lease.stage != Lease::kSeated) return;
  for (int c = 0; c < tree_.count(); c++) {
    tree_.pin({lease.tip, tree_.components[c].reach(lease.tip->end), c}, kDevice, -1);
  }
  free_rows_.push_back(std::exchange(lease.row, 0));
  lease.stage = Lease::kWaiting, lease.restored = -1;
  lease.loads.clear();
}

void Leases::prefetch(Lease& lease, int boundary) {
  std::vector<Range> ranges = pin_boundary(tree_.at(lease.goal, boundary), kHost);
  for (const Range& range : ranges) mover_.read(range, false);
  for (const Range& range : ranges) tree_.pin(range, kHost, -1);
}

bool Leases::loaded(Lease& lease) {
  std::erase_if(lease.loads, [&](OrderId id) { return !mover_.in_flight(id); });
  return lease.loads.empty();
}

Hit Leases::settle(Lease& lease) {
  Hit hit;
  const int boundary = lease.hit = lease.tip->end;
  if (!lease.anchor || boundary < lease.anchor) lease.anchor = boundary;  // a resumed lease has one
  const bool by_page = tree_.has(Component::kFull);
  for (int c = 0; c < tree_.count(); c++) {
    const Component& component = tree_.components[c];
    Part& part = lease.parts[c];
    if (!component.paged()) continue;
    part.first = component.reach(boundary), part.shared = boundary;
    part.table.reserve(size_t(lease.goal->end + 1 - part.first) * component.blocks);
    part.table.resize(size_t(boundary - part.first) * component.blocks);
  }
  Tier slowest = kDevice;
  for (Node* node = lease.tip; node->parent; node = node->parent) {
    if (by_page) slowest = kDevice;
    for (int c = 0; c < tree_.count(); c++) {
      const Component& component = tree_.components[c];
      if (node->end <= component.reach(boundary)) continue;
      State& state = node->states[c];
      if (lease.id < state.fresh_before && (!by_page || component.kind == Component::kFull)) {
        slowest = std::max(slowest, state.origin);
      }
      state.fresh_before = std::min(state.fresh_before, last_id_ + 1);
      Part& part = lease.parts[c];
      if (component.paged()) {
        std::ranges::copy(state.in[kDevice].blocks,
                          &part.table[size_t(node->start - part.first) * component.blocks]);
      } else {
        tree_.pin(state.in[kDevice], -1);  // the order that restores it is already issued
      }
    }
    if (by_page) hit.pages_by_tier[slowest] += node->pages();
  }
  if (!by_page) hit.pages_by_tier[slowest] = boundary;
  lease.stage = Lease::kRunning;
  if (boundary < lease.limit) explain_miss(lease, hit);
  return hit;
}

void Leases::explain_miss(const Lease& lease, Hit& hit) {
  const Node* next = after(lease.goal, lease.tip->end);
  if (next->computed) {
    bool pages_are_there = tree_.hybrid() && tree_.match(lease.goal, lease.limit).full_pages > lease.tip->end;
    hit.miss = pages_are_there ? Miss::kStateMissing : Miss::kEvicted;
    return;
  }
  hit.miss = tree_.was_evicted(next) ? Miss::kEvicted : Miss::kNeverSeen;
  const Node* other = hit.miss == Miss::kNeverSeen ? lease.tip->first_child : nullptr;
  for (int i = 0; other && i < kSiblingsCompared; other = other->next_sibling, i++) {
    if (!other->computed) continue;
    int64_t position = int64_t{next->start} * tree_.page_tokens;
    if (other->mark == next->mark)
      position += Tokens(next->tokens).common(0, other->tokens.data(), tree_.page_tokens);
    if (position > hit.diverged_at) hit.miss = Miss::kDiverged, hit.diverged_at = position;
  }
}

}  // namespace hicache
