#include "eviction.hpp"

namespace hicache::disk {

bool EvictionOrder::has_candidate(const Catalog::View& entries) {
  for (; !oldest_last_.empty(); pop()) {
    if (entries.stamp_of_head(oldest_last_.back().id) == oldest_last_.back().stamp) return true;
  }
  return false;
}

std::optional<EvictionOrder::Candidate> EvictionOrder::oldest(const Catalog::View& entries,
                                                              uint64_t used_extents) {
  if (!has_candidate(entries)) refill(entries, used_extents);
  return oldest_last_.empty() ? std::nullopt : std::optional(oldest_last_.back());
}

void EvictionOrder::refill(const Catalog::View& entries, uint64_t used_extents) {
  const size_t wanted = std::max<size_t>(entries.size() / 8, 256);
  std::vector<Candidate>& list = oldest_last_;
  uint64_t limit = ~uint64_t{0}, found_extents = 0;
  const auto trim = [&] {
    if (list.size() <= wanted) return;
    std::nth_element(list.begin(), list.begin() + wanted, list.end());
    limit = list[wanted].stamp;
    list.resize(wanted);
  };
  for (EntryId id = 0; id < entries.size(); ++id) {
    const auto stamp = entries.stamp_of_head(id);
    if (!stamp) continue;
    const uint64_t extents = extents_for(entries.size_bytes(id));
    if (extents <= used_extents) found_extents += extents;
    if (*stamp <= limit) list.push_back({*stamp, id});
    if (list.size() == 2 * wanted) trim();
  }
  trim();
  std::sort(list.rbegin(), list.rend());
  if (found_extents < used_extents) throw Damaged("objects of the index are not in the catalog");
}

}  // namespace hicache::disk
