// What callers say about the future: a session is open or closed, or a prefix is pinned.
//
// A hint raises the rank of a path, and the tree evicts lower ranks first. It holds no blocks, so it can
// never refuse a step.
#pragma once

#include "tree.hpp"

namespace hicache {

class Hints {
 public:
  explicit Hints(Tree& tree) : tree_(tree) {}

  void open_session(HintId id) { hints_[id].rank = kSession; }
  // Moves a session, if it is still open, to where its latest request ended.
  void follow(HintId id, Node* last);
  void pin(HintId id, Node* last);
  // With `done`, what only this session used goes first from now on.
  void drop(HintId id, bool done);

 private:
  friend class Audit;

  void place(Hint& hint, Node* last);
  void lift(Hint& hint);
  void count(Node* last, Rank rank, int change);

  Tree& tree_;
  std::unordered_map<HintId, Hint> hints_;
};

}  // namespace hicache
