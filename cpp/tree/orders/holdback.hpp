// Lets the backups, writes and touches of several steps go to the link together.
//
// A handover costs the scheduler far more than one more order in it does, since a forward has left the CPU's
// caches cold. Nobody waits for these orders as a rule, so they stay issued for up to a tenth of a second.
// That is safe only if the caller comes back, so nothing is held unless it acts as a busy engine does: it
// polls between steps, and has several leases running.
#pragma once

#include "tree/orders/mover.hpp"

namespace hicache {

class Holdback {
 public:
  // With `least_running` at 0, nothing is ever held.
  Holdback(Tree& tree, Mover& mover, int least_running)
      : tree_(tree), mover_(mover), least_running_(least_running) {}

  static bool can_wait(const Order& order) {
    return order.kind == Order::kBackup || order.kind == Order::kWrite || order.kind == Order::kTouch;
  }

  void note_poll() { has_polled_ = true; }
  void note_step() { polls_between_steps_ = std::exchange(has_polled_, false); }
  // Whether the issued orders that can wait should. If not, they must all go now, and the backups are joined.
  bool holds(int running);

 private:
  bool is_much_to_hold() const;

  Tree& tree_;
  Mover& mover_;
  const int least_running_;
  bool has_polled_ = false;
  bool polls_between_steps_ = false;
  double released_s_ = 0;
};

}  // namespace hicache
