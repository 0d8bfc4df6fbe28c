// The Python bindings. Each call takes a whole batch, and releases the GIL once.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cerrno>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>

#include "copy.hpp"
#include "crc32c.hpp"
#include "file_io.hpp"
#include "keys.hpp"
#include "parallel.hpp"

namespace py = pybind11;
using namespace py::literals;

namespace hicache {
namespace {

using Spans = py::array_t<int64_t, py::array::c_style | py::array::forcecast>;
using Rows = Spans;  // For each object, the address of its bytes in one piece.
using Ranges = std::vector<std::pair<int64_t, int64_t>>;

// Each object's spans, as a view of the array.
std::vector<std::span<const Span>> split(const Spans& array, size_t count) {
  if (array.ndim() != 3 || array.shape(2) != 2 || static_cast<size_t>(array.shape(0)) != count)
    throw std::invalid_argument("spans must have the shape [objects, spans, 2]");
  const size_t width = array.shape(1);
  std::vector<std::span<const Span>> objects;
  for (size_t i = 0; i < count; ++i)
    objects.emplace_back(reinterpret_cast<const Span*>(array.data()) + i * width, width);
  return objects;
}

int64_t total_bytes(std::span<const Span> spans) {
  int64_t bytes = 0;
  for (const Span& span : spans) bytes += span.bytes;
  return bytes;
}

// Each object's checksum, by add(sum, a span's address, its place in the object's row, its length).
template <class Add>
py::array_t<uint32_t> sum_objects(const Keys& keys, const Spans& spans, const Rows* rows, Add add) {
  if (rows && rows->size() != std::ssize(keys)) throw std::invalid_argument("give one row for each key");
  const auto objects = split(spans, keys.size());
  py::array_t<uint32_t> result(keys.size());
  uint32_t* sums = result.mutable_data();
  {
    py::gil_scoped_release released;
    for (size_t i = 0; i < keys.size(); ++i) {
      sums[i] = crc32c(0, keys[i].data(), keys[i].size());
      int64_t place = rows ? rows->data()[i] : 0;
      for (const Span& span : objects[i]) {
        sums[i] =
            add(sums[i], reinterpret_cast<void*>(span.start), reinterpret_cast<void*>(place), span.bytes);
        place += span.bytes;
      }
    }
    end_streams();
  }
  return result;
}

auto checksums(const Keys& keys, const Spans& spans, bool portable) {
  return sum_objects(keys, spans, nullptr, [&](uint32_t sum, void* span, void*, size_t bytes) {
    return (portable ? crc32c_portable : crc32c)(sum, span, bytes);
  });
}

auto gather(const Keys& keys, const Spans& spans, const Rows& rows) {
  return sum_objects(keys, spans, &rows, [](uint32_t sum, void* span, void* place, size_t bytes) {
    return crc32c_copy(sum, place, span, bytes);
  });
}

auto scatter(const Keys& keys, const Spans& spans, const Rows& rows) {
  return sum_objects(keys, spans, &rows, crc32c_stream);
}

// Buffers are kept, since fresh memory costs more than a small read. The GIL guards the spare ones.
class Buffers {
 public:
  explicit Buffers(size_t count) {
    for (; taken_.size() < count && !spare().empty(); spare().pop_back())
      taken_.push_back(std::move(spare().back()));
    while (taken_.size() < count) taken_.push_back(std::make_unique<Buffer>());
  }
  ~Buffers() { std::move(taken_.begin(), taken_.end(), std::back_inserter(spare())); }
  Buffer& operator[](size_t i) const { return *taken_[i]; }

 private:
  using List = std::vector<std::unique_ptr<Buffer>>;
  static List& spare() {
    static List* list = new List;  // Never destroyed: a daemon thread may outlast main.
    return *list;
  }
  List taken_;
};

// Each object's errno, and its checksum. One whose ranges are too short is passed over, with ENODATA.
template <auto move>
std::vector<std::pair<int, uint32_t>> move_objects(int fd, const Keys& keys, const Spans& spans,
                                                   const std::vector<Ranges>& ranges, size_t most_threads) {
  if (ranges.size() != keys.size()) throw std::invalid_argument("give one list of ranges for each key");
  const auto memory = split(spans, keys.size());
  std::vector<FileObject> objects(keys.size());
  std::vector<std::span<FileObject>> groups;  // Each fills about one buffer.
  int64_t bytes = 0, room = 0;
  for (size_t i = 0; i < keys.size(); ++i) {
    FileObject& object = objects[i] = {memory[i], {}, crc32c(0, keys[i].data(), keys[i].size())};
    for (auto [offset, length] : ranges[i]) object.file.push_back({offset, length});
    const int64_t file_bytes = total_bytes(object.file);
    if (file_bytes <= 0 || file_bytes < total_bytes(object.memory)) {
      room = 0;
      continue;
    }
    if (file_bytes > room) groups.emplace_back(&object, 0), room = kBufferBytes;
    groups.back() = {groups.back().data(), groups.back().size() + 1};
    bytes += file_bytes, room -= file_bytes;
  }
  std::vector<std::pair<int, uint32_t>> results(keys.size(), {ENODATA, 0});
  const size_t threads = useful_threads(most_threads, groups.size(), bytes);
  const Buffers buffers(threads);
  py::gil_scoped_release released;
  in_parallel(groups.size(), threads, [&](size_t group, size_t thread) {
    const int error = move(fd, groups[group], buffers[thread]);
    for (const FileObject& object : groups[group]) results[&object - objects.data()] = {error, object.sum};
  });
  return results;
}

}  // namespace
}  // namespace hicache

PYBIND11_MODULE(_native, m) {
  using namespace hicache;
  m.doc() = "The native half of hicache.tiers.";
  bind_copy(m);
  bind_keys(m);
  m.def("checksums", checksums, "keys"_a, "spans"_a, "portable"_a = false);
  m.def("gather", gather, "keys"_a, "spans"_a, "rows"_a);
  m.def("scatter", scatter, "keys"_a, "spans"_a, "rows"_a);
  m.def("read_objects", move_objects<read_objects>, "fd"_a, "keys"_a, "spans"_a, "ranges"_a, "threads"_a);
  m.def("write_objects", move_objects<write_objects>, "fd"_a, "keys"_a, "spans"_a, "ranges"_a, "threads"_a);
}
