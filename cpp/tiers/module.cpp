// The Python bindings. Each call takes a whole batch, and releases the GIL once.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <string>
#include <utility>

#include "copy.hpp"
#include "crc32c.hpp"
#include "file_io.hpp"
#include "spans.hpp"

namespace py = pybind11;
using namespace py::literals;

namespace hicache {
namespace {

py::array_t<uint32_t> checksums(const std::vector<std::string>& keys, const Int64Array& spans, size_t threads,
                                bool portable) {
  Objects objects(spans, keys.size());
  py::array_t<uint32_t> result(keys.size());
  uint32_t* sums = result.mutable_data();
  auto add = portable ? crc32c_portable : crc32c;
  {
    py::gil_scoped_release released;
    objects.for_each(threads, [&](size_t i) {
      uint32_t sum = add(0, keys[i].data(), keys[i].size());
      for (const Span& span : objects[i]) sum = add(sum, reinterpret_cast<void*>(span.start), span.bytes);
      sums[i] = sum;
    });
  }
  return result;
}

using Ranges = std::vector<std::pair<int64_t, int64_t>>;

template <auto move>
std::vector<int> move_objects(int fd, const Int64Array& spans, const std::vector<Ranges>& ranges,
                              size_t threads) {
  Objects objects(spans, ranges.size());
  std::vector<int> errors(ranges.size());
  py::gil_scoped_release released;
  objects.for_each(threads, [&](size_t i) {
    std::vector<Span> file;
    for (auto [offset, bytes] : ranges[i]) file.push_back({offset, bytes});
    errors[i] = move(fd, objects[i], file);
  });
  return errors;
}

}  // namespace
}  // namespace hicache

PYBIND11_MODULE(_native, m) {
  using namespace hicache;
  m.doc() = "The native half of hicache.tiers.";
  bind_copy(m);
  m.def("checksums", checksums, "keys"_a, "spans"_a, "threads"_a, "portable"_a = false);
  m.def("read_objects", move_objects<read_object>, "fd"_a, "spans"_a, "ranges"_a, "threads"_a);
  m.def("write_objects", move_objects<write_object>, "fd"_a, "spans"_a, "ranges"_a, "threads"_a);
}
