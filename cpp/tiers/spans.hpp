// Objects as lists of spans, and a loop over them that uses several threads when that pays.
#pragma once

#include <pybind11/numpy.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <system_error>
#include <thread>
#include <vector>

namespace hicache {

using Int64Array = pybind11::array_t<int64_t, pybind11::array::c_style | pybind11::array::forcecast>;

// A stretch of memory, or of a file.
struct Span {
  int64_t start;
  int64_t bytes;
};

// A view of an array [objects, spans, 2], which must outlive it.
class Objects {
 public:
  Objects(const Int64Array& array, size_t count) : count_(count) {
    if (array.ndim() != 3 || array.shape(2) != 2 || static_cast<size_t>(array.shape(0)) != count)
      throw std::invalid_argument("spans must have the shape [objects, spans, 2]");
    spans_ = reinterpret_cast<const Span*>(array.data());
    width_ = array.shape(1);
  }

  std::span<const Span> operator[](size_t i) const { return {spans_ + i * width_, width_}; }

  // Calls work(i), which must not throw, for each object. Threads last for one call, so a fork finds none.
  template <class Work>
  void for_each(size_t max_threads, Work work) const {
    size_t bytes = 0;
    for (const Span& span : std::span(spans_, count_ * width_)) bytes += span.bytes;
    std::atomic<size_t> next = 0;
    auto drain = [&] {
      for (size_t i; (i = next++) < count_;) work(i);
    };
    std::vector<std::thread> helpers;
    try {
      while (helpers.size() + 1 < std::min({max_threads, count_, bytes / kBytesPerThread}))
        helpers.emplace_back(drain);
    } catch (const std::system_error&) {
      // Out of threads: those that did start share the work.
    }
    drain();
    for (std::thread& helper : helpers) helper.join();
  }

 private:
  static constexpr size_t kBytesPerThread = 2 << 20;
  const Span* spans_;
  size_t count_, width_;
};

}  // namespace hicache
