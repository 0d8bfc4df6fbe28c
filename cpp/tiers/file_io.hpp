// Moves one object between spans of memory and ranges of a file, which are at least as long in all.
// Both calls return 0 or an errno. A file that ends too soon gives ENODATA.
#pragma once

#include "spans.hpp"

namespace hicache {

int read_object(int fd, std::span<const Span> memory, std::span<const Span> file) noexcept;
int write_object(int fd, std::span<const Span> memory, std::span<const Span> file) noexcept;

}  // namespace hicache
