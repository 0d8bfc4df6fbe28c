// A caller's token ids, read in place.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include "tree/errors.hpp"

namespace hicache {

using Token = int32_t;

class Tokens {
 public:
  // How many ids ahead `common` fetches from memory. Its caller may fetch the first ones.
  static constexpr size_t kFetchedAhead = 512;

  Tokens() = default;
  Tokens(const int32_t* ids, size_t size) : narrow_(ids), size_(size) {}
  Tokens(const int64_t* ids, size_t size) : wide_(ids), size_(size) {}
  explicit Tokens(const std::vector<Token>& ids) : Tokens(ids.data(), ids.size()) {}

  size_t size() const { return size_; }
  int64_t operator[](size_t i) const { return wide_ ? wide_[i] : narrow_[i]; }

  // How many of the `count` ids from `at` on equal those of `other`. An id out of range equals none.
  size_t common(size_t at, const Token* other, size_t count) const;
  void append_to(std::vector<Token>& out, size_t from, size_t to) const;
  void check(size_t from = 0) const;

 private:
  const int32_t* narrow_ = nullptr;
  const int64_t* wide_ = nullptr;
  size_t size_ = 0;
};

}  // namespace hicache
