#include "tree/eviction/reuse_model.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace hicache {
namespace {

constexpr int kAges = ReuseModel::kAges;
constexpr int kRefitEvery = 128, kYoungRefitEvery = 16, kYoungRequests = 1024;
constexpr double kHalfLifeRequests = 8192;
constexpr double kOverallPrior = 10, kByAgePrior = 20;  // in reuses
constexpr size_t kMostKinds = 4096;
constexpr double kNegligibleReuses = 1e-3;

// Ages end at 1 s, and then grow by a factor of sqrt(2). The last has no end, but this is its nominal one.
const auto kEndS = [] {
  ReuseModel::ByAge ends;
  for (int age = 0; age < kAges; age++) ends[age] = std::sqrt(std::ldexp(1.0, age));
  return ends;
}();

int age_of(double age_s) { return age_s < 1 ? 0 : std::min(kAges - 1, std::ilogb(age_s * age_s) + 1); }
double span_s(int age) { return age ? kEndS[age] - kEndS[age - 1] : kEndS[0]; }
int group_of(int age) { return age / ReuseModel::kAgesInGroup; }

// Falls with age, so that a policy that has seen nothing acts as LRU does.
double prior_rate(int age) { return 0.1 * std::pow(0.7, age) / span_s(age); }

double sum(const ReuseModel::ByGroup& values) { return std::reduce(values.begin(), values.end()); }

}  // namespace

uint8_t scale(double amount) {
  return amount < 1 ? 1 : std::min(kFeatureValues / 2 - 1, std::ilogb(amount) + 2);
}

ReuseModel::ReuseModel() {
  for (int age = 0; age < kAges; age++) base_[age] = prior_rate(age);
}

std::shared_ptr<ReuseModel::Kind> ReuseModel::kind(Features features) {
  if (kinds_.size() >= kMostKinds && !kinds_.contains(features)) {
    features = {features[kUses], 0, 0, 0, features[kRole]};  // few enough to be always allowed
  }
  std::shared_ptr<Kind>& kind = kinds_[features];
  if (kind) return kind;
  kind = std::make_shared<Kind>();
  kind->features = features;
  kind->factor.fill(1);
  for (int f = 0; f < kFeatures; f++) {
    const Term& term = terms_[f][features[f]];
    for (int g = 0; g < kGroups; g++) kind->factor[g] *= term.overall * term.by_age[g];
  }
  return kind;
}

void ReuseModel::count_wait(Kind& kind, double from_age_s, double to_age_s, double weight) {
  for (int age = age_of(from_age_s); from_age_s < to_age_s; age++) {
    double until_s = age + 1 < kAges ? std::clamp(kEndS[age], from_age_s, to_age_s) : to_age_s;
    kind.waited_s[age] += weight * (until_s - from_age_s);
    from_age_s = until_s;
  }
}

void ReuseModel::count_reuse(const Kind& kind, double age_s, double weight) {
  const int age = age_of(age_s);
  reuses_[age] += weight;
  for (int f = 0; f < kFeatures; f++) terms_[f][kind.features[f]].reuses[group_of(age)] += weight;
}

void ReuseModel::tick() {
  const int period = ++requests_ <= kYoungRequests ? kYoungRefitEvery : kRefitEvery;
  if (requests_ % period) return;
  fade(std::exp2(-period / kHalfLifeRequests));
  refit();
}

void ReuseModel::fade(double kept) {
  auto shrink = [&](auto& values) {
    for (double& value : values) value = value < 1e-30 ? 0 : value * kept;
  };
  shrink(reuses_);
  for (auto& feature : terms_) {
    for (Term& term : feature) shrink(term.reuses);
  }
  for (auto& [features, kind] : kinds_) shrink(kind->waited_s);
}

// One factor after another, each against the others as they now are. Fitted all at once, they overshoot.
void ReuseModel::refit() {
  for (auto& [features, kind] : kinds_) {
    kind->promise = {}, kind->at_base_rate = {};
    for (int age = 0; age < kAges; age++)
      kind->at_base_rate[group_of(age)] += base_[age] * kind->waited_s[age];
  }
  if (kinds_.size() >= kMostKinds) {
    std::erase_if(kinds_, [](const auto& entry) {
      return entry.second.use_count() == 1 && sum(entry.second->at_base_rate) < kNegligibleReuses;
    });
  }
  for (int f = 0; f < kFeatures; f++) refit(Feature(f));
  ByAge exposure_s{};
  for (const auto& [features, kind] : kinds_) {
    for (int age = 0; age < kAges; age++)
      exposure_s[age] += kind->waited_s[age] * kind->factor[group_of(age)];
  }
  for (int age = 0; age < kAges; age++)
    base_[age] = (reuses_[age] + 1) / (exposure_s[age] + 1 / prior_rate(age));
}

void ReuseModel::refit(Feature feature) {
  std::array<ByGroup, kFeatureValues> expected{}, ratio;
  for (const auto& [features, kind] : kinds_) {
    for (int g = 0; g < kGroups; g++)
      expected[features[feature]][g] += kind->at_base_rate[g] * kind->factor[g];
  }
  for (int value = 0; value < kFeatureValues; value++) {
    Term& term = terms_[feature][value];
    const double before = term.overall;
    term.overall = (sum(term.reuses) + kOverallPrior) / (sum(expected[value]) / before + kOverallPrior);
    for (int g = 0; g < kGroups; g++) {
      const double others = term.overall / (before * term.by_age[g]);
      term.by_age[g] = (term.reuses[g] + kByAgePrior) / (expected[value][g] * others + kByAgePrior);
      ratio[value][g] = others * term.by_age[g];
    }
  }
  for (auto& [features, kind] : kinds_) {
    for (int g = 0; g < kGroups; g++) kind->factor[g] *= ratio[features[feature]][g];
  }
}

// The present rate alone would drop a chat just before its user has finished typing.
float ReuseModel::promise(Kind& kind, double age_s) const {
  const int now = age_of(age_s);
  float& best = kind.promise[now];
  if (best > 0) return best;
  double waiting = 1, held_s = 0;
  for (int age = now; age < kAges; age++) {
    const double rate = base_[age] * kind.factor[group_of(age)];
    const double reused = waiting * -std::expm1(-rate * span_s(age));
    waiting -= reused, held_s += reused / rate;
    best = std::max<float>(best, (1 - waiting) / held_s);
  }
  return best;
}

}  // namespace hicache
