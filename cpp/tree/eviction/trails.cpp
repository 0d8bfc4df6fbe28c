#include "tree/eviction/trails.hpp"

#include <cmath>
#include <utility>

#include "tree/sequences.hpp"

namespace hicache {
namespace {

enum Role : uint8_t { kMatched = 1, kShared, kNew, kOrphan };

constexpr int kWaysOfSharedPrefix = 4;
constexpr size_t kVisits = 32;  // waiting runs brought up to date for each request
constexpr size_t kMostTrails = 1 << 18;

}  // namespace

Trails::Trail* Trails::add(Trail* parent, std::vector<uint32_t> prints) {
  Trail& trail = trails_.emplace_back();
  trail.place = std::prev(trails_.end());
  trail.prints = std::move(prints), trail.parent = parent, trail.id = ++last_id_;
  return by_key_[key(parent, trail.prints[0])] = &trail;
}

Trails::Trail* Trails::split(Trail* tail, size_t pages) {
  std::vector<uint32_t> front;
  move_front(tail->prints, front, pages);
  Trail* head = add(tail->parent, std::move(front));
  head->run = tail->run, head->uses = tail->uses, head->ways_on = 1, head->next = tail;
  tail->parent = head;
  by_key_[key(head, tail->prints[0])] = tail;
  return head;
}

size_t Trails::match(std::span<const uint32_t> prints) {
  path_.clear();
  size_t matched = 0;
  while (matched < prints.size()) {
    Trail* parent = path_.empty() ? nullptr : path_.back();
    Trail* trail = parent ? parent->next : nullptr;
    if (!trail || trail->prints[0] != prints[matched]) {
      auto found = by_key_.find(key(parent, prints[matched]));
      if (found == by_key_.end() || found->second->parent != parent) break;
      trail = found->second;
    }
    const size_t common =
        std::ranges::mismatch(trail->prints, prints.subspan(matched)).in1 - trail->prints.begin();
    matched += common;
    const bool whole = common == trail->prints.size();
    __builtin_prefetch(trail->run.get());
    path_.push_back(whole ? trail : split(trail, common));
    if (!whole) break;
  }
  return matched;
}

void Trails::count_wait(Run& run, double now_s) {
  const double age_s = std::max(run.counted_age_s, now_s - run.since_s);
  model_.count_wait(*run.kind, run.counted_age_s, age_s, run.weight * run.pages);
  run.counted_age_s = age_s;
}

void Trails::orphan(Trail* trail, double now_s) {
  for (const Run* done = nullptr; trail; trail = trail->next) {
    Run& run = *trail->run;
    if (std::exchange(done, &run) == &run) continue;
    count_wait(run, now_s);
    Features features = run.kind->features;
    features[kRole] = kOrphan;
    run.kind = model_.kind(features), run.since_s = now_s, run.counted_age_s = 0;
  }
}

const Trails::Runs& Trails::follow(std::span<const uint32_t> prints, double arrived_s, double now_s,
                                   int64_t output_tokens) {
  const size_t matched = match(prints);
  Trail* deepest = path_.empty() ? nullptr : path_.back();
  const bool repeats = matched == prints.size();
  const bool continues = deepest && (repeats || deepest->ways_on < kWaysOfSharedPrefix);
  const int turn = continues ? deepest->run->turn + 1 : 0;

  for (Trail* trail : path_) {
    Run& run = *trail->run;
    count_wait(run, arrived_s);
    model_.count_reuse(*run.kind, arrived_s - run.since_s, run.weight * trail->prints.size());
    run.pages -= trail->prints.size();
  }
  if (continues && !repeats) orphan(deepest->next, arrived_s);
  if (!repeats) {
    if (deepest) deepest->ways_on++;
    path_.push_back(add(deepest, {prints.begin() + matched, prints.end()}));
    pages_ += prints.size() - matched;
  }

  const uint8_t suffix = scale(prints.size() - matched) + (continues ? 0 : kFeatureValues / 2);
  const double weight = 1 / std::sqrt(prints.size());
  runs_.clear();
  Features previous{};
  int end = 0;
  for (size_t i = 0; i < path_.size(); i++) {
    Trail& trail = *path_[i];
    trail.uses++;
    trail.next = i + 1 < path_.size() ? path_[i + 1] : nullptr;
    // Many conversations use a shared prefix, so nothing about this one tells when it will be used next.
    const bool shared = trail.run && (!continues || trail.uses > 2 * turn + 2);
    Features features{scale(trail.uses), scale(turn), suffix, scale(output_tokens),
                      trail.run ? kMatched : kNew};
    if (shared) features = {features[kUses], 0, 0, 0, kShared};
    if (std::exchange(previous, features) != features) {
      waiting_.push_back(std::make_shared<Run>(Run{model_.kind(features), now_s, 0, weight, turn, 0}));
      runs_.emplace_back(0, waiting_.back());
    }
    trail.run = runs_.back().second;
    trail.run->pages += trail.prints.size();
    runs_.back().first = end += trail.prints.size();
  }
  for (auto trail = path_.rbegin(); trail != path_.rend(); ++trail) {
    trails_.splice(trails_.end(), trails_, (*trail)->place);
  }
  tidy(kVisits + runs_.size(), now_s);
  model_.tick();
  return runs_;
}

// Pages that are never reused must count too, so the waiting runs are visited in rotation.
void Trails::tidy(size_t visits, double now_s) {
  while (pages_ > most_pages_ || trails_.size() > kMostTrails) {
    Trail& oldest = trails_.front();
    count_wait(*oldest.run, now_s);
    oldest.run->pages -= oldest.prints.size(), pages_ -= oldest.prints.size();
    if (oldest.parent && oldest.parent->next == &oldest) oldest.parent->next = nullptr;
    auto entry = by_key_.find(key(oldest.parent, oldest.prints[0]));
    if (entry != by_key_.end() && entry->second == &oldest) by_key_.erase(entry);
    trails_.pop_front();
  }
  visits = std::min(visits, waiting_.size());
  for (size_t i = 0; i < visits; i++) __builtin_prefetch(waiting_[i].get());
  for (; visits; visits--) {
    std::shared_ptr<Run> run = std::move(waiting_.front());
    waiting_.pop_front();
    if (!run->pages) continue;
    count_wait(*run, now_s);
    waiting_.push_back(std::move(run));
  }
}

}  // namespace hicache
