#include "policy.hpp"

#include "lru.hpp"

namespace hicache {

std::unique_ptr<Policy> make_policy(const std::string& name) {
  if (name == "lru") return std::make_unique<Lru>();
  throw InputError("eviction_policy is '" + name + "'; use lru");
}

}  // namespace hicache
