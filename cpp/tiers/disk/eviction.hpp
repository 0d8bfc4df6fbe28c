// Which object goes next: exactly the one whose stamp is lowest.
//
// A renewal only writes a stamp, so no order is kept. Instead one pass over the catalog lists the oldest
// eighth. Stamps only rise, so whichever of those still has its stamp is older than all outside the list,
// whatever other processes have done since. An eviction thus costs about eight entries' worth of reading.
#pragma once

#include <optional>
#include <vector>

#include "catalog.hpp"

namespace hicache::disk {

class EvictionOrder {
 public:
  struct Candidate {
    uint64_t stamp;
    EntryId id;
    auto operator<=>(const Candidate&) const = default;
  };

  // Whether the next object is known without a pass over the catalog.
  bool has_candidate(const Catalog::View& entries);
  // The caller has the folder's lock. A pass that finds less than the index has in use throws Damaged, so
  // that the room of entries that were lost comes back once it is needed.
  std::optional<Candidate> oldest(const Catalog::View& entries, uint64_t used_extents);
  // Drops the oldest from the list.
  void pop() { oldest_last_.pop_back(); }

 private:
  void refill(const Catalog::View& entries, uint64_t used_extents);

  std::vector<Candidate> oldest_last_;
};

}  // namespace hicache::disk
