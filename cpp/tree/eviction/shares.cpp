#include "tree/eviction/shares.hpp"

namespace hicache {

Queue& QueueByTenant::enter(Entry& entry) {
  if (!entry.in_tenant) {
    entry.in_tenant = std::make_unique<TenantListing>();
    entry.in_tenant->entry = &entry;
  }
  Own& own = by_tenant_[whole_tenant(entry.node->tenant)];
  if (!own.entries++) own.queue = policy_.make_queue(Members::kOneTenant);
  return *own.queue;
}

void QueueByTenant::add(Entry& entry) {
  all_->add(entry);
  enter(entry).add(entry);
}

void QueueByTenant::add_head(Entry& head, Entry& tail) {
  all_->add_head(head, tail);
  enter(head).add_head(head, tail);
}

void QueueByTenant::remove(Entry& entry) {
  all_->remove(entry);
  const auto own = by_tenant_.find(whole_tenant(entry.node->tenant));
  own->second.queue->remove(entry);
  if (!--own->second.entries) by_tenant_.erase(own);
}

void QueueByTenant::expose(Entry& entry) {
  all_->expose(entry);
  own_queue(entry).expose(entry);
}

void QueueByTenant::put_back(Entry& entry) {
  if (entry.set_aside) all_->put_back(entry);
  if (entry.in_tenant->set_aside) own_queue(entry).put_back(entry);
}

Entry* QueueByTenant::victim_of(Tag tenant) {
  const auto own = by_tenant_.find(tenant);
  return own == by_tenant_.end() ? nullptr : own->second.queue->victim();
}

void Shares::charge(Tag tag, int64_t blocks) {
  if (!blocks) return;
  const Tag tenant = whole_tenant(tag);
  int64_t& has = blocks_[tenant];
  const bool was_over = has > share_blocks_;
  has += blocks;
  if (!was_over && has > share_blocks_) over_.push_back(tenant);
  if (was_over && has <= share_blocks_) std::erase(over_, tenant);
  if (!has) blocks_.erase(tenant);
}

const std::vector<Tag>& Shares::tenants_over() {
  std::ranges::sort(over_, std::greater(), [&](Tag tenant) { return std::pair(blocks_.at(tenant), tenant); });
  return over_;
}

}  // namespace hicache
