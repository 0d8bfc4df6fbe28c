#include "tree/leases/tables.hpp"

#include <numeric>

namespace hicache {

Tables::Tables(const Tree& tree, Arrays arrays, bool lists_changes)
    : arrays(std::move(arrays)),
      changed(tree.count()),
      tree_(tree),
      lists_changes_(lists_changes),
      filled_(tree.count(), std::vector<Filled>(this->arrays.max_batch)) {}

void Tables::fill_row(int64_t index, const Lease* lease, int64_t length, int64_t count) {
  if (!arrays.offsets) return;  // An index of the host tier has no tables.
  const int64_t offset = arrays.offsets[index];
  arrays.offsets[index + 1] = offset + count;
  arrays.lengths[index] = length + count;
  arrays.rows[index] = lease ? lease->row : 0;
  std::iota(arrays.positions + offset, arrays.positions + offset + count, length);

  static const Part kPadding;
  for (int c = 0; c < tree_.count(); c++) {
    if (!tree_.components[c].paged()) continue;
    const Part& part = lease ? lease->parts[c] : kPadding;
    arrays.paged[c].starts[index] = part.first * tree_.page_tokens;
    fill_pages(c, index, part, lease ? lease->tenure : 0);
    fill_slots(c, index, part, length, count);
  }
}

// A page has one block for each group of layers, and each group has a table of its own.
void Tables::fill_pages(int component, int64_t index, const Part& part, int64_t tenure) {
  const int64_t groups = tree_.components[component].blocks;
  const int64_t pages = part.table.size() / groups;
  const Filled before =
      std::exchange(filled_[component][index], {tenure, part.first, part.shared - part.first, pages});
  const int64_t from = before.tenure == tenure && before.first == part.first ? before.shared_pages : 0;

  for (int64_t group = 0; group < groups; group++) {
    const int64_t start = row_start(component, group, index);
    int32_t* row = arrays.paged[component].pages + start;
    for (int64_t page = from; lists_changes_ && page < std::max(pages, before.pages); page++) {
      const Block block = page < pages ? part.table[page * groups + group] : 0;
      if (row[page] != block) changed[component].push_back(start + page);
    }
    if (groups == 1) {
      std::copy(part.table.begin() + from, part.table.end(), row + from);
    } else {
      for (int64_t page = from; page < pages; page++) row[page] = part.table[page * groups + group];
    }
    if (before.pages > pages) std::fill(row + pages, row + before.pages, 0);
  }
}

void Tables::fill_slots(int component, int64_t index, const Part& part, int64_t length, int64_t count) {
  const Arrays::Paged& out = arrays.paged[component];
  const int64_t page_tokens = tree_.page_tokens;
  for (int64_t group = 0; group < tree_.components[component].blocks; group++) {
    const int32_t* block = out.pages + row_start(component, group, index) + length / page_tokens - part.first;
    int64_t* slot = out.slots + group * arrays.max_tokens + arrays.offsets[index];
    int64_t* const end = slot + count;
    for (int64_t within = length % page_tokens; slot < end; block++, within = 0) {
      const int64_t run = std::min(end - slot, page_tokens - within);
      std::iota(slot, slot + run, *block * page_tokens + within);
      slot += run;
    }
  }
}

}  // namespace hicache
