#include "file_io.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <memory>
#include <string>

#include "crc32c.hpp"
#include "parallel.hpp"

namespace hicache {
namespace {

constexpr int64_t kCachedPieceBytes = 256 << 10;  // Stays in a core's own cache.
constexpr int64_t kBufferBytes = 2 << 20;         // One huge page, which a disk takes as one segment.

constexpr int64_t kMostBytesWithoutProbe =
    64 << 10;  // Asking whether so few are cached costs more than they do.

using Objects = std::span<FileBatch::Object>;

struct alignas(kBufferBytes) Buffer {
  Buffer() {
#ifdef MADV_HUGEPAGE
    madvise(bytes, sizeof bytes, MADV_HUGEPAGE);
#endif
  }
  char bytes[kBufferBytes];
};

// Buffers are kept, since fresh memory costs more than a small read. There is no lock for a fork to inherit.
std::array<std::atomic<Buffer*>, 32> spare_buffers;

struct KeepBuffer {
  void operator()(Buffer* buffer) const {
    for (auto& spare : spare_buffers) {
      Buffer* none = nullptr;
      if (spare.compare_exchange_strong(none, buffer)) return;
    }
    delete buffer;
  }
};
using BorrowedBuffer = std::unique_ptr<Buffer, KeepBuffer>;

BorrowedBuffer borrow_buffer() {
  for (auto& spare : spare_buffers) {
    if (Buffer* buffer = spare.exchange(nullptr)) return BorrowedBuffer(buffer);
  }
  return BorrowedBuffer(new Buffer);
}

// The objects as one stream of bytes: where it lies in the file, and what it is in memory.
class Stream {
 public:
  Stream(Objects objects, const Span* ranges) {
    for (FileBatch::Object& object : objects) {
      int64_t padding = 0;
      for (const Span& range : std::span(ranges + object.first_range, ranges + object.end_range)) {
        if (ranges_.empty() || ranges_.back().start + ranges_.back().bytes != range.start) {
          ranges_.push_back({range.start, 0});
        }
        ranges_.back().bytes += range.bytes;
        padding += range.bytes;
      }
      for (const Span& span : object.memory) {
        parts_.push_back({reinterpret_cast<char*>(span.start), span.bytes, &object.sum});
        padding -= span.bytes;
      }
      parts_.push_back({nullptr, padding, nullptr});
    }
  }

  int64_t file_bytes() const {
    int64_t bytes = 0;
    for (const Span& range : ranges_) bytes += range.bytes;
    return bytes;
  }

  // Calls move(piece) for each piece of the file in turn, up to the first error.
  template <class Move>
  int for_pieces(int64_t most_bytes, Move move) const {
    for (const Span& range : ranges_) {
      for (int64_t at = range.start, end = at + range.bytes; at < end;) {
        // The page cache keeps a piece as one folio only if it is aligned.
        const int64_t bytes = end - at <= most_bytes ? end - at : most_bytes - at % most_bytes;
        if (const int error = move(Span{at, bytes})) return error;
        at += bytes;
      }
    }
    return 0;
  }

  // Calls copy(memory, buffer, bytes, sum) for each part of the next bytes. Padding has no sum.
  template <class Copy>
  void for_parts(char* buffer, int64_t bytes, Copy copy) {
    while (bytes) {
      const Part& part = parts_[next_];
      const int64_t taken = std::min(bytes, part.bytes - done_);
      copy(part.sum ? part.memory + done_ : nullptr, buffer, taken, part.sum);
      buffer += taken, bytes -= taken, done_ += taken;
      if (done_ == part.bytes) ++next_, done_ = 0;
    }
  }

