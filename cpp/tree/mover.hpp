// Decides what moves between tiers, and makes room. It issues orders and is told when they end.
//
// An order holds its node and occupies its slots until its completion, whatever was cancelled meanwhile. A
// copy between memories cannot fail, so its target is filled at once. A read can, so it keeps its blocks to
// itself until they are known to be good.
#pragma once

#include <optional>
#include <utility>

#include "tree/tree.hpp"

namespace hicache {

// The fields of every order in hicache/orders.py.
struct Order {
  enum Kind {
    kLoad,
    kBackup,
    kLookup,
    kRead,
    kWrite,
    kTouch,
    kClear,
    kCancel,
    kSnapshot,
    kRestore,
    kClone
  } kind;
  OrderId id = 0;
  int component = 0;
  Blocks device{}, host{};  // a clone's source and target
  std::string hashes{};
  std::vector<std::string> resident{};
  int row = 0;
  bool overwrite = false;
};

enum class WritePolicy { kThrough, kSelective, kBack };
enum class Room { kNow, kLater, kNone };

class Mover {
 public:
  Mover(Tree& tree, WritePolicy policy, bool has_store, int order_blocks);

  const WritePolicy policy;
  std::vector<Order> orders;  // issued, and not yet taken
  int64_t writing_blocks = 0, skipped_write_blocks = 0;

  // Evicts until `count` blocks are free. kLater: they will be, once transfers have ended.
  Room reserve(Tier tier, int64_t count);
  void evict_all(Tier tier);

  // Copies what only the device has to the host and the store, for nodes of at least `uses` uses.
  void save(const Range& range, int uses, bool overwrite = false);
  // Renews a range in the store, and rewrites what the store turns out to have lost.
  void touch(const Range& range);
  // Does both, for all that the boundary at a node needs.
  void persist(Node* node);
  // The caller has reserved the device blocks for these two, and pinned the host's.
  void load(const Range& range);
  void read(const Range& range, bool to_device);
  // Device blocks that load() and read() would take.
  int64_t lacking(const Range& range) const;

  OrderId lookup(Node* last, int first);
  OrderId clear_store();
  void cancel(OrderId id);
  // Cancels the store orders: all of them, or only the writes that hold device blocks.
  void cancel_all(bool only_device_writes);
  // Returns the page at which the order's success ends.
  int complete(OrderId id, int pages, bool faulted);
  bool in_flight(OrderId id) const { return transfers_.contains(id); }

 private:
  friend class Audit;

  struct Transfer {
    Order::Kind kind;
    Range range;
    std::array<bool, 2> occupies{};
    std::array<Blocks, 2> targets{};  // of a read
    bool cancelled = false;
  };

  int pages_of(const Range& range) const { return range.last->end - range.first; }
  int64_t blocks_of(const Range& range) const;
  Range shorten(const Range& range, int64_t blocks);
  template <class Wanted>
  std::vector<Range> runs(const Range& range, Wanted wanted) const;
  template <class Visit>
  void in_pieces(Range range, Visit visit);
  Blocks gather(const Range& range, Tier tier) const;
  void scatter(const Range& range, Tier tier, std::span<const Block> blocks);
  OrderId start(Order order, Transfer transfer);

  void evict(Tier tier, int64_t count);
  void copy(const Range& range, Tier to);
  void back_up(const Range& range);
  void write(const Range& range, Tier from, bool overwrite);
  void finish_read(Transfer& transfer, int good_end);

  Tree& tree_;
  const bool has_store_;
  const int order_blocks_;  // store orders are cut to this, so that a timeout keeps what has arrived
  std::map<OrderId, Transfer> transfers_;
  OrderId last_id_ = 0;
  int64_t prefetching_blocks_ = 0;
  int touches_ = 0;
};

}  // namespace hicache
