#include "tree/steps.hpp"

#include <numeric>

namespace hicache {

using std::to_string;

Steps::Steps(Tree& tree, Mover& mover, Leases& leases, Tables tables, int64_t max_length, bool layerwise)
    : widths(tree.count()),
      tree_(tree),
      mover_(mover),
      leases_(leases),
      tables_(std::move(tables)),
      max_length_(max_length),
      layerwise_(layerwise),
      filled_(tree.count(), std::vector<int64_t>(tables_.max_batch)) {}

void Steps::check(const std::vector<Entry>& entries, int64_t pad_to) {
  if (pad_to > tables_.max_batch) {
    throw InputError("pad_to is " + to_string(pad_to) + "; max_running allows " +
                     to_string(tables_.max_batch));
  }
  int64_t tokens = std::max<int64_t>(0, pad_to - std::ssize(entries));
  std::vector<bool> rows(tables_.max_batch + 1);
  for (const Entry& entry : entries) {
    const Lease& lease = leases_.get(entry.lease);
    if (rows[lease.row]) throw InputError("a lease is in the step twice; list it once, with all its tokens");
    rows[lease.row] = true;
    if (lease.spoiled) {
      throw InputError(
          "a lease's recurrent state ran ahead of what it committed; suspend and resume it, and list leases "
          "as "
          "tentative if they may commit fewer tokens than prepared");
    }
    if (entry.count < 1)
      throw InputError("a count is " + to_string(entry.count) + "; each must be 1 or more");
    if (entry.count > max_length_ - leases_.length(lease)) {
      throw InputError(to_string(entry.count) + " more tokens after " + to_string(leases_.length(lease)) +
                       " pass the " + to_string(max_length_) +
                       " that fit; end the sequence, or raise device_size");
    }
    tokens += entry.count;
  }
  if (tokens > tables_.max_tokens) {
    throw InputError("a step of " + to_string(tokens) + " tokens passes max_step_tokens, which is " +
                     to_string(tables_.max_tokens) + "; take smaller chunks, or raise it");
  }
}

// Blocks that a paged component needs, beyond those it has, for `length` tokens. Negative if it has more.
int64_t Steps::lacking(const Lease& lease, int component, int64_t length) const {
  const Part& part = lease.parts[component];
  int64_t pages = (length + tree_.page_tokens - 1) / tree_.page_tokens - part.first;
  return pages * tree_.components[component].blocks - std::ssize(part.table);
}

Room Steps::prepare(const std::vector<Entry>& entries, int64_t pad_to) {
  abandon();
  check(entries, pad_to);
  auto wants_snapshot = [&](const Lease& lease, int c, int64_t length) {
    return length % tree_.page_tokens == 0 && lease.parts[c].rolling.empty();
  };
  int64_t snapshots = 0;
  needed_blocks = 0;
  for (const Entry& entry : entries) {
    Lease& lease = leases_.get(entry.lease);
    if (!layerwise_ && !leases_.loaded(lease)) return Room::kLater;
    const int64_t length = leases_.length(lease) + entry.count;
    for (int c = 0; c < tree_.count(); c++) {
      const Component& component = tree_.components[c];
      needed_blocks += component.paged() ? lacking(lease, c, length) : entry.tentative * component.blocks;
      if (!component.paged() && wants_snapshot(lease, c, length)) snapshots += component.blocks;
    }
  }
  Pool& pool = tree_.pool(kDevice);
  if (pool.room_later() < needed_blocks + snapshots) snapshots = 0;  // a lost boundary beats a refused step
  if (Room room = mover_.reserve(kDevice, needed_blocks + snapshots); room != Room::kNow) return room;

  std::ranges::fill(widths, 0);
  for (size_t i = 0; i < entries.size(); i++) {
    Lease& lease = leases_.get(entries[i].lease);
    const int64_t length = leases_.length(lease) + entries[i].count;
    for (int c = 0; c < tree_.count(); c++) {
      Part& part = lease.parts[c];
      if (tree_.components[c].paged()) {
        pool.take(lacking(lease, c, length), part.table);
        continue;
      }
      if (snapshots && wants_snapshot(lease, c, length)) pool.take(tree_.components[c].blocks, part.rolling);
      if (!entries[i].tentative) continue;
      pool.take(tree_.components[c].blocks, part.checkpoint);
      mover_.orders.push_back(
          {.kind = Order::kSnapshot, .component = c, .device = part.checkpoint, .row = lease.row});
    }
    fill_row(i, &lease, entries[i].count);
  }
  for (int64_t i = entries.size(); i < pad_to; i++) fill_row(i, nullptr, 1);
  open_ = entries;
  return Room::kNow;
}

// With no lease, the row is padding.
void Steps::fill_row(int64_t index, const Lease* lease, int64_t count) {
  const int64_t length = lease ? leases_.length(*lease) : 0, offset = tables_.offsets[index];
  const int64_t page_tokens = tree_.page_tokens;
  tables_.offsets[index + 1] = offset + count;
  tables_.lengths[index] = length + count;
  tables_.rows[index] = lease ? lease->row : 0;
  std::iota(tables_.positions + offset, tables_.positions + offset + count, length);

  static const Part kNoPart;
  for (int c = 0; c < tree_.count(); c++) {
    if (!tree_.components[c].paged()) continue;
    const Tables::Paged& out = tables_.paged[c];
    const Part& part = lease ? lease->parts[c] : kNoPart;
    const int64_t groups = tree_.components[c].blocks, pages = part.table.size() / groups;
    const int64_t stale = std::max(pages, std::exchange(filled_[c][index], pages));
    widths[c] = std::max(widths[c], stale);
    out.starts[index] = part.first * page_tokens;
    for (int64_t group = 0; group < groups; group++) {
      int32_t* row = out.pages + (group * tables_.max_batch + index) * out.width;
      if (groups == 1) std::ranges::copy(part.table, row);
      for (int64_t page = 0; groups > 1 && page < pages; page++)
        row[page] = part.table[page * groups + group];
      std::fill(row + pages, row + stale, 0);
      int64_t* slots = out.slots + group * tables_.max_tokens + offset;
      int64_t page = length / page_tokens - part.first, within = length % page_tokens;
      for (int64_t done = 0; done < count; page++, within = 0) {
        int64_t run = std::min(count - done, page_tokens - within);
        std::iota(slots + done, slots + done + run, row[page] * page_tokens + within);
        done += run;
      }
    }
  }
}

void Steps::finish(const Entry& entry, const Tokens& tokens) {
  Lease& lease = leases_.get(entry.lease);
  const bool steps_back = std::ssize(tokens) < entry.count && tree_.has(Component::kRecurrent);
  if (!steps_back) leases_.commit(lease, tokens);
  lease.spoiled = steps_back && !entry.tentative;
  Pool& pool = tree_.pool(kDevice);
  for (int c = 0; c < tree_.count(); c++) {
    Part& part = lease.parts[c];
    if (tree_.components[c].paged()) {
      int64_t surplus = -lacking(lease, c, leases_.length(lease));
      pool.give(std::span(part.table).last(surplus));
      part.table.resize(part.table.size() - surplus);
    } else if (entry.tentative) {
      if (steps_back) {
        mover_.orders.push_back(
            {.kind = Order::kRestore, .component = c, .device = part.checkpoint, .row = lease.row});
      }
      pool.give_all(part.checkpoint);
    }
  }
}

void Steps::commit(const std::vector<Tokens>& tokens) {
  if (tokens.size() != open_.size()) {
    throw InputError("commit got " + to_string(tokens.size()) +
                     " sequences; give one for each of the step's " + to_string(open_.size()) + " leases");
  }
  for (size_t i = 0; i < tokens.size(); i++) {
    if (std::ssize(tokens[i]) > open_[i].count) {
      throw InputError("commit got " + to_string(tokens[i].size()) + " tokens for a lease that prepared " +
                       to_string(open_[i].count) + "; give only those that this step computed");
    }
    tokens[i].check();
  }
  const std::vector<Entry> entries = std::exchange(open_, {});
  for (size_t i = 0; i < entries.size(); i++) finish(entries[i], tokens[i]);
  for (LeaseId id : std::exchange(closing_, {})) leases_.close(leases_.get(id));
}

void Steps::abandon() {
  if (!open_.empty()) commit(std::vector(open_.size(), Tokens(static_cast<const Token*>(nullptr), 0)));
}

bool Steps::contains(LeaseId id) const {
  return std::ranges::any_of(open_, [&](const Entry& entry) { return entry.lease == id; });
}

void Steps::close(LeaseId id) {
  if (!contains(id)) return leases_.close(leases_.get(id));
  closing_.push_back(id);
  if (closing_.size() == open_.size()) abandon();
}

}  // namespace hicache
