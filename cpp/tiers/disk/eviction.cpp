#include "eviction.hpp"

#include "standing.hpp"

namespace hicache::disk {
namespace {

using Candidate = EvictionOrder::Candidate;

constexpr uint64_t kEntriesPerListed = 32, kLeastListed = 16;
// So that new pages never go first, this many lists' worth of objects are always stamped in the past.
constexpr uint64_t kListsInThePast = 4;
// A closed session brings the next pass forward, to where an eviction pays for reading this many entries.
constexpr uint64_t kEntriesPerHurriedEviction = 256, kEntriesOfAFreePass = 4096;
// Far below kFirstStamp, so a stamp's lower bits alone come before all others, and keep their order.
constexpr uint64_t kRetiredStamps = uint64_t{1} << 56;

// Keeps the lowest of the candidates that it is offered.
class Lowest {
 public:
  explicit Lowest(size_t wanted) : wanted_(wanted) {}

  void offer(Candidate candidate) {
    if (candidate.stamp <= limit_) list_.push_back(candidate);
    if (list_.size() == 2 * wanted_) trim();
  }

  std::vector<Candidate> sorted() {
    trim();
    std::ranges::sort(list_);
    return std::move(list_);
  }

 private:
  void trim() {
    if (list_.size() <= wanted_) return;
    std::nth_element(list_.begin(), list_.begin() + wanted_, list_.end());
    limit_ = list_[wanted_].stamp;
    list_.resize(wanted_);
  }

  const size_t wanted_;
  std::vector<Candidate> list_;
  uint64_t limit_ = ~uint64_t{0};
};

void retire_closed_sessions(Catalog::View& entries) {
  std::vector<uint32_t> closed = entries.take_closed_sessions();
  if (closed.empty()) return;
  std::ranges::sort(closed);
  for (EntryId id = 0; id < entries.size(); ++id) {
    if (entries.standing(id) <= Standing::kShared ||
        !std::ranges::binary_search(closed, entries.standing(id)))
      continue;
    if (const auto stamp = entries.stamp_of_head(id)) entries.restamp(id, *stamp % kRetiredStamps + 1);
    entries.set_standing(id, Standing::kNew);
  }
}

bool has(Run stamps, uint64_t stamp) { return stamp - stamps.start < stamps.count; }

}  // namespace

void close_session(Catalog::View& entries, uint32_t digest) {
  const uint32_t session = Standing::of_session(digest).word;
  if (entries.add_closed_session(session)) return;
  retire_closed_sessions(entries);
  entries.add_closed_session(session);
}

bool EvictionOrder::has_candidate(const Catalog::View& entries, Run spared) {
  const bool affords_pass = taken_ * kEntriesPerHurriedEviction + kEntriesOfAFreePass >= entries.size();
  if (affords_pass && entries.head().closings != closings_) return false;
  for (; !lowest_last_.empty(); lowest_last_.pop_back()) {
    const auto [stamp, id] = lowest_last_.back();
    if (entries.stamp_of_head(id) == stamp && !has(spared, stamp)) return true;
  }
  return false;
}

std::optional<Candidate> EvictionOrder::take(Catalog::View& entries, uint64_t used_extents, Run spared) {
  if (!has_candidate(entries, spared)) refill(entries, used_extents, spared);
  if (lowest_last_.empty()) return {};
  const Candidate next = lowest_last_.back();
  lowest_last_.pop_back();
  taken_++;
  return next;
}

void EvictionOrder::refill(Catalog::View& entries, uint64_t used_extents, Run spared) {
  retire_closed_sessions(entries);
  taken_ = 0, closings_ = entries.head().closings;
  lowest_last_.clear();

  const size_t most = std::max(entries.size() / kEntriesPerListed, kLeastListed);
  const double time_s = entries.time_s();
  Lowest ordinary(kListsInThePast * most), pinned(most);
  uint64_t objects = 0, found_extents = 0, pinned_extents = 0;
  for (EntryId id = 0; id < entries.size(); ++id) {
    const auto stamp = entries.stamp_of_head(id);
    if (!stamp) continue;
    const uint64_t extents = extents_for(entries.size_bytes(id));
    if (extents <= used_extents) found_extents += extents;
    const bool is_pinned = *stamp && Standing{entries.standing(id)}.is_pinned_at(time_s);
    pinned_extents += is_pinned * extents, objects++;
    if (!has(spared, *stamp)) (is_pinned ? pinned : ordinary).offer({*stamp, id});
  }
  if (found_extents < used_extents) throw Damaged("objects of the index are not in the catalog");

  std::vector<Candidate> list = ordinary.sorted();
  if (!list.empty()) {
    // The catalog may have room for far more objects than the page file has.
    const size_t listed = std::max(objects / kEntriesPerListed, kLeastListed);
    const uint64_t past = list[std::min(list.size(), kListsInThePast * listed) - 1].stamp;
    list.resize(std::min(list.size(), listed));
    entries.note_listed(list.back().stamp, past);
  }
  std::vector<Candidate> pins;
  for (const Candidate& pin : pinned.sorted()) {
    if (2 * pinned_extents <= capacity_extents_ && !(list.empty() && pins.empty())) break;
    pinned_extents -= extents_for(entries.size_bytes(pin.id));
    pins.push_back(pin);
  }
  list.insert(list.begin(), pins.begin(), pins.end());
  lowest_last_.assign(list.rbegin(), list.rend());
}

}  // namespace hicache::disk
