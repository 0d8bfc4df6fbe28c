// Where recent prompts parted from others that they were like.
//
// An exact position would let a client guess another's prompt, token by token. So positions are kept only as
// powers of two, and a span is shown only once enough requests share it.
#pragma once

#include <bit>
#include <deque>

#include "tree/insight/records.hpp"

namespace hicache {

class Partings {
 public:
  // The first span is all tokens before this one.
  static constexpr int64_t kFirstEdge = 16;

  // Counts any request. One that lost no tokens in this way did not part.
  void count(int64_t at_token, int64_t lost_tokens) {
    recent_.push_back({size_t(std::bit_width(uint64_t(at_token / kFirstEdge))), lost_tokens});
    add(recent_.back(), +1);
    if (recent_.size() <= kRecentRequests) return;
    add(recent_.front(), -1);
    recent_.pop_front();
  }

  // The span that has lost the most comes first.
  std::vector<Parting> list() const {
    std::vector<Parting> partings;
    for (size_t span = 0; span < sums_.size(); span++) {
      const auto [requests, lost_tokens] = sums_[span];
      if (requests < kLeastRequests) continue;
      const int64_t to_token = kFirstEdge << span;
      partings.push_back(
          {span ? to_token / 2 : 0, to_token, requests, lost_tokens, double(requests) / recent_.size()});
    }
    std::ranges::stable_sort(partings, std::greater(), &Parting::lost_tokens);
    return partings;
  }

 private:
  static constexpr size_t kRecentRequests = 2048;
  static constexpr int64_t kLeastRequests = 20;

  struct Counted {
    size_t span;
    int64_t lost_tokens;
  };
  struct Sum {
    int64_t requests = 0, lost_tokens = 0;
  };

  void add(const Counted& request, int sign) {
    if (!request.lost_tokens) return;
    sums_[request.span].requests += sign;
    sums_[request.span].lost_tokens += sign * request.lost_tokens;
  }

  std::deque<Counted> recent_;
  std::array<Sum, 32> sums_{};
};

}  // namespace hicache
