#include "tree/insight/analysis.hpp"

namespace hicache {
namespace {

// Why pages that were seen before did not hit.
Cause cause_of(Miss miss) {
  switch (miss) {
    case Miss::kStateMissing:
      return Cause::kStateMissing;
    case Miss::kStoreSlow:
      return Cause::kStoreSlow;
    case Miss::kStoreDown:
      return Cause::kStoreDown;
    case Miss::kCorrupt:
      return Cause::kCorrupt;
    default:
      return Cause::kEvicted;
  }
}

}  // namespace

void Analysis::take(const Batch& batch) {
  std::span<const Token> tokens = batch.tokens;
  for (const Ending& ending : batch.endings) {
    const size_t fresh = ending.last ? (ending.last->end - ending.fresh_from) * page_tokens_ : 0;
    take(ending, tokens.first(fresh));
    tokens = tokens.subspan(fresh);
  }
}

void Analysis::take(const Ending& ending, std::span<const Token> fresh_tokens) {
  gather(ending, fresh_tokens);
  const Curve::Point point = curve_.follow(ending, prints_);
  const Likeness::Verdict verdict =
      likeness_.follow(ending.tenant, prints_, pieces_, point.parts_at, ending.limit.value_or(0));
  if (ending.limit) count(ending, point, verdict);
}

// Prints the fresh segments, and lists the prints of the whole path.
void Analysis::gather(const Ending& ending, std::span<const Token> fresh_tokens) {
  prints_.assign(ending.last ? ending.last->end : 0, 0);
  pieces_.clear();
  for (Segment* segment = ending.last.get(); segment; segment = segment->before.get()) {
    if (segment->start >= ending.fresh_from) {
      const auto tokens = fresh_tokens.subspan((segment->start - ending.fresh_from) * page_tokens_,
                                               (segment->end - segment->start) * page_tokens_);
      segment->prints.resize(segment->end - segment->start);
      for (size_t page = 0; page < segment->prints.size(); page++) {
        segment->prints[page] = print_of(segment->scope, tokens.subspan(page * page_tokens_, page_tokens_));
      }
      pieces_.push_back({segment->start * page_tokens_, segment->scope, tokens});
    }
    std::ranges::copy(segment->prints, prints_.begin() + segment->start);
  }
  std::ranges::reverse(pieces_);
}

void Analysis::count(const Ending& ending, const Curve::Point& point, const Likeness::Verdict& verdict) {
  totals_.prompt_tokens += ending.prompt_tokens;
  for (size_t size = 0; size < point.hit.size(); size++) {
    totals_.hit_tokens[size] += point.hit[size] * page_tokens_;
    totals_.memory_hit_tokens[size] += point.memory_hit[size] * page_tokens_;
  }

  const int64_t hit = ending.hit_pages(), limit = std::max<int64_t>(hit, *ending.limit);
  int64_t seen = point.hit.back();
  // These two show that some process computed more, though not how much.
  const Miss miss = ending.hit.miss;
  if (seen == hit && (miss == Miss::kCorrupt || miss == Miss::kStateMissing)) seen = limit;
  const int64_t unseen_tokens = (limit - seen) * page_tokens_;
  const int64_t broken_tokens = std::min(unseen_tokens, verdict.alike_tokens);

  auto lose = [&](Cause cause, int64_t tokens) { totals_.lost_tokens[int(cause)] += tokens; };
  lose(cause_of(miss), (seen - hit) * page_tokens_);
  lose(Cause::kBrokenPrefix, broken_tokens);
  lose(Cause::kNew, unseen_tokens - broken_tokens);
  lose(Cause::kNotCacheable, ending.prompt_tokens - limit * page_tokens_);
  partings_.count(verdict.parts_at_token, broken_tokens);
}

void Analysis::forget(Tag wanted, double now_s) {
  curve_.forget(wanted, now_s);
  likeness_.forget(wanted);
  prints_.assign(prints_.capacity(), 0);
}

Findings Analysis::findings() const {
  Findings findings = totals_;
  findings.partings = partings_.list();
  return findings;
}

}  // namespace hicache
