// Moves objects between spans of memory and extents of a file, and adds their bytes to their CRC-32Cs.
//
// The bytes pass through a buffer, and are summed as they leave or enter it. While it stays in the CPU's
// cache, that is faster than the kernel's own copy to or from the spans, even without a sum. Neighbours in
// the file share their system calls.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace hicache {

struct Span {
  int64_t start;  // An address, or an offset in a file.
  int64_t bytes;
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

  // Both use up to so many threads.
  void read(int fd, size_t threads);
  void write(int fd, size_t threads);

  const Object& operator[](size_t i) const { return objects_[i]; }

 private:
  template <class Move>
  void move_all(size_t threads, Move move);

  std::vector<Object> objects_;
  std::vector<Span> ranges_;
};

}  // namespace hicache
