#include "store.hpp"

#include <unistd.h>

#include <cerrno>
#include <chrono>

#include "hashing/sha256.hpp"
#include "recovery.hpp"
#include "tiers/crc32c.hpp"

namespace hicache::disk {
namespace {

constexpr double kDayS = 86400;

std::vector<Name> names_of(KeyList keys) {
  std::vector<Name> names(keys.size());
  std::optional<std::string_view> last_prefix;
  char prefix_digest[Sha256::kBytes], digest[Sha256::kBytes];
  for (size_t i = 0; i < keys.size(); ++i) {
    const size_t rest = keys[i].rfind(':') + 1;  // 0 if there is no colon.
    const std::string_view prefix = keys[i].substr(0, rest ? rest - 1 : 0);
    if (prefix != last_prefix) Sha256().add(prefix).finish(prefix_digest);
    last_prefix = prefix;
    Sha256().add(keys[i].substr(rest)).finish(digest);
    std::copy_n(prefix_digest, kPrefixBytes, names[i].begin());
    std::copy_n(digest, sizeof(Name) - kPrefixBytes, names[i].begin() + kPrefixBytes);
  }
  return names;
}

Name name_of(std::string_view key) { return names_of({&key, 1})[0]; }

Span bytes_in_file(const Run& run) {
  return {static_cast<int64_t>(run.start * kExtentBytes), static_cast<int64_t>(run.count * kExtentBytes)};
}

uint32_t sum_of_key(std::string_view key) { return crc32c(0, key.data(), key.size()); }

double spent_by_now(const CatalogHead& head, Budget budget) {
  const double repaid = std::max(0.0, budget.now_s - head.spent_at_s) * budget.bytes_a_day / kDayS;
  // More than a day's worth is owed only if the budget was lowered, and that must not stop writes for weeks.
  return std::max(0.0, std::min(budget.bytes_a_day, head.spent_bytes) - repaid);
}

std::unique_lock<std::timed_mutex> take_turn(std::timed_mutex& mutex, const Locks& locks, double timeout_s) {
  locks.check_process();  // A forked child may have inherited the mutex locked.
  std::unique_lock turn(mutex, std::try_to_lock);
  if (!turn && !turn.try_lock_for(std::chrono::duration<double>(2 * timeout_s))) {
    throw SystemError(ETIMEDOUT, "another thread has kept the index busy");
  }
  return turn;
}

}  // namespace

// This thread's turn to look things up.
class Store::Reading {
  std::unique_lock<std::timed_mutex> turn_;

 public:
  explicit Reading(Store& store)
      : turn_(take_turn(store.reading_, *store.locks_, store.timeout_s_)),
        snapshot(*store.index_, store.catalog_, *store.locks_) {}

  Snapshot snapshot;
};

// This thread's turn, among those of all processes, to change the store.
class Store::Writing {
 public:
  explicit Writing(Store& store)
      : store_(store), turn_(take_turn(store.writing_, *store.locks_, store.timeout_s_)) {
    store.locks_->lock(store.timeout_s_);
  }
  ~Writing() { store_.locks_->unlock(); }

  Change begin() const { return Change(*store_.index_, store_.catalog_, *store_.locks_, store_.timeout_s_); }

 private:
  Store& store_;
  std::unique_lock<std::timed_mutex> turn_;
};

// One call of `write`.
struct Store::Batch {
  KeyList keys;
  const Memory& memory;
  Budget budget;
  size_t threads;
  std::vector<Name> names;
  std::vector<Written> results;
  Run stamps = {};

