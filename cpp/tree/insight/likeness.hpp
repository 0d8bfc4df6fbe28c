// Tells a broken prefix from new traffic. Both part from all earlier prompts, but after a clock in a system
// prompt, or a chat that was cut at its start, the rest is old. It has moved, so pages cannot be compared.
//
// Some runs of 16 tokens are anchors. Their own hash picks them, so they are the same wherever the text
// lies. A table of fixed size has the latest request that each anchor was in. Tokens between two anchors are
// old if both were in a recent request of the same scope, after a prefix that it shares with this one.
#pragma once

#include <array>
#include <cstdlib>
#include <memory>
#include <optional>
#include <span>

#include "tags.hpp"
#include "tree/tokens.hpp"

namespace hicache {

uint32_t print_of(uint64_t scope, std::span<const Token> tokens);

// A quick look, for the tree's thread: whether much of the start of `ours` is near its place in `theirs`.
bool goes_on_alike(std::span<const Token> ours, std::span<const Token> theirs);

class Likeness {
 public:
  struct Piece {
    int64_t first_token;
    uint64_t scope;
    std::span<const Token> tokens;
  };
  struct Verdict {
    int64_t parts_at_token = 0;  // Rounded down to a page or, within the first, to a power of two.
    int64_t alike_tokens = 0;    // None, unless they are too many to be chance.
  };

  explicit Likeness(int page_tokens);

  // Remembers a request. `pieces` lie side by side in memory, and are the end of the path that has `prints`.
  // If it parts from others at some page, the pages from there to `limit` are judged.
  Verdict follow(Tag tenant, std::span<const uint32_t> prints, std::span<const Piece> pieces,
                 std::optional<int> parts_at, int limit);
  void forget(Tag wanted);

 private:
  // Of a path's first page, its first two, its first four, and so on.
  using Heads = std::array<uint32_t, 24>;
  struct Source {
    Tag tenant;
    Heads heads;
  };
  struct Sighting {
    uint32_t check, request, position;
  };
  struct Anchor {
    uint64_t hash;
    int64_t position;  // Of its first token.
  };
  // Memory from calloc is not touched until it is used, so a cache that serves little pays little.
  template <class Value>
  using Table = std::unique_ptr<Value[], decltype(&std::free)>;

  void find_anchors(std::span<const Piece> pieces);
  int64_t count_alike(const Heads& heads, int parts_at, int64_t limit_token) const;
  int64_t follow_first_page(const Piece& piece);
  const Sighting* recall(uint64_t hash) const;
  void remember(uint64_t hash, int64_t position);

  const int64_t page_tokens_;
  Table<Sighting> sightings_;
  Table<Source> sources_;  // Recent requests, by their number.
  uint32_t request_ = 0;
  std::vector<Anchor> anchors_;
};

}  // namespace hicache
