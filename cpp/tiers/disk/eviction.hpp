// Which object goes next: the one whose stamp is lowest, unless it is pinned. lifetimes.hpp sets the stamps.
//
// A renewal only writes a stamp, so no order is kept. Instead one pass over the catalog lists the lowest
// thirty-second, and notes in the catalog's head how far the list reaches. No stamp is ever set below that.
// So whichever of the listed objects still has its stamp comes before all outside the list, whatever other
// processes have done since. An eviction thus costs about 32 entries' worth of reading.
//
// As in memory, pins are favoured up to half of the store, and what only a closed session used goes first.
#pragma once

#include <optional>
#include <vector>

#include "catalog.hpp"

namespace hicache::disk {

// It needs the folder's lock. The session's objects are found later, by one pass for all that have closed.
void close_session(Catalog::View& entries, uint32_t digest);

class EvictionOrder {
 public:
  struct Candidate {
    uint64_t stamp;
    EntryId id;
    auto operator<=>(const Candidate&) const = default;
  };

  explicit EvictionOrder(uint64_t capacity_extents) : capacity_extents_(capacity_extents) {}

  // Whether the next object is known without a pass over the catalog. Those with a `spared` stamp never are.
  bool has_candidate(const Catalog::View& entries, Run spared);
  // The caller has the folder's lock. A pass that finds less than the index has in use throws Damaged, so
  // that the room of entries that were lost comes back once it is needed.
  std::optional<Candidate> take(Catalog::View& entries, uint64_t used_extents, Run spared);

 private:
  void refill(Catalog::View& entries, uint64_t used_extents, Run spared);

  const uint64_t capacity_extents_;
  std::vector<Candidate> lowest_last_;
  uint64_t taken_ = 0, closings_ = 0;  // Since the last pass, and as of it.
};

}  // namespace hicache::disk
