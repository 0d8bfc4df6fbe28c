// Keeps a tenant that floods a tier from pushing the others out of it.
//
// A tenant may have any amount while there is room, and no block is set aside for anybody. But once something
// has to go, the tenants that have more than their share pay first, the largest before the others. While none
// has, the tier evicts exactly as it would without shares.
//
// For that, an entry is listed twice: among all, and among its tenant's. The same policy orders both.
#pragma once

#include <unordered_map>

#include "tree/eviction/policy.hpp"

namespace hicache {

// The queue of one score, when tenants have shares.
class QueueByTenant final : public Queue {
 public:
  explicit QueueByTenant(Policy& policy)
      : Queue(Members::kAll), policy_(policy), all_(policy.make_queue(Members::kAll)) {}

  void add(Entry& entry) override;
  void remove(Entry& entry) override;
  void add_head(Entry& head, Entry& tail) override;
  void expose(Entry& entry) override;
  void put_back(Entry& entry) override;
  Entry* victim() override { return all_->victim(); }
  Entry* victim_of(Tag tenant);

 private:
  struct Own {
    std::unique_ptr<Queue> queue;
    size_t entries = 0;
  };

  Queue& own_queue(const Entry& entry) { return *by_tenant_.at(whole_tenant(entry.node->tenant)).queue; }
  Queue& enter(Entry& entry);

  Policy& policy_;
  std::unique_ptr<Queue> all_;
  std::unordered_map<Tag, Own> by_tenant_;
};

// How many blocks of one tier each tenant has.
class Shares {
 public:
  explicit Shares(int64_t share_blocks) : share_blocks_(share_blocks) {}

  // What is spare, a copy or on its way out goes first anyway, and so is held against nobody.
  static int64_t blocks_charged(const Entry& entry) {
    return entry.stays() && !(entry.listed && entry.score < kPlain) ? std::ssize(entry.blocks) : 0;
  }
  void charge(Tag tag, int64_t blocks);
  size_t count_over() const { return over_.size(); }
  // The largest comes first.
  const std::vector<Tag>& tenants_over();

 private:
  friend class Audit;

  const int64_t share_blocks_;
  std::unordered_map<Tag, int64_t> blocks_;
  std::vector<Tag> over_;  // There is room for only so many, since each has more than a share.
};

}  // namespace hicache
