#include "tree/orders/renewals.hpp"

namespace hicache {
namespace {

constexpr int64_t kRenewalsPerNewPage = 8;
constexpr double kLongestWaitS = 10;
constexpr size_t kMostTips = 4096;

}  // namespace

void Renewals::add(Node* last) {
  // The list is full only while the store is stuck in the last round, and then one more renewal is no use.
  if (!mover_.has_store || tips_.size() == kMostTips) return;
  tips_.push_back(tree_.retain(last));
  for (Node* node = last; node->parent && !node->awaits_renewal; node = node->parent) {
    node->awaits_renewal = true;
    waiting_pages_ += node->pages();
  }
  run_if_due();
}

void Renewals::before_writing(int pages) {
  new_pages_ += pages;
  run_if_due();
}

void Renewals::run_if_due() {
  if (tips_.empty() || mover_.count(Order::kTouch)) return;
  const bool paid_for = new_pages_ * kRenewalsPerNewPage >= waiting_pages_;
  if (paid_for || tips_.size() == kMostTips || tree_.now_s - last_round_s_ >= kLongestWaitS) run();
}

void Renewals::run() {
  if (tips_.empty()) return;
  // Each node goes with the latest tip below it. The tips are then renewed in the order of their use, so a
  // node comes after all that follow it.
  std::vector<int> first_page(tips_.size());
  for (size_t i = tips_.size(); i--;) {
    Node* node = tips_[i];
    for (; node->awaits_renewal; node = node->parent) node->awaits_renewal = false;
    first_page[i] = node->end;
  }
  for (size_t i = 0; i < tips_.size(); i++) {
    for (int c = 0; c < tree_.count(); c++) mover_.touch({tips_[i], first_page[i], c});
    tree_.release(tips_[i]);
  }
  tips_.clear();
  waiting_pages_ = new_pages_ = 0;
  last_round_s_ = tree_.now_s;
}

}  // namespace hicache
