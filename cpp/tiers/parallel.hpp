// A loop that uses several threads when that pays. They last for one call, so a fork finds none.
#pragma once

#include <algorithm>
#include <atomic>
#include <system_error>
#include <thread>
#include <vector>

namespace hicache {

inline size_t useful_threads(size_t most, size_t items, size_t bytes) {
  constexpr size_t kBytesPerThread = 2 << 20;
  return std::max<size_t>(1, std::min({most, items, bytes / kBytesPerThread}));
}

// Calls work(item, thread), which must not throw.
template <class Work>
void in_parallel(size_t items, size_t threads, Work work) {
  std::atomic<size_t> next = 0;
  auto drain = [&](size_t thread) {
    for (size_t i; (i = next++) < items;) work(i, thread);
  };
  std::vector<std::thread> helpers;
  try {
    while (helpers.size() + 1 < threads) helpers.emplace_back(drain, helpers.size() + 1);
  } catch (const std::system_error&) {
    // Out of threads: those that did start share the work.
  }
  drain(0);
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace hicache
