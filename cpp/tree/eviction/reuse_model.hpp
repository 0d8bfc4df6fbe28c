// Learns how soon each kind of prefix comes back.
//
// A kind is a combination of features. Its rate of reuse at an age is
//
//     base[age] * product over features of (overall[value] * by_age[value][group of ages])
//
// Each factor is fitted as reuses observed over reuses expected, shrunk toward 1, from the time that pages
// have waited, reused or not. Old statistics fade, and the number of kinds is bounded.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>

namespace hicache {

enum Feature { kUses, kTurn, kSuffix, kOutput, kRole, kFeatures };
using Features = std::array<uint8_t, kFeatures>;  // 0 stands for "does not apply"
constexpr int kFeatureValues = 64;

// 1 for less than 1, then one value for each doubling, up to half of kFeatureValues.
uint8_t scale(double amount);

class ReuseModel {
 public:
  static constexpr int kAges = 28, kAgesInGroup = 4, kGroups = kAges / kAgesInGroup;
  using ByAge = std::array<double, kAges>;
  using ByGroup = std::array<double, kGroups>;

  struct Kind {
    Features features{};
    ByAge waited_s{};
    ByGroup factor{};
    ByGroup at_base_rate{};              // reuses to expect if the factor were 1
    std::array<float, kAges> promise{};  // 0 until asked for
  };

  ReuseModel();
  std::shared_ptr<Kind> kind(Features features);
  void count_wait(Kind& kind, double from_age_s, double to_age_s, double weight);
  void count_reuse(const Kind& kind, double age_s, double weight);
  // Called once per request. It refits every so often.
  void tick();
  // The most hits per second held that a page of this age offers, over all the times that it could be kept
  // for.
  float promise(Kind& kind, double age_s) const;

 private:
  struct Term {
    double overall = 1;
    ByGroup by_age{1, 1, 1, 1, 1, 1, 1};
    ByGroup reuses{};
  };

  void fade(double kept);
  void refit();
  void refit(Feature feature);

  std::map<Features, std::shared_ptr<Kind>> kinds_;
  std::array<std::array<Term, kFeatureValues>, kFeatures> terms_{};
  ByAge base_{}, reuses_{};
  int64_t requests_ = 0;
};

}  // namespace hicache
