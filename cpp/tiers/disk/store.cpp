#include "store.hpp"

#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <numeric>

#include "hashing/sha256.hpp"
#include "recovery.hpp"
#include "tiers/crc32c.hpp"
#include "tiers/parallel.hpp"

namespace hicache::disk {
namespace {

constexpr double kDayS = 86400;
constexpr size_t kKeysPerTurn = 4096;  // So that a long renewal does not hold up lookups.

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

std::vector<Span> first_bytes(std::span<const Span> memory, int64_t bytes) {
  std::vector<Span> spans(memory.begin(), memory.end());
  for (Span& span : spans) bytes -= span.bytes = std::min(span.bytes, bytes);
  return spans;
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

  Change begin() const {
    if (store_.readers_) store_.readers_->check();
    return Change(*store_.index_, store_.catalog_, *store_.locks_, store_.readers_.get(), store_.timeout_s_);
  }

 private:
  Store& store_;
  std::unique_lock<std::timed_mutex> turn_;
};

Store::Store(const std::string& folder, const std::vector<std::string>& page_files, uint64_t size_bytes,
             std::shared_ptr<Locks> locks, double timeout_s, std::shared_ptr<Mapping> mapping)
    : locks_(std::move(locks)),
      timeout_s_(timeout_s),
      geometry_(size_bytes),
      pages_(page_files),
      mapping_(std::move(mapping)),
      readers_(mapping_ ? std::make_unique<Readers>(folder, geometry_, *locks_) : nullptr),
      catalog_(folder, geometry_),
      lifetimes_(geometry_.extents),
      order_(geometry_.extents) {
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

std::vector<bool> Store::touch(KeyList keys, std::span<const Outlook> outlooks) {
  const std::vector<Name> names = names_of(keys);
  std::vector<bool> found(keys.size());
  std::vector<EntryId> ids(keys.size(), kNoEntry);
  for (size_t first = 0; first < names.size(); first += kKeysPerTurn) {
    Reading reading(*this);
    for (size_t i = first; i < std::min(names.size(), first + kKeysPerTurn); ++i) {
      if (const auto object = reading.snapshot.find(names[i])) ids[i] = object->id, found[i] = true;
    }
  }
  {
    const auto turn = take_turn(reading_, *locks_, timeout_s_);
    Catalog::View entries = catalog_.view();
    if (outlooks.empty()) {
      uint64_t stamp = entries.take_stamps(ids.size());
      for (const EntryId id : ids) entries.renew(id, stamp++);
    } else {
      lifetimes_.renew(entries, ids, outlooks);
    }
  }
  close_sessions(outlooks);
  return found;
}

void Store::close_sessions(std::span<const Outlook> outlooks) {
  const std::vector<uint32_t> sessions = sessions_left_closed(outlooks);
  if (sessions.empty()) return;
  const Writing writing(*this);
  Catalog::View entries = catalog_.view();
  for (const uint32_t session : sessions) close_session(entries, session);
}

// Notices that a file was deleted, or that touching its map would kill the process.
void Store::check_files() const {
  if (!mapping_) return static_cast<void>(pages_.size_bytes());
  mapping_->check();
  readers_->check();
}

bool Store::Source::is_live(const Catalog::View& entries) const {
  const auto head = entries.get(id);
  return head && head->stamp && head->check == check;
}

Store::Located Store::locate(KeyList keys, uint64_t object_bytes, bool renews) {
  const std::vector<Name> names = names_of(keys);
  Located located{object_bytes, std::vector<int64_t>(keys.size(), kMissing)};
  Runs& extents = located.places.extents;
  Reading reading(*this);
  Catalog::View& entries = reading.snapshot.entries();
  const uint64_t last_stamp = entries.take_stamps(keys.size()) + keys.size() - 1;
  for (size_t row = 0; row < names.size(); ++row) {
    const auto object = reading.snapshot.find(names[row]);
    if (!object) continue;
    const auto& [id, head] = *object;
    if (renews) entries.renew(id, last_stamp - row);
    located.sizes[row] = head.size_bytes;
    if (head.size_bytes > object_bytes) continue;
    if (!entries.places(id, head, extents)) {
      if (entries.get_live(id, names[row])) throw Damaged("an object's entries do not add up");
      extents.resize(located.places.starts.back());
      located.sizes[row] = kMissing;
      continue;
    }
    located.places.starts.push_back(extents.size());
    located.sources.push_back({row, id, sum_of_key(keys[row]), head.checksum, head.check});
  }
  if (located.sources.empty()) return located;
  check_files();
  const auto is_outside = [&](const Run& run) {
    return run.start > geometry_.extents || run.end() > geometry_.extents;
  };
  if (std::ranges::any_of(extents, is_outside)) throw Damaged("an object lies outside the page file");
  return located;
}

std::vector<Store::Moved> Store::fetch(const Located& located, const Memory& memory, size_t threads) {
  const std::vector<Source>& sources = located.sources;
  std::vector<Moved> moved(sources.size());
  std::vector<std::span<const Span>> targets;
  std::vector<std::vector<Span>> shortened;
  for (const Source& source : sources) {
    const uint64_t bytes = located.sizes[source.row];
    const std::span<const Span> room = memory.of(source.row);
    targets.push_back(bytes == located.object_bytes ? room
                                                    : shortened.emplace_back(first_bytes(room, bytes)));
  }
  if (mapping_) {
    std::vector<EntryId> ids;
    for (const Source& source : sources) ids.push_back(source.id);
    const bool held = readers_->hold(ids, catalog_.view().size());
    threads = useful_threads(threads, ids.size(), ids.size() * located.object_bytes);
    in_parallel(ids.size(), threads, [&](size_t i, size_t) {
      moved[i].sum = mapping_->read(sources[i].key_sum, located.places.extents_of(i), targets[i]);
    });
    if (held) readers_->release(ids);
    return moved;
  }
  FileBatch objects;
  for (size_t i = 0; i < sources.size(); ++i) {
    objects.add(targets[i], sources[i].key_sum);
    for (const Run& run : located.places.extents_of(i)) objects.add_range(bytes_in_file(run));
  }
  objects.read(pages_.stripes(), threads);
  for (size_t i = 0; i < moved.size(); ++i) moved[i] = {objects[i].sum, objects[i].error};
  return moved;
}

std::vector<int64_t> Store::read(KeyList keys, const Memory& memory, size_t threads, bool renews) {
  Located located = locate(keys, memory.sizes[0], renews);
  if (located.sources.empty()) return std::move(located.sizes);
  const std::vector<Moved> moved = fetch(located, memory, threads);
  const Catalog::View entries = catalog_.view();
  for (size_t i = 0; i < moved.size(); ++i) {
    const Source& source = located.sources[i];
    if (!source.is_live(entries)) {
      located.sizes[source.row] = kMissing;
    } else if (moved[i].error || moved[i].sum != source.checksum) {
      // One that cannot be read counts too, so that it is deleted and written anew.
      located.sizes[source.row] = 0;
    }
  }
  return std::move(located.sizes);
}

std::vector<Written> Store::write(KeyList keys, const Memory& memory, Budget budget, size_t threads) {
  Batch batch = begin_write(keys, memory.sizes, budget);
  reserve_in_parts(batch, [&](Part part) {
    publish(batch, part, fill(batch, part, memory, threads));
    return batch.results[part.rows.back()] != Written::kNoRoom;
  });
  return end_write(batch);
}

// Renews the objects that are stored, and lists those that are absent.
Store::Batch Store::begin_write(KeyList keys, std::vector<uint64_t> sizes, Budget budget) {
  Batch batch{std::move(sizes), budget, names_of(keys), std::vector(keys.size(), Written::kNoRoom)};
  for (const std::string_view key : keys) batch.key_sums.push_back(sum_of_key(key));
  for (uint64_t extents = 0; const uint64_t bytes : batch.sizes) {
    extents += extents_for(bytes);
    if (bytes > kLargestObjectBytes || extents > geometry_.extents || batch.fitting == geometry_.entries)
      break;
    ++batch.fitting;
  }
  Reading reading(*this);
  Catalog::View& entries = reading.snapshot.entries();
  batch.stamps = {entries.take_stamps(keys.size()), keys.size()};
  for (size_t row = 0; row < keys.size(); ++row) {
    const auto object = reading.snapshot.find(batch.names[row]);
    if (object) batch.results[row] = Written::kWasStored;
    if (row >= batch.fitting)
      continue;  // The head of a batch that is longer than the store pushes out its tail.
    if (object) {
      entries.renew(object->id, batch.stamp_of(row));
    } else {
      batch.absent.push_back(row);
    }
  }
  return batch;
}

// Stops at the first row that gets no room, or once `use` returns false.
void Store::reserve_in_parts(Batch& batch, const std::function<bool(Part)>& use) {
  for (std::span<const size_t> rest = batch.absent; !rest.empty();) {
    const auto rows = rest.first(std::min<size_t>(rest.size(), geometry_.batch_keys));
    rest = rest.subspan(rows.size());
    bool is_whole = false;
    try {
      check_files();
      const uint64_t reservation = Locks::new_reservation();
      std::unique_ptr<Hold> hold(new Hold(locks_->hold_reservation(reservation)));
      Places places = reserve(batch, rows, reservation);
      const auto placed = rows.first(places.size());
      is_whole = placed.size() == rows.size();
      if (!placed.empty()) is_whole &= use({placed, reservation, std::move(hold), std::move(places)});
    } catch (const SystemError& error) {
      // A disk with no room for the index can still be read, so the store is not down.
      if (!means_no_room(error.number)) throw;
      for (const size_t row : rows) batch.results[row] = Written::kNoRoom;
      is_whole = false;
    }
    if (is_whole) continue;
    for (const size_t row : rest) batch.results[row] = batch.results[rows.back()];
    break;
  }
}

Places Store::reserve(Batch& batch, std::span<const size_t> rows, uint64_t reservation) {
  const Writing writing(*this);
  Change change = writing.begin();
  change.reclaim();

  const double spent_bytes = spent_by_now(change.entries.head(), batch.budget);
  std::vector<uint64_t> affordable;  // The extents of each object.
  for (double left_bytes = batch.budget.bytes_a_day - spent_bytes; const size_t row : rows) {
    const uint64_t extents = extents_for(batch.sizes[row]);
    if ((left_bytes -= extents * kExtentBytes) >= 0) {
      affordable.push_back(extents);
    } else {
      batch.results[row] = Written::kOverBudget;
    }
  }
  if (affordable.empty()) {
    // After the clock was set back, the budget refills from the new time on.
    double& spent_at_s = change.entries.head_to_change().spent_at_s;
    spent_at_s = std::min(spent_at_s, batch.budget.now_s);
    return {};
  }

  Allocation allocation({geometry_, catalog_, pages_}, change, order_, reservation, batch.stamps);
  Places places = allocation.reserve(affordable, mapping_ ? kPieceExtents : 1);
  change.commit();
  CatalogHead& head = change.entries.head_to_change();
  const uint64_t extents = std::reduce(affordable.begin(), affordable.begin() + places.size());
  head.spent_bytes = spent_bytes + extents * kExtentBytes;
  head.spent_at_s = batch.budget.now_s;
  lifetimes_.note_written(change.entries, extents);
  return places;
}

std::vector<Store::Moved> Store::fill(const Batch& batch, const Part& part, const Memory& memory,
                                      size_t threads) {
  const std::span<const size_t> rows = part.rows;
  std::vector<Moved> moved(rows.size());
  if (mapping_) {
    threads = useful_threads(threads, rows.size(), rows.size() * memory.sizes[0]);
    in_parallel(rows.size(), threads, [&](size_t i, size_t) {
      moved[i].sum = mapping_->write(batch.key_sums[rows[i]], part.places.extents_of(i), memory.of(rows[i]));
    });
    return moved;
  }
  FileBatch objects;
  for (size_t i = 0; i < rows.size(); ++i) {
    objects.add(memory.of(rows[i]), batch.key_sums[rows[i]]);
    for (const Run& run : part.places.extents_of(i)) objects.add_range(bytes_in_file(run));
  }
  objects.write(pages_.stripes(), threads);
  for (size_t i = 0; i < moved.size(); ++i) moved[i] = {objects[i].sum, objects[i].error};
  return moved;
}

void Store::publish(Batch& batch, const Part& part, std::span<const Moved> filled) {
  const Places& places = part.places;
  const Writing writing(*this);
  Change change = writing.begin();
  change.end_reservation(part.reservation);
  Entry head{};
  head.written_at_s = now_ns() / 1'000'000'000;
  Runs unused;
  int failure = 0;
  for (size_t i = 0; i < places.size(); ++i) {
    const size_t row = part.rows[i];
    head.name = batch.names[row];
    head.size_bytes = batch.sizes[row];
    head.key_sum = batch.key_sums[row];
    head.checksum = filled[i].sum;
    if (filled[i].error) {
      if (!means_no_room(filled[i].error)) failure = filled[i].error;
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

// Rows that were stored, and that the store is too small for, may have been evicted by those before them.
std::vector<Written> Store::end_write(Batch& batch) {
  if (batch.fitting < batch.names.size()) {
    Reading reading(*this);
    for (size_t row = batch.fitting; row < batch.names.size(); ++row) {
      if (!reading.snapshot.find(batch.names[row])) batch.results[row] = Written::kNoRoom;
    }
  }
  return batch.results;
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
