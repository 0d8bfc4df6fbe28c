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

struct FileObject {
  std::span<const Span> memory;
  std::vector<Span> file;  // Whole sectors, and no shorter in all than the memory.
  uint32_t sum;
};

// One huge page, which a disk takes as one segment.
constexpr int64_t kBufferBytes = 2 << 20;
struct alignas(kBufferBytes) Buffer {
  Buffer();
  char bytes[kBufferBytes];
};

// Both return 0 or an errno, for all of the objects. A file that ends too soon gives ENODATA.
int read_objects(int fd, std::span<FileObject> objects, Buffer& buffer) noexcept;
int write_objects(int fd, std::span<FileObject> objects, Buffer& buffer) noexcept;

}  // namespace hicache
