#include "tree/insight/likeness.hpp"

#include <bit>

#include "tree/insight/partings.hpp"

namespace hicache {
namespace {

constexpr int kAnchorTokens = 16;
// One run in 32 is an anchor. Near a prompt's start it is one in 4, so that short prompts have enough.
constexpr int kSparseBits = 5, kDenseBits = 2;
constexpr int64_t kDenseTokens = 256;
constexpr size_t kSightings = 1 << 18, kRecentRequests = 1 << 14;
// Fewer old tokens than these, or than one in so many, may be a template's or a common phrase.
constexpr int64_t kLeastAlikeTokens = 32, kLeastAlikeShare = 16;

constexpr uint64_t kOdd = 0x9e3779b97f4a7c15;

uint64_t mix(uint64_t state, uint64_t value) {
  state = (state ^ value) * kOdd;
  return state ^ (state >> 29);
}

template <class Value>
Value* zeroed(size_t count) {
  void* memory = std::calloc(count, sizeof(Value));
  if (!memory) throw std::bad_alloc();
  return static_cast<Value*>(memory);
}

}  // namespace

// Each token is mixed with its place and not with the others, so that the multiplications overlap.
uint32_t print_of(uint64_t scope, std::span<const Token> tokens) {
  uint64_t sum = 0;
  for (size_t i = 0; i < tokens.size(); i++) sum += mix(i << 32, uint32_t(tokens[i]));
  return mix(mix(scope, sum), 0) >> 32;
}

bool goes_on_alike(std::span<const Token> ours, std::span<const Token> theirs) {
  constexpr size_t kProbes = 4, kProbeTokens = 8, kSpan = 128, kMostShift = 64;
  if (ours.size() < 2 * kProbeTokens) return false;
  const size_t last = std::min(ours.size(), kSpan) - kProbeTokens;
  theirs = theirs.first(std::min(theirs.size(), kSpan + kMostShift));
  size_t found = 0;
  for (size_t probe = 1; probe <= kProbes; probe++) {
    found += !std::ranges::search(theirs, ours.subspan(last * probe / kProbes, kProbeTokens)).empty();
  }
  return 2 * found >= kProbes;
}

Likeness::Likeness(int page_tokens)
    : page_tokens_(page_tokens),
      sightings_(zeroed<Sighting>(kSightings), &std::free),
      sources_(zeroed<Source>(kRecentRequests), &std::free) {}

Likeness::Verdict Likeness::follow(Tag tenant, std::span<const uint32_t> prints,
                                   std::span<const Piece> pieces, std::optional<int> parts_at, int limit) {
  if (pieces.empty()) return {};
  Heads& heads = (sources_[++request_ % kRecentRequests] = {tenant, {}}).heads;
  uint64_t sum = 0;
  for (size_t pages = 1, level = 0; pages <= prints.size() && level < heads.size(); pages++) {
    sum += mix(pages << 32, prints[pages - 1]);
    if (std::has_single_bit(pages)) heads[level++] = mix(sum, 0) >> 32;
  }
  find_anchors(pieces);

  Verdict verdict;
  if (pieces[0].first_token == 0) verdict.parts_at_token = follow_first_page(pieces[0]);
  if (parts_at) {
    verdict.parts_at_token = std::max(verdict.parts_at_token, *parts_at * page_tokens_);
    const int64_t alike = count_alike(heads, *parts_at, limit * page_tokens_);
    const int64_t rest = (limit - *parts_at) * page_tokens_;
    if (alike >= std::max(kLeastAlikeTokens, rest / kLeastAlikeShare)) verdict.alike_tokens = alike;
  }
  // Only now, or a text that repeats itself would hide the request that had it before.
  for (const Anchor& anchor : anchors_) remember(anchor.hash, anchor.position);
  return verdict;
}

// Nothing says whose the sightings of older requests were, so those go too.
void Likeness::forget(Tag wanted) {
  for (Sighting& seen : std::span(sightings_.get(), kSightings)) {
    const bool is_recent = request_ - seen.request < kRecentRequests;
    if (seen.check && (!is_recent || covers(wanted, sources_[seen.request % kRecentRequests].tenant)))
      seen = {};
  }
  for (Source& source : std::span(sources_.get(), kRecentRequests)) {
    if (covers(wanted, source.tenant)) source = {};
  }
  anchors_.assign(anchors_.capacity(), {});
}

void Likeness::find_anchors(std::span<const Piece> pieces) {
  anchors_.clear();
  uint64_t rolling = 0;  // A token has been shifted out of it after so many more as an anchor has.
  const int64_t first_whole = pieces[0].first_token;
  for (const Piece& piece : pieces) {
    int64_t position = piece.first_token - (kAnchorTokens - 1);
    for (Token token : piece.tokens) {
      rolling = (rolling << 64 / kAnchorTokens) + mix(mix(kOdd, token), 0);
      const int bits = position < kDenseTokens ? kDenseBits : kSparseBits;
      if (rolling >> (64 - bits) == 0 && position >= first_whole) {
        const uint64_t hash = mix(mix(piece.scope, rolling), 0);
        __builtin_prefetch(&sightings_[hash % kSightings]);
        anchors_.push_back({hash, position});
      }
      position++;
    }
  }
}

int64_t Likeness::count_alike(const Heads& heads, int parts_at, int64_t limit_token) const {
  const int64_t from_token = parts_at * page_tokens_;
  const int level = std::min<int>(std::bit_width(unsigned(parts_at)), heads.size()) - 1;
  auto is_old = [&](const Anchor& anchor) {
    const Sighting* seen = recall(anchor.hash);
    // Text that is also in the shared prefix is only repeated, as when an agent reads a file again.
    return seen && seen->position >= from_token &&
           (level < 0 || sources_[seen->request % kRecentRequests].heads[level] == heads[level]);
  };
  int64_t alike = 0, counted_to = from_token;
  bool follows_old = false;
  for (const Anchor& anchor : anchors_) {
    if (anchor.position < from_token) continue;
    if (anchor.position >= limit_token) break;
    const bool both_are_old = std::exchange(follows_old, is_old(anchor)) && follows_old;
    if (!follows_old) continue;
    const int64_t end = std::min(anchor.position + kAnchorTokens, limit_token);
    alike += end - (both_are_old ? counted_to : std::max(counted_to, anchor.position));
    counted_to = end;
  }
  return alike;
}

// Returns the longest power of two within the first page that an earlier prompt began with too, or 0.
int64_t Likeness::follow_first_page(const Piece& piece) {
  int64_t shared = 0;
  for (int64_t tokens = Partings::kFirstEdge; tokens < page_tokens_; tokens *= 2) {
    const uint64_t hash = mix(mix(tokens, print_of(piece.scope, piece.tokens.first(tokens))), 0);
    if (recall(hash)) shared = tokens;
    remember(hash, 0);
  }
  return shared;
}

const Likeness::Sighting* Likeness::recall(uint64_t hash) const {
  const Sighting& seen = sightings_[hash % kSightings];
  return seen.check == (hash >> 32 | 1) && request_ - seen.request < kRecentRequests ? &seen : nullptr;
}

void Likeness::remember(uint64_t hash, int64_t position) {
  sightings_[hash % kSightings] = {uint32_t(hash >> 32 | 1), request_, uint32_t(position)};
}

}  // namespace hicache
