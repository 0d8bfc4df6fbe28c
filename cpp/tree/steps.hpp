// One forward of a batch: reserving its blocks, filling its tables, and committing what it computed.
#pragma once

#include "tree/leases.hpp"

namespace hicache {

// The caller's arrays, at fixed addresses. Their shapes are in hicache/tree/tables.py.
struct Tables {
  struct Paged {
    int32_t* pages;
    int64_t* slots;
    int32_t* starts;
    int64_t width;
  };
  int64_t* positions;
  int32_t *offsets, *lengths;
  int64_t* rows;
  std::vector<Paged> paged;  // by component; null for recurrent ones
  int64_t max_batch, max_tokens;
};

class Steps {
 public:
  Steps(Tree& tree, Mover& mover, Leases& leases, Tables tables, int64_t max_length, bool layerwise);

  struct Entry {
    LeaseId lease;
    int64_t count;
    bool tentative;
  };

  // All or nothing. A step that was not committed counts as having committed no tokens.
  Room prepare(const std::vector<Entry>& entries, int64_t pad_to);
  void commit(const std::vector<Tokens>& tokens);
  bool contains(LeaseId id) const;
  // The forward may still be to run, so a lease in the open step keeps its blocks until that ends.
  void close(LeaseId id);

  int64_t needed_blocks = 0;    // by the last prepare
  std::vector<int64_t> widths;  // by component: how much of its table the last prepare wrote to

 private:
  void check(const std::vector<Entry>& entries, int64_t pad_to);
  int64_t lacking(const Lease& lease, int component, int64_t length) const;
  void fill_row(int64_t index, const Lease* lease, int64_t count);
  void finish(const Entry& entry, const Tokens& tokens);
  void abandon();

  Tree& tree_;
  Mover& mover_;
  Leases& leases_;
  const Tables tables_;
  const int64_t max_length_;
  const bool layerwise_;
  std::vector<Entry> open_;
  std::vector<LeaseId> closing_;
  std::vector<std::vector<int64_t>>
      filled_;  // pages by component and row, to be nulled when a shorter one comes
};

}  // namespace hicache
