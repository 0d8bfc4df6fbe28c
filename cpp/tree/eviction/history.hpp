// The paths that requests took, remembered long after their pages were evicted, and what they teach.
//
// This is a second radix tree, over a 32-bit print of each page. It is only evidence: a false match costs a
// little accuracy. A request is classed by its deepest match. With none, or at a page that has seen four ways
// on, it is new; otherwise it is the next turn of the last request there, whose own way on becomes an orphan.
// Its path is then cut into runs, which wait for their next use.
#pragma once

#include <deque>
#include <list>
#include <unordered_map>

#include "tree/eviction/reuse_model.hpp"
#include "tree/node.hpp"

namespace hicache {

// Consecutive pages of one request that are of one kind.
struct Run {
  std::shared_ptr<ReuseModel::Kind> kind;
  double since_s = 0;
  double counted_age_s = 0;
  double weight = 0;  // of a page, so that long requests do not drown short ones
  int64_t turn = 0;
  int pages = 0;  // that are still waiting
};

class History {
 public:
  History(ReuseModel& model, int64_t most_pages) : model_(model), most_pages_(most_pages) {}

  // Returns the request's runs, each with the page at which it ends.
  using Runs = std::vector<std::pair<int, std::shared_ptr<Run>>>;
  const Runs& follow(std::span<const uint32_t> prints, double arrived_s, double now_s, int64_t output_tokens);

 private:
  // A node of this tree.
  struct Stretch {
    std::vector<uint32_t> prints;
    std::shared_ptr<Run> run;
    std::list<Stretch>::iterator place;
    Stretch* next = nullptr;  // where the last request went on
    uint64_t id = 0;          // only its low half counts, which may come round again
    Stretch* parent = nullptr;
    int64_t uses = 0, ways_on = 0;
  };

  static uint64_t key(const Stretch* parent, uint32_t print) {
    return (parent ? parent->id << 32 : 0) | print;
  }
  Stretch* add(Stretch* parent, std::vector<uint32_t> prints);
  Stretch* split(Stretch* tail, size_t pages);
  static void fetch_ahead(const Stretch& stretch);
  size_t match(std::span<const uint32_t> prints);
  void orphan(Stretch* stretch, double now_s);
  void count_wait(Run& run, double now_s);
  void tidy(size_t visits, double now_s);

  ReuseModel& model_;
  const int64_t most_pages_;
  int64_t pages_ = 0;
  uint64_t last_id_ = 0;
  std::list<Stretch> stretches_;  // least recently followed first, and children before their parents
  std::unordered_map<uint64_t, Stretch*> by_key_;
  std::deque<std::shared_ptr<Run>> waiting_;
  std::vector<Stretch*> path_;
  Runs runs_;
};

}  // namespace hicache
