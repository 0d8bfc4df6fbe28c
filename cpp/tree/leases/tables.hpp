// Writes a step's tables into the caller's arrays, whose shapes are in hicache/tree/tables.py.
//
// From one step to the next, a lease mostly keeps its place in the batch and gains a page at most. So a row
// of a page table is only compared from where it may have changed, and the entries that did change are
// listed, for a caller who has to copy them to a device.
#pragma once

#include "tree/leases/lease.hpp"

namespace hicache {

// They are at fixed addresses.
struct Arrays {
  struct Paged {
    int32_t* pages;
    int64_t* slots;
    int32_t* starts;
    int64_t width;
  };
  int64_t* positions;
  int32_t *offsets, *lengths;
  int64_t* rows;
  std::vector<Paged> paged;  // By component. Those of recurrent ones are null.
  int64_t max_batch, max_tokens;
};

class Tables {
 public:
  Tables(const Tree& tree, Arrays arrays, bool lists_changes);

  const Arrays arrays;
  // By component, flat indices into its `pages`. They gather until the caller clears them.
  std::vector<std::vector<int64_t>> changed;

  // Rows are filled in order. `length` is the lease's before the step. With no lease, the row is padding.
  void fill_row(int64_t index, const Lease* lease, int64_t length, int64_t count);

 private:
  // What one row of one component was last filled with.
  struct Filled {
    int64_t tenure = 0;
    int first = 0;
    int64_t shared_pages = 0;
    int64_t pages = 0;
  };

  void fill_pages(int component, int64_t index, const Part& part, int64_t tenure);
  void fill_slots(int component, int64_t index, const Part& part, int64_t length, int64_t count);
  int64_t row_start(int component, int64_t group, int64_t index) const {
    return (group * arrays.max_batch + index) * arrays.paged[component].width;
  }

  const Tree& tree_;
  const bool lists_changes_;
  std::vector<std::vector<Filled>> filled_;  // By component and row.
};

}  // namespace hicache
