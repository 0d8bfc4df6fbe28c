#include "tree/tokens.hpp"

#include <limits>

#include "tree/wide_loop.hpp"

namespace hicache {
namespace {

template <class Id>
size_t count_equal(const Id* ids, const Token* other, size_t count) {
  constexpr size_t kStride = 64,
                   kAhead = Tokens::kFetchedAhead;  // no branch inside a stride, so that it is vectorized
  size_t i = 0;
  for (; i + kStride <= count; i += kStride) {
    for (size_t line = 0; i + kAhead < count && line < kStride; line += 16)
      __builtin_prefetch(other + i + kAhead + line);
    Id difference = 0;
    for (size_t j = i; j < i + kStride; j++) difference |= ids[j] ^ Id(static_cast<uint32_t>(other[j]));
    if (difference) break;
  }
  while (i < count && ids[i] == other[i]) i++;
  return i;
}

WIDE_LOOP size_t count_equal_wide(const int64_t* ids, const Token* other, size_t count) {
  return count_equal(ids, other, count);
}

WIDE_LOOP uint64_t all_bits(const int64_t* wide, const int32_t* narrow, size_t from, size_t to) {
  int64_t wide_bits = 0;
  int32_t narrow_bits = 0;
  if (wide) {
    for (size_t i = from; i < to; i++) wide_bits |= wide[i];
  } else {
    for (size_t i = from; i < to; i++) narrow_bits |= narrow[i];
  }
  return wide_bits | narrow_bits;
}

}  // namespace

size_t Tokens::common(size_t at, const Token* other, size_t count) const {
  return wide_ ? count_equal_wide(wide_ + at, other, count) : count_equal(narrow_ + at, other, count);
}

void Tokens::append_to(std::vector<Token>& out, size_t from, size_t to) const {
  if (wide_) {
    out.insert(out.end(), wide_ + from, wide_ + to);
  } else {
    out.insert(out.end(), narrow_ + from, narrow_ + to);
  }
}

void Tokens::check(size_t from) const {
  constexpr uint64_t kLargest = std::numeric_limits<Token>::max();
  if (all_bits(wide_, narrow_, from, size_) <= kLargest) return;
  while (static_cast<uint64_t>((*this)[from]) <= kLargest) from++;
  throw InputError("token " + std::to_string(from) + " is " + std::to_string((*this)[from]) +
                   "; ids run from 0 to " + std::to_string(kLargest));
}

}  // namespace hicache
