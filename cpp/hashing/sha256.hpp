// SHA-256, for prefix hashes in the tree and for keys in the tiers.
//
// Both halves hash a few dozen bytes for every page, so a call through Python or a system library would cost
// more than the hash. The CPU's instructions are used where there are any.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace hicache {

class Sha256 {
 public:
  static constexpr size_t kBytes = 32;

  // `portable` avoids the CPU's instructions, so that tests can compare the two ways.
  explicit Sha256(bool portable = false);

  Sha256& add(const void* data, size_t bytes);
  Sha256& add(std::string_view bytes) { return add(bytes.data(), bytes.size()); }
  // Writes kBytes bytes. Nothing may be added afterwards.
  void finish(void* digest);

 private:
  static constexpr size_t kBlockBytes = 64;
  using State = std::array<uint32_t, 8>;

  void (*compress_)(State& state, const uint8_t* blocks, size_t count);
  State state_;
  std::array<uint8_t, 2 * kBlockBytes> pending_;  // The padding may need a second block.
  uint64_t total_bytes_ = 0;
};

}  // namespace hicache
