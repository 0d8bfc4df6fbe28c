#include "copy.hpp"

#include <pybind11/numpy.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <span>
#include <system_error>
#include <thread>
#include <vector>

namespace py = pybind11;

namespace {

using Table = py::array_t<int64_t, py::array::c_style>;

// One row of Plan.segments.
struct Segment {
  int64_t target, target_stride, target_column, source, source_stride, source_column, bytes;
};

// Starting a thread costs about as much as copying a tenth of this.
constexpr int64_t kLeastBytesPerThread = 4 << 20;

struct Plan {
  std::span<const Segment> segments;
  const int64_t* index;
  int64_t columns;

  // A piece is one segment of one item.
  void copy(int64_t first_piece, int64_t end_piece) const {
    const int64_t count = std::ssize(segments);
    const int64_t* row = index + first_piece / count * columns;
    for (int64_t piece = first_piece, at = first_piece % count; piece < end_piece; ++piece) {
      const Segment& s = segments[at];
      auto* target = reinterpret_cast<char*>(s.target + row[s.target_column] * s.target_stride);
      auto* source = reinterpret_cast<const char*>(s.source + row[s.source_column] * s.source_stride);
      source ? std::memcpy(target, source, s.bytes) : std::memset(target, 0, s.bytes);
      if (++at == count) at = 0, row += columns;
    }
  }
};

void copy_plan(const Table& segments, const Table& index, int64_t most_threads) {
  if (segments.ndim() != 2 || segments.shape(1) * sizeof(int64_t) != sizeof(Segment) || index.ndim() != 2) {
    throw py::value_error("segments must be [segments, 7], and index [items, columns]");
  }
  const Plan plan{{reinterpret_cast<const Segment*>(segments.data()), size_t(segments.shape(0))},
                  index.data(),
                  index.shape(1)};
  const int64_t pieces = index.shape(0) * segments.shape(0);
  if (pieces == 0) return;
  int64_t bytes = 0;
  for (const Segment& segment : plan.segments) bytes += segment.bytes * index.shape(0);
  const int64_t threads =
      std::max<int64_t>(1, std::min({bytes / kLeastBytesPerThread, most_threads, pieces}));

  py::gil_scoped_release unlocked;
  std::vector<std::thread> helpers;
  helpers.reserve(threads - 1);
  int64_t next = 0;
  try {
    for (int64_t share = 1; share < threads; ++share) {
      const int64_t end = pieces * share / threads;
      helpers.emplace_back(&Plan::copy, &plan, next, end);
      next = end;
    }
  } catch (const std::system_error&) {
    // Out of threads. A copy may not fail, so this one does the rest.
  }
  plan.copy(next, pieces);
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace

void bind_copy(py::module_& module) {
  module.def("copy_plan", &copy_plan, py::arg("segments"), py::arg("index"), py::arg("threads"));
}
