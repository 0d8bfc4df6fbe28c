// What the tree tells a store about the pages that it renews, so that the store can evict as memory does.
//
// Both extensions compile this file. In between, it travels as the bytes of `Touch.outlook`, and it is never
// stored.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>

namespace hicache {

// For each age, the most hits per second held that a page still offers. It never rises with age.
struct Promise {
  static constexpr int kAges = 40;
  // The age at which a step ends: from 1/64 s to three hours, growing by a factor of sqrt(2).
  static double end_s(int step) { return std::ldexp(step % 2 ? std::sqrt(2.0) : 1.0, step / 2 - 6); }

  std::array<float, kAges> hits_per_s{};
};

// Consecutive pages of a touch, which goes from the tail to the head.
struct Outlook {
  enum Kind : uint32_t {
    kUsual,     // The policy has no opinion, so they are kept as long as any page.
    kPromised,  // They are kept for as long as their promise is worth their room.
    kClosed,    // There are no pages. What only `session` used is evicted first.
    kOnDevice,  // A device keeps them, and will write them again before it evicts them. They go first.
  };

  uint32_t pages = 0;
  Kind kind = kUsual;
  uint32_t session = 0;  // A digest of the only session that has used them, or 0.
  float pinned_s = 0;    // How much longer they are pinned.
  double age_s = 0;      // How long ago they were used.
  double now_s = 0;      // By the cache's clock.
  Promise promise{};
};

}  // namespace hicache
