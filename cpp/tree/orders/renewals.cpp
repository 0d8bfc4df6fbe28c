#include "tree/orders/renewals.hpp"

namespace hicache {
namespace {

constexpr int64_t kRenewalsPerNewPage = 8;
constexpr double kLongestWaitS = 10;
constexpr size_t kMostTips = 4096;

void raise(Promise& promise, const Promise& least) {
  for (int step = 0; step < Promise::kAges; step++)
    promise.hits_per_s[step] = std::max(promise.hits_per_s[step], least.hits_per_s[step]);
}

// Adds to the last one if they are alike.
void append(std::vector<Outlook>& outlooks, const Outlook& outlook, int pages) {
  const bool is_alike = !outlooks.empty() && outlooks.back().session == outlook.session &&
                        outlooks.back().pinned_s == outlook.pinned_s &&
                        outlooks.back().promise.hits_per_s == outlook.promise.hits_per_s;
  (is_alike ? outlooks.back() : outlooks.emplace_back(outlook)).pages += pages;
}

}  // namespace

void Renewals::add(Node* last) {
  // The list is full only while the store is stuck in the last round, and then one more renewal is no use.
  if (!mover_.has_store || tips_.size() == kMostTips) return;
  note(last);
  run_if_due();
}

void Renewals::add_pin(Node* last) {
  if (!mover_.has_store) return;
  note(last);
  run();
}

void Renewals::close_session(const std::string& name) {
  if (!mover_.has_store) return;
  run();  // Otherwise its last pages would not be known as its own.
  const Outlook closed{.kind = Outlook::kClosed, .session = Hints::digest_of(name)};
  // A rank hears only of the components that it writes.
  for (int c = 0; c < tree_.count(); c++) mover_.touch({tree_.root(), 0, c}, {closed});
}

void Renewals::note(Node* last) {
  tips_.push_back(tree_.retain(last));
  for (Node* node = last; node->parent && !node->awaits_renewal; node = node->parent) {
    node->awaits_renewal = true;
    waiting_pages_ += node->pages();
  }
}

void Renewals::before_writing(int pages) {
  new_pages_ += pages;
  run_if_due();
}

void Renewals::run_if_due() {
  if (tips_.empty() || mover_.count(Order::kTouch)) return;
  const bool paid_for = new_pages_ * kRenewalsPerNewPage >= waiting_pages_;
  if (paid_for || tips_.size() == kMostTips || tree_.now_s - last_round_s_ >= kLongestWaitS) run();
}

void Renewals::run() {
  if (tips_.empty()) return;
  // Each node goes with the latest tip below it. The tips are then renewed in the order of their use, so a
  // node comes after all that follow it.
  std::vector<int> first_page(tips_.size());
  for (size_t i = tips_.size(); i--;) {
    Node* node = tips_[i];
    for (; node->awaits_renewal; node = node->parent) node->awaits_renewal = false;
    first_page[i] = node->end;
  }
  Joins joins;
  for (size_t i = 0; i < tips_.size(); i++) {
    if (tree_.is_void(tips_[i])) continue;
    look_ahead(tips_[i], first_page[i], joins);
    for (int c = 0; c < tree_.count(); c++) touch_path(c);
  }
  for (Node* tip : tips_) tree_.release(tip);
  tips_.clear();
  waiting_pages_ = new_pages_ = 0;
  last_round_s_ = tree_.now_s;
}

// A page is worth at least as much as any that follows it.
void Renewals::look_ahead(Node* node, int first, Joins& joins) {
  path_.clear();
  Outlook outlook{.now_s = tree_.now_s};
  for (; node->end > first; node = node->parent) {
    if (path_.empty() || path_.back().node->run != node->run) {
      if (const std::optional<Promise> promise = tree_.policy().promise_of(*node)) {
        outlook.kind = Outlook::kPromised;
        raise(outlook.promise, *promise);
      }
    }
    if (const auto found = joins.find(node); found != joins.end()) raise(outlook.promise, found->second);
    outlook.session = hints_.digest_of(node->only_session);
    outlook.pinned_s = node->pinned_by ? node->pinned_until_s - tree_.now_s : 0;
    if (tree_.is_exclusive_with(kStore)) node->deferred = std::make_shared<const Outlook>(outlook);
    path_.push_back({node, outlook});
  }
  if (node->parent && outlook.kind == Outlook::kPromised) raise(joins[node], outlook.promise);
}

// One order for each unbroken run of pages, and one for each snapshot. What a pool may leave to the device
// has orders of its own, since a gap in those is no loss. The pool hears no more of it until hand_back().
void Renewals::touch_path(int component) {
  const bool is_paged = tree_.components[component].paged();
  const Outlook on_device{.kind = Outlook::kOnDevice};
  std::vector<Outlook> outlooks;
  Range run{nullptr, 0, component};
  bool is_all_stored = true;  // Otherwise a page that the touch misses may have been written since.
  bool run_is_on_device = false;
  const auto send = [&] {
    if (run.last) mover_.touch(run, outlooks, is_all_stored && !run_is_on_device);
    run.last = nullptr, is_all_stored = true;
    outlooks.clear();
  };
  for (const auto& [node, outlook] : path_) {
    State& state = node->states[component];
    // A pin may name pages that only the store has, of which this tree knows nothing.
    const bool may_be_stored = state.stored || (node->pinned_by && !state.resident());
    const bool is_told = may_be_stored && !(state.owed && tree_.is_exclusive_with(kStore));
    if (is_told) {
      const bool is_on_device = tree_.can_do_without(kStore, state) && !state.loading;
      if (is_on_device != run_is_on_device) send();
      run_is_on_device = is_on_device;
      state.owed |= is_on_device;
      if (!run.last) run.last = node;
      run.first = is_paged ? node->start : node->end - 1;
      is_all_stored &= state.stored;
      append(outlooks, is_on_device ? on_device : outlook, node->end - run.first);
    }
    if (!is_told || !is_paged) send();
  }
  send();
}

void Renewals::hand_back(std::span<const Range> ranges) {
  for (const Range& range : ranges) new_pages_ += range.pages();
  run_if_due();  // The pool should first hear what it can give up for these.
  for (const Range& range : ranges) mover_.write_again(range);
  for (const Range& range : ranges) {
    Outlook outlook = *range.last->deferred;
    outlook.pages = range.pages();
    outlook.age_s = tree_.now_s - outlook.now_s;
    outlook.pinned_s = 0;  // A new pin is told of by itself.
    mover_.touch(range, {outlook}, false);
  }
}

}  // namespace hicache