  uint64_t stamp_of(size_t row) const { return stamps.end() - 1 - row; }
};

Store::Store(const std::string& folder, uint64_t size_bytes, std::shared_ptr<Locks> locks, double timeout_s)
    : locks_(std::move(locks)),
      timeout_s_(timeout_s),
      geometry_(size_bytes),
      pages_(folder + "/pages"),
      catalog_(folder, geometry_) {
  const std::string path = folder + "/index";
  if (access(path.c_str(), F_OK)) build_index(folder, geometry_, catalog_, pages_);
  index_.emplace(path, geometry_, false);
}

std::vector<bool> Store::contains(KeyList keys) {
  const std::vector<Name> names = names_of(keys);
  std::vector<bool> found(keys.size());
  Reading reading(*this);
  for (size_t i = 0; i < names.size(); ++i) found[i] = reading.snapshot.find(names[i]).has_value();
  return found;
}

bool Store::contains_prefix(std::string_view prefix) {
  const Writing writing(*this);
  return !writing.begin().names_with_prefix(name_of(prefix), 1).empty();
}

std::vector<bool> Store::touch(KeyList keys) {
  const std::vector<Name> names = names_of(keys);
  std::vector<bool> found(keys.size());
  Reading reading(*this);
  Catalog::View& entries = reading.snapshot.entries();
  const uint64_t first_stamp = entries.take_stamps(keys.size());
  for (size_t i = 0; i < names.size(); ++i) {
    const auto object = reading.snapshot.find(names[i]);
    if (object) entries.renew(object->id, first_stamp + i);
    found[i] = object.has_value();
  }
  return found;
}

std::vector<int64_t> Store::read(KeyList keys, const Memory& memory, size_t threads) {
  const std::vector<Name> names = names_of(keys);
  std::vector<int64_t> sizes(keys.size(), kMissing);
  struct Source {
    size_t row;
    EntryId id;
    uint32_t checksum, check;
  };
  std::vector<Source> sources;
  FileBatch objects;
  {
    Reading reading(*this);
    Catalog::View& entries = reading.snapshot.entries();
    const uint64_t last_stamp = entries.take_stamps(keys.size()) + keys.size() - 1;
    Runs extents;
    for (size_t row = 0; row < names.size(); ++row) {
      const auto object = reading.snapshot.find(names[row]);
      if (!object) continue;
      const auto& [id, head] = *object;
      entries.renew(id, last_stamp - row);
      sizes[row] = head.size_bytes;
      if (head.size_bytes != memory.object_bytes) continue;
      extents.clear();
      if (!entries.places(id, head, extents)) {
        if (entries.get_live(id, names[row])) throw Damaged("an object's entries do not add up");
        sizes[row] = kMissing;
        continue;
      }
      objects.add(memory.of(row), sum_of_key(keys[row]));
      for (const Run& run : extents) objects.add_range(bytes_in_file(run));
      sources.push_back({row, id, head.checksum, head.check});
    }
  }
  if (sources.empty()) return sizes;

  pages_.size_bytes();  // Notices that it was deleted.
  objects.read(pages_.fd(), threads);
  const Catalog::View entries = catalog_.view();
  for (size_t i = 0; i < sources.size(); ++i) {
    const Source& source = sources[i];
    const auto head = entries.get_live(source.id, names[source.row]);
    if (!head || head->check != source.check) {
      sizes[source.row] = kMissing;
    } else if (objects[i].error || objects[i].sum != source.checksum) {
      sizes[source.row] = 0;  // One that cannot be read counts too, so that it is deleted and written anew.
    }
  }
  return sizes;
}

std::vector<Written> Store::write(KeyList keys, const Memory& memory, Budget budget, size_t threads) {
  Batch batch{keys, memory, budget, threads, names_of(keys), std::vector(keys.size(), Written::kNoRoom)};
  if (memory.object_bytes > kLargestObjectBytes) return std::move(batch.results);
  const size_t fitting = std::min(geometry_.extents / extents_for(memory.object_bytes), geometry_.entries);
  std::vector<size_t> absent;
  {
    Reading reading(*this);
    Catalog::View& entries = reading.snapshot.entries();
    batch.stamps = {entries.take_stamps(keys.size()), keys.size()};
    for (size_t row = 0; row < keys.size(); ++row) {
      const auto object = reading.snapshot.find(batch.names[row]);
      if (object) batch.results[row] = Written::kWasStored;
      if (row >= fitting) continue;  // The head of a batch that is longer than the store pushes out its tail.
      if (object) {
        entries.renew(object->id, batch.stamp_of(row));
      } else {
        absent.push_back(row);
      }
    }
  }

  for (std::span<const size_t> rest = absent; !rest.empty();) {
    const auto part = rest.first(std::min<size_t>(rest.size(), geometry_.batch_keys));
    try {
      write_part(batch, part);
    } catch (const SystemError& error) {
      // A disk with no room for the index can still be read, so the store is not down.
      if (!means_no_room(error.number)) throw;
      for (const size_t row : part) batch.results[row] = Written::kNoRoom;
    }
    rest = rest.subspan(part.size());
    const Written last = batch.results[part.back()];
    if (last == Written::kNoRoom || last == Written::kOverBudget) {
      for (const size_t row : rest) batch.results[row] = last;
      break;
    }
  }

  if (fitting < keys.size()) {
    Reading reading(*this);
    for (size_t row = fitting; row < keys.size(); ++row) {
      if (!reading.snapshot.find(batch.names[row])) batch.results[row] = Written::kNoRoom;
    }
  }
  return std::move(batch.results);
}

Places Store::reserve(Batch& batch, std::span<const size_t> rows, uint64_t reservation) {
  const Writing writing(*this);
  Change change = writing.begin();
  change.reclaim();

  const uint64_t extents_each = extents_for(batch.memory.object_bytes);
  const double spent_bytes = spent_by_now(change.entries.head(), batch.budget);
  const double affordable = (batch.budget.bytes_a_day - spent_bytes) / (extents_each * kExtentBytes);
  const size_t count = std::clamp<double>(affordable, 0, rows.size());
  for (const size_t row : rows.subspan(count)) batch.results[row] = Written::kOverBudget;
  if (!count) {
    // After the clock was set back, the budget refills from the new time on.
    double& spent_at_s = change.entries.head_to_change().spent_at_s;
    spent_at_s = std::min(spent_at_s, batch.budget.now_s);
    return {};
  }

  Allocation allocation({geometry_, catalog_, pages_}, change, order_, reservation, batch.stamps);
  Places places = allocation.reserve(count, extents_each);
  change.commit();
  CatalogHead& head = change.entries.head_to_change();
  head.spent_bytes = spent_bytes + places.size() * extents_each * kExtentBytes;
  head.spent_at_s = batch.budget.now_s;
  return places;
}

void Store::write_part(Batch& batch, std::span<const size_t> rows) {
  pages_.size_bytes();  // Notices that it was deleted.
  const uint64_t reservation = Locks::new_reservation();
  const Hold hold = locks_->hold_reservation(reservation);
  const Places places = reserve(batch, rows, reservation);
  if (!places.size()) return;

  FileBatch objects;
  for (size_t i = 0; i < places.size(); ++i) {
    objects.add(batch.memory.of(rows[i]), sum_of_key(batch.keys[rows[i]]));
    for (const Run& run : places.extents_of(i)) objects.add_range(bytes_in_file(run));
  }
  objects.write(pages_.fd(), batch.threads);

  const Writing writing(*this);
  Change change = writing.begin();
  change.end_reservation(reservation);
  Entry head{};
  head.size_bytes = batch.memory.object_bytes;
  head.written_at_s = now_ns() / 1'000'000'000;
  Runs unused;
  int failure = 0;
  for (size_t i = 0; i < places.size(); ++i) {
    const size_t row = rows[i];
    head.name = batch.names[row];
    head.key_sum = sum_of_key(batch.keys[row]);
    head.checksum = objects[i].sum;
    if (objects[i].error) {
      if (!means_no_room(objects[i].error)) failure = objects[i].error;
    } else if (change.add(head, places.extents_of(i), places.ids_of(i), batch.stamp_of(row))) {
      batch.results[row] = Written::kStored;
      continue;
    } else {
      batch.results[row] = Written::kWasStored;  // Another writer was quicker.
    }
    places.append_runs(i, unused);
  }
  change.release(std::move(unused));
  change.sweep();
  change.commit();
  if (failure) fail(failure, pages_.path());
}

void Store::remove(KeyList keys) {
  const std::vector<Name> names = names_of(keys);
  for (std::span<const Name> rest = names; !rest.empty();) {
    const auto part = rest.first(std::min<size_t>(rest.size(), geometry_.batch_keys));
    const Writing writing(*this);
    Change change = writing.begin();
    remove_names(change, part);
    rest = rest.subspan(part.size());
  }
}

bool Store::remove_some(std::string_view prefix) {
  const size_t most = std::min<size_t>(geometry_.batch_keys, 1024);
  const Writing writing(*this);
  Change change = writing.begin();
  const std::vector<Name> names = change.names_with_prefix(name_of(prefix), most);
  remove_names(change, names);
  return names.size() == most;
}

void Store::remove_names(Change& change, std::span<const Name> names) {
  Runs freed;
  for (const Name& name : names) change.remove(name, freed);
  change.release(std::move(freed));
  change.commit();
}

Store::Usage Store::usage(Budget budget) const {
  const CatalogHead head = catalog_.view().head();
  const double left_bytes = std::max(0.0, budget.bytes_a_day - spent_by_now(head, budget));
  return {geometry_.extents * kExtentBytes, geometry_.entries, head.used_bytes, left_bytes};
}

Snapshot::Audit Store::audit() {
  const Writing writing(*this);
  return Reading(*this).snapshot.audit();
}

void Store::discard_index() {
  try {
    index_->file.size_bytes();
    unlink(index_->file.path().c_str());
  } catch (const Stale&) {
    // Somebody else was first, and the file of that name is a new one.
  }
}

}  // namespace hicache::disk
