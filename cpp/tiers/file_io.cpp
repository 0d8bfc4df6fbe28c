#include "file_io.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <memory>
#include <string>

namespace hicache {
namespace {

constexpr int kMaxVectors = 1024;
constexpr int64_t kSectorBytes = 4096;

template <class Call>
int transfer(Call call, int fd, std::vector<Span> memory, std::span<const Span> file) {
  std::erase_if(memory, [](const Span& span) { return span.bytes == 0; });
  auto next = memory.begin();
  for (Span range : file) {
    while (range.bytes > 0 && next != memory.end()) {
      iovec vectors[kMaxVectors];
      int count = 0;
      int64_t room = range.bytes;
      for (auto span = next; span != memory.end() && room > 0 && count < kMaxVectors; ++span) {
        int64_t bytes = std::min(room, span->bytes);
        vectors[count++] = {reinterpret_cast<void*>(span->start), static_cast<size_t>(bytes)};
        room -= bytes;
      }
      int64_t moved = call(fd, vectors, count, range.start);
      if (moved < 0 && errno == EINTR) continue;
      if (moved <= 0) return moved < 0 ? errno : ENODATA;
      range = {range.start + moved, range.bytes - moved};
      while (moved > 0 && moved >= next->bytes) moved -= next++->bytes;
      if (moved > 0) *next = {next->start + moved, next->bytes - moved};
    }
  }
  return next == memory.end() ? 0 : ENODATA;
}

#ifdef __linux__
bool is_cached(int fd, int64_t offset) {
  void* page = mmap(nullptr, 1, PROT_READ, MAP_SHARED, fd, offset - offset % getpagesize());
  if (page == MAP_FAILED) return true;
  unsigned char resident = 1;
  mincore(page, 1, &resident);
  munmap(page, 1);
  return resident & 1;
}

// As preadv, for a file opened with O_DIRECT, which wants whole sectors in aligned memory.
ssize_t read_through_sectors(int fd, const iovec* vectors, int count, int64_t offset) {
  struct alignas(kSectorBytes) Buffer {
    char bytes[1 << 20];
  };
  thread_local const std::unique_ptr<Buffer> buffer(new Buffer);
  size_t wanted = 0;
  for (int i = 0; i < count; ++i) wanted += vectors[i].iov_len;
  size_t rounded = std::min(sizeof(Buffer), (wanted + kSectorBytes - 1) / kSectorBytes * kSectorBytes);
  ssize_t got = pread(fd, buffer->bytes, rounded, offset), copied = 0;
  for (int i = 0; i < count && copied < got; ++i) {
    size_t bytes = std::min<size_t>(vectors[i].iov_len, got - copied);
    std::memcpy(vectors[i].iov_base, buffer->bytes + copied, bytes);
    copied += bytes;
  }
  return got < 0 ? got : copied;
}

// Filling the page cache is several times slower than the disk. False leaves the work to a plain read.
bool read_if_cold(int fd, std::span<const Span> memory, std::span<const Span> file) {
  if (file.empty() || is_cached(fd, file[0].start)) return false;
  int direct = open(("/proc/self/fd/" + std::to_string(fd)).c_str(), O_RDONLY | O_DIRECT | O_CLOEXEC);
  if (direct < 0) return false;
  int error = transfer(read_through_sectors, direct, {memory.begin(), memory.end()}, file);
  close(direct);
  return !error;
}
#else
bool read_if_cold(int, std::span<const Span>, std::span<const Span>) { return false; }
#endif

}  // namespace

int read_object(int fd, std::span<const Span> memory, std::span<const Span> file) noexcept {
  if (read_if_cold(fd, memory, file)) return 0;
  return transfer(preadv, fd, {memory.begin(), memory.end()}, file);
}

int write_object(int fd, std::span<const Span> memory, std::span<const Span> file) noexcept {
  // Ending inside a sector would make the kernel read the rest of it from the disk first.
  static const char zeros[kSectorBytes] = {};
  int64_t bytes = 0;
  for (const Span& span : memory) bytes += span.bytes;
  std::vector<Span> padded(memory.begin(), memory.end());
  padded.push_back({reinterpret_cast<int64_t>(zeros), -bytes & (kSectorBytes - 1)});
  return transfer(pwritev, fd, std::move(padded), file);
}

}  // namespace hicache
