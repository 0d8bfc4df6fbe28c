// A request's hold on the tree: opening and seating it (leases.cpp), and growing it (commits.cpp).
//
//   open -> waiting <-> seated -> running -> closed
//              ^---- suspend -------'
//
// A waiting lease holds no blocks, so leases that do not fit cannot deadlock each other. A seated one pins
// all that its boundary needs on the device, even what is still on its way there.
#pragma once

#include "tree/eviction/hints.hpp"
#include "tree/mover.hpp"

namespace hicache {

// One component of a lease.
struct Part {
  Blocks table;  // paged: the blocks of the pages from `first` on
  int first = 0;
  int shared = 0;     // pages before this are pinned in the tree, and the rest are the lease's own
  Blocks rolling;     // recurrent: the snapshot at the latest page edge, published only if it is the last
  Blocks checkpoint;  // recurrent: the state before a tentative step
};

// What the eviction policy and the hints need to know of a lease.
struct Request {
  HintId session = 0;
  int priority = 0;
  int64_t output_tokens = -1;  // if the caller says so, rather than commit them
  int64_t prompt_tokens = 0;
  double arrived_s = 0;
};

struct Lease : Request {
  enum Stage { kWaiting, kSeated, kRunning } stage = kWaiting;
  LeaseId id = 0;
  Node* goal = nullptr;  // the prompt's last full page. Held, as is the tip
  Node* tip = nullptr;   // the last full page that has state
  std::vector<Token> open_page;
  Marks marks;
  std::vector<Part> parts;
  std::vector<OrderId> loads;  // that it depends on
  int row = 0;
  int limit = 0;   // of its hit
  int seen = 0;    // how far earlier leases had gone along its prompt
  int turn = 0;    // where its next turn may part from it
  int anchor = 0;  // the boundary that supersedes those before it
  int hit = 0;
  int kept_from = 0;       // it keeps no boundary before this, since it lacks their windows
  int restored = -1;       // the boundary whose state is in its row, while seated
  int rolling_at = -1;     // where the rolling snapshot was taken
  bool overwrite = false;  // the store gave it a bad page, and those after it were never checked
  bool spoiled = false;    // its row has run ahead of its tokens
};

enum class Miss { kNone, kNeverSeen, kDiverged, kEvicted, kStateMissing };

struct Hit {
  std::array<int, 3> pages_by_tier{};
  Miss miss = Miss::kNone;
  int64_t diverged_at = 0;
};

class Leases {
 public:
  Leases(Tree& tree, Mover& mover, Hints& hints, int rows, int interval);

  Lease& get(LeaseId id);
  size_t size() const { return leases_.size(); }
  int64_t length(const Lease& lease) const {
    return int64_t{lease.tip->end} * tree_.page_tokens + lease.open_page.size();
  }

  // Enters the prompt in the tree, and marks the boundaries to keep along it.
  // With no request, it only names a prompt to prefetch.
  Lease& open(const Tokens& prompt, Marks marks, int limit, std::optional<Request> request);
  // Starts bringing all that a boundary needs to the device. Returns the reads to wait for, after which it
  // must be called again. Without room now, it leaves the lease waiting.
  std::pair<Room, std::vector<OrderId>> seat(Lease& lease, int boundary);
  // Seats it at what memory has, unless it may wait for more. Returns whether it can be settled now.
  bool seat_at_once(Lease& lease, bool may_wait);
  void unseat(Lease& lease);
  // As seat, but to the host, as far as there is room, and with no pins.
  void prefetch(Lease& lease, int boundary);
  // The lease is seated with no read to wait for. It runs from here.
  Hit settle(Lease& lease);
  bool loaded(Lease& lease);
  // How far along their prompts two leases agree.
  int common(const Lease& a, const Lease& b) const;
  void keep_at(Lease& lease, int page, Keep keep);
  std::optional<int64_t> next_boundary(const Lease& lease) const;

  // Appends computed tokens, whose blocks the lease has, and publishes the pages that they fill.
  void commit(Lease& lease, const Tokens& tokens);
  std::pair<Room, Lease*> fork(Lease& parent);
  void suspend(Lease& lease);
  void close(Lease& lease);

 private:
  friend class Audit;

  Lease& make(Node* goal, Node* tip, Marks marks);
  void move(Node*& held, Node* to) { tree_.release(std::exchange(held, tree_.hold(to))); }
  static void count_use(const Lease& lease, Node& node);
  void plan(Lease& lease, Node* seen);
  bool retire_dead_branch(const Lease& lease, Node* fork);
  std::vector<Range> pin_boundary(Node* node, Tier tier);
  void restore(Lease& lease, int component);
  void explain_miss(const Lease& lease, Hit& hit);

  void share(Lease& lease, int component, Node* upto);
  void forget_before(Lease& lease, int component, int page);
  void keep_windows(Lease& lease, Node* node);
  void keep_snapshots(Lease& lease, Node* node);
  void keep_last(Lease& lease);
  void publish(Lease& lease, Slot& slot, std::span<const Block> blocks);
  void write_through(const Lease& lease, const Range& range);
  void renew_path(Node* last, int anchor);
  void vacate(Lease& lease, bool suspending);

  Tree& tree_;
  Mover& mover_;
  Hints& hints_;
  const int rows_, interval_;
  std::vector<int> free_rows_;
  std::unordered_map<LeaseId, Lease> leases_;
  LeaseId last_id_ = 0;
};

}  // namespace hicache