 private:
  struct Part {
    char* memory;
    int64_t bytes;
    uint32_t* sum;
  };
  std::vector<Span> ranges_;
  std::vector<Part> parts_;
  size_t next_ = 0;
  int64_t done_ = 0;
};

template <class Call>
int transfer(Call call, int fd, char* bytes, Span range) {
  for (int64_t done = 0; done < range.bytes;) {
    const int64_t moved = call(fd, bytes + done, range.bytes - done, range.start + done);
    if (moved > 0) {
      done += moved;
    } else if (moved == 0 || errno != EINTR) {
      return moved < 0 ? errno : ENODATA;
    }
  }
  return 0;
}

#ifdef __linux__
bool is_cached(int fd, int64_t offset) {
  unsigned char resident = 1;
  void* page = mmap(nullptr, 1, PROT_READ, MAP_SHARED, fd, offset);
  if (page == MAP_FAILED) return true;
  mincore(page, 1, &resident);
  munmap(page, 1);
  return resident & 1;
}

// Filling the page cache is several times slower than the disk. Negative if a plain read should do.
int open_if_cold(int fd, int64_t offset) {
  if (is_cached(fd, offset)) return -1;
  return open(("/proc/self/fd/" + std::to_string(fd)).c_str(), O_RDONLY | O_DIRECT | O_CLOEXEC);
}
#else
int open_if_cold(int, int64_t) { return -1; }
#endif

int read_objects(int fd, Objects objects, const Span* ranges, Buffer& buffer) {
  Stream stream(objects, ranges);
  const bool is_small = stream.file_bytes() <= kMostBytesWithoutProbe;
  const int direct = is_small ? -1 : open_if_cold(fd, ranges[objects[0].first_range].start);
  const int error = stream.for_pieces(direct < 0 ? kCachedPieceBytes : kBufferBytes, [&](Span piece) {
    if (direct < 0 || transfer(pread, direct, buffer.bytes, piece)) {
      if (const int error = transfer(pread, fd, buffer.bytes, piece)) return error;
    }
    stream.for_parts(buffer.bytes, piece.bytes, [](char* memory, char* from, size_t bytes, uint32_t* sum) {
      if (sum) *sum = crc32c_stream(*sum, memory, from, bytes);
    });
    return 0;
  });
  end_streams();
  if (direct >= 0) close(direct);
  return error;
}

int write_objects(int fd, Objects objects, const Span* ranges, Buffer& buffer) {
  Stream stream(objects, ranges);
  return stream.for_pieces(kCachedPieceBytes, [&](Span piece) {
    stream.for_parts(buffer.bytes, piece.bytes, [](char* memory, char* to, size_t bytes, uint32_t* sum) {
      if (sum) {
        *sum = crc32c_copy(*sum, to, memory, bytes);
      } else {
        std::memset(to, 0, bytes);
      }
    });
    return transfer(pwrite, fd, buffer.bytes, piece);
  });
}

}  // namespace

void FileBatch::add(std::span<const Span> memory, uint32_t sum) {
  objects_.push_back({memory, ranges_.size(), ranges_.size(), sum, 0});
}

void FileBatch::add_range(Span range) {
  ranges_.push_back(range);
  objects_.back().end_range = ranges_.size();
}

void FileBatch::read(int fd, size_t threads) {
  move_all(threads,
           [&](Objects group, Buffer& buffer) { return read_objects(fd, group, ranges_.data(), buffer); });
}

void FileBatch::write(int fd, size_t threads) {
  move_all(threads,
           [&](Objects group, Buffer& buffer) { return write_objects(fd, group, ranges_.data(), buffer); });
}

template <class Move>
void FileBatch::move_all(size_t most_threads, Move move) {
  std::vector<Objects> groups;  // Each fills about one buffer, and fails as one.
  int64_t bytes = 0, room = 0;
  for (Object& object : objects_) {
    int64_t file_bytes = 0;
    for (size_t i = object.first_range; i < object.end_range; ++i) file_bytes += ranges_[i].bytes;
    if (groups.empty() || file_bytes > room) {
      groups.emplace_back(&object, 0);
      room = kBufferBytes;
    }
    groups.back() = {groups.back().data(), groups.back().size() + 1};
    bytes += file_bytes;
    room -= file_bytes;
  }
  std::vector<BorrowedBuffer> buffers(useful_threads(most_threads, groups.size(), bytes));
  std::generate(buffers.begin(), buffers.end(), borrow_buffer);
  in_parallel(groups.size(), buffers.size(), [&](size_t group, size_t thread) {
    int error;
    try {
      error = move(groups[group], *buffers[thread]);
    } catch (const std::bad_alloc&) {
      error = ENOMEM;
    }
    for (Object& object : groups[group]) object.error = error;
  });
}

}  // namespace hicache
