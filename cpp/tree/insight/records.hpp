// What the tree's thread hands to the analysis (insight.hpp), and what comes back.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "tree/leases/lease.hpp"

namespace hicache {

// A node's pages as 32-bit prints. The node keeps it, so its tokens are handed over once, however many
// requests pass through. A node that is split off has none, and gets its own when it is next used.
struct Segment {
  ~Segment() {
    // A long chat is a long chain, and recursion would overflow the stack.
    for (auto last = std::move(before); last && last.use_count() == 1;) last = std::move(last->before);
  }

  std::shared_ptr<Segment> before;  // It ends where this one starts.
  int start = 0, end = 0;
  uint64_t scope = 0;            // Pages are alike only within one: a digest of the marks and of the clears.
  std::vector<uint32_t> prints;  // Only the analysis touches these.
};

// The tiers at some moment, in blocks.
struct Sizes {
  int64_t device = 0, host = 0;
  bool has_store = false;
  int64_t store = 0;  // This cache's share of it, or 0 if no store tells.
  int64_t burst = 0;  // The largest that Headroom has seen since the last ending.
  int64_t held = 0;   // Of the device, by leases.
};

// A lease that has been closed.
struct Ending {
  std::shared_ptr<Segment> last;  // Null if it leaves no page.
  Tag tenant = 0;
  int fresh_from = 0;        // The tokens from this page on are in the batch.
  std::optional<int> limit;  // Of its hit. Nothing if it takes room but is no request, as a fork.
  Hit hit;
  int64_t prompt_tokens = 0, output_tokens = 0;
  double arrived_s = 0, ended_s = 0;
  Sizes sizes;

  int memory_pages() const { return hit.pages_by_tier[kDevice] + hit.pages_by_tier[kHost]; }
  int hit_pages() const { return memory_pages() + hit.pages_by_tier[kStore]; }
};

struct Batch {
  std::vector<Ending> endings;
  std::vector<Token> tokens;
};

// The sizes that are tried, as multiples of the real one. Counts by size have one more, for no limit.
inline constexpr std::array kScales{0.5, 1.0, 2.0, 4.0};
using BySize = std::array<int64_t, kScales.size() + 1>;

enum class Cause {
  kNew,
  kBrokenPrefix,
  kEvicted,
  kStateMissing,
  kStoreSlow,
  kStoreDown,
  kCorrupt,
  kNotCacheable
};
constexpr int kCauses = int(Cause::kNotCacheable) + 1;

// Recent requests that parted from another within some span of tokens, and were alike after it.
struct Parting {
  int64_t from_token, to_token;
  int64_t requests = 0, lost_tokens = 0;
  double share = 0;  // Of all recent requests.
};

// In tokens, over the requests that have ended.
struct Findings {
  int64_t prompt_tokens = 0;
  BySize hit_tokens{}, memory_hit_tokens{};
  std::array<int64_t, kCauses> lost_tokens{};
  std::vector<Parting> partings;
};

}  // namespace hicache
