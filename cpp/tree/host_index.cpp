// The calls for an engine that owns the device. The tree then has one memory, its top tier, which is the
// engine's host tier. The engine fills it by copying, where another would by computing, so there are no
// tables.
#include "tree/core.hpp"

namespace hicache {
namespace {

// A commit gives back the blocks of pages that the tree has already, and of windows that no boundary keeps.
// This puts the null block in their place, among `reserved`, which are for the lease's last pages.
void keep_those_in_use(const Lease& lease, int component, Blocks& reserved) {
  const Part& part = lease.parts[component];
  const int first = lease.tip->end - std::ssize(reserved);
  for (const Node* node = lease.tip; node->end > first; node = node->parent) {
    const Blocks& cached = node->states[component].in[kDevice].blocks;
    for (int page = std::max(first, node->start); page < node->end; page++) {
      Block& block = reserved[page - first];
      const bool in_table = page >= part.first && part.table[page - part.first] == block;
      if (!in_table && (cached.empty() || cached[page - node->start] != block)) block = 0;
    }
  }
}

}  // namespace

// The tokens are whole pages, and each page or snapshot takes one block.
Room Core::append(Lease& lease, const Tokens& tokens, std::vector<Blocks>& to_fill) {
  require_running(lease);
  tokens.check();
  const Room room = steps_.prepare({{&lease, std::ssize(tokens), false}}, 0);
  if (room != Room::kNow) return room;

  const size_t pages = tokens.size() / tree_.page_tokens;
  for (int c = 0; c < tree_.count(); c++) {
    const Part& part = lease.parts[c];
    const bool paged = tree_.components[c].paged();
    to_fill.push_back(paged ? Blocks(part.table.end() - pages, part.table.end()) : part.rolling);
  }
  steps_.commit({tokens});
  for (int c = 0; c < tree_.count(); c++) {
    if (tree_.components[c].paged()) keep_those_in_use(lease, c, to_fill[c]);
  }
  return room;
}

std::string Core::hashes(const Lease& lease, int first_page) {
  require_running(lease);
  return first_page < lease.tip->end ? tree_.hashes(lease.tip, first_page) : std::string();
}

void Core::start_storing(const std::string& identity) {
  mover_.identity = std::make_shared<const std::string>(identity);
  mover_.has_store = true;
}

// Orders writes of what is not stored, heads first, until they occupy `most_blocks`. Returns whether that was
// all.
bool Core::store_backlog(int64_t most_blocks) {
  const Saving saving{.least_uses = mover_.policy == WritePolicy::kSelective ? 2 : 0};
  for (Node* node : Tree::subtree(tree_.root())) {
    if (mover_.writing_blocks >= most_blocks) return false;
    for (int c = 0; c < tree_.count(); c++) mover_.save({node, node->start, c}, saving);
  }
  return true;
}

}  // namespace hicache
