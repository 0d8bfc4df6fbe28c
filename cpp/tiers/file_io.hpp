// Moves objects between spans of memory and extents of a file, and adds their bytes to their CRC-32Cs.
//
// The bytes pass through a buffer, and are summed as they leave or enter it. While it stays in the CPU's
// cache, that is faster than the kernel's own copy to or from the spans, even without a sum. Neighbours in
// the file share their system calls, and threads share the work by stripes, whatever the objects' size.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace hicache {

struct Span {
  int64_t start;  // An address, or an offset in a file.
  int64_t bytes;
};

// One range of bytes that is dealt out to some files in turn, a stripe at a time. One file holds it as it is.
struct Stripes {
  static constexpr uint64_t kBytes = 2 << 20;

  size_t file_at(uint64_t offset) const { return offset / kBytes % fds.size(); }
  // How many of the range's first bytes lie in this file.
  uint64_t share_of(size_t file, uint64_t bytes) const;
  // Where in the range a file of this length ends.
  uint64_t end_of(size_t file, uint64_t file_bytes) const;

  std::vector<int> fds;
};

class FileBatch {
 public:
  struct Object {
    std::span<const Span> memory;
    size_t first_range, end_range;
    uint32_t sum;
    int error;  // 0 or an errno. A file that ends too soon gives ENODATA.
  };

  // Adds an object, and then its ranges in the file: whole sectors, and no shorter in all than its memory.
  void add(std::span<const Span> memory, uint32_t sum);
  void add_range(Span range);

  // Both keep up to so many cores busy.
  void read(const Stripes& files, size_t threads);
  void write(const Stripes& files, size_t threads);

  const Object& operator[](size_t i) const { return objects_[i]; }

 private:
  std::vector<Object> objects_;
  std::vector<Span> ranges_;
};

}  // namespace hicache
