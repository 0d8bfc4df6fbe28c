// A caller's token ids, read in place.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <stdexcept>
#include <string>
#include <vector>

namespace hicache {

using Token = int32_t;

// Raised before anything is changed.
struct InputError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

class Tokens {
 public:
  Tokens(const int32_t* ids, size_t size) : narrow_(ids), size_(size) {}
  Tokens(const int64_t* ids, size_t size) : wide_(ids), size_(size) {}
  explicit Tokens(const std::vector<Token>& ids) : Tokens(ids.data(), ids.size()) {}

  size_t size() const { return size_; }
  int64_t operator[](size_t i) const { return wide_ ? wide_[i] : narrow_[i]; }

  // How many of the `count` ids from `at` on equal those of `other`. An id out of range equals none.
  size_t common(size_t at, const Token* other, size_t count) const {
    return wide_ ? common(wide_ + at, other, count) : common(narrow_ + at, other, count);
  }

  void append_to(std::vector<Token>& out, size_t from, size_t to) const {
    if (wide_) {
      out.insert(out.end(), wide_ + from, wide_ + to);
    } else {
      out.insert(out.end(), narrow_ + from, narrow_ + to);
    }
  }

  void check(size_t from = 0) const {
    constexpr uint64_t kLargest = std::numeric_limits<Token>::max();
    uint64_t bits = 0;
    for (size_t i = from; wide_ && i < size_; i++) bits |= wide_[i];
    for (size_t i = from; narrow_ && i < size_; i++) bits |= narrow_[i];
    if (bits <= kLargest) return;
    while (static_cast<uint64_t>((*this)[from]) <= kLargest) from++;
    throw InputError("token " + std::to_string(from) + " is " + std::to_string((*this)[from]) +
                     "; ids run from 0 to " + std::to_string(kLargest));
  }

 private:
  template <class Id>
  static size_t common(const Id* ids, const Token* other, size_t count) {
    constexpr size_t kStride = 128;  // no branch inside a stride, so that it is vectorized
    size_t i = 0;
    for (; i + kStride <= count; i += kStride) {
      Id difference = 0;
      for (size_t j = i; j < i + kStride; j++) difference |= ids[j] ^ Id(static_cast<uint32_t>(other[j]));
      if (difference) break;
    }
    while (i < count && ids[i] == other[i]) i++;
    return i;
  }

  const int32_t* narrow_ = nullptr;
  const int64_t* wide_ = nullptr;
  size_t size_;
};

}  // namespace hicache
