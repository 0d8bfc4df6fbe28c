// What callers say about the future: a session is open or closed, or a prefix is pinned.
//
// A hint raises the rank of a path, and the tree evicts lower ranks first. It holds no blocks, so it can
// never refuse a step.
#pragma once

#include <list>

#include "tree/tree.hpp"

namespace hicache {

class Hints {
 public:
  explicit Hints(Tree& tree) : tree_(tree) {}

  void open_session(HintId id) { hints_[id]; }
  // Extends a session, if it is still open, to where a request of it has ended.
  void follow(HintId id, Node* last);
  void pin(HintId id, Node* last);
  // With `done`, what only this session used goes first from now on.
  void drop(HintId id, bool done);

 private:
  friend class Audit;

  void place(HintId id, Node* last, Rank rank);
  void lift(Hint& hint, HintId retired);
  void count(Node* last, Rank rank, int change);

  Tree& tree_;
  std::unordered_map<HintId, std::list<Hint>> hints_;  // a session has one for each branch, the oldest first
};

}  // namespace hicache
