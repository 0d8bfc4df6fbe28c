// A loop that uses several threads when that pays.
//
// Linux may start a new thread behind its parent, on the same core, and move it only after a millisecond or
// two. That is as long as a whole batch takes. So helpers stay for a moment after a loop, ready for the next.
#pragma once

#include <algorithm>
#include <atomic>
#include <functional>

namespace hicache {

inline size_t useful_threads(size_t most, size_t items, size_t bytes) {
  constexpr size_t kBytesPerThread = 2 << 20;
  return std::max<size_t>(1, std::min({most, items, bytes / kBytesPerThread}));
}

// Calls work(0), and work(1) to work(helpers) on those helpers that are ready before it returns.
void with_helpers(size_t helpers, const std::function<void(size_t)>& work);

// Calls work(item, thread), which must not throw.
template <class Work>
void in_parallel(size_t items, size_t threads, Work work) {
  std::atomic<size_t> next = 0;
  auto drain = [&](size_t thread) {
    for (size_t i; (i = next++) < items;) work(i, thread);
  };
  if (threads > 1) {
    with_helpers(threads - 1, std::ref(drain));
  } else {
    drain(0);
  }
}

}  // namespace hicache
