#include "file_io.hpp"

#include <sys/uio.h>

#include <cerrno>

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

}  // namespace

int read_object(int fd, std::span<const Span> memory, std::span<const Span> file) noexcept {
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
