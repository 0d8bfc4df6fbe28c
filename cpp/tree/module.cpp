// The Python face of the tree. hicache/tree/_native.pyi documents it.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <deque>

#include "tree/audit.hpp"
#include "tree/steps.hpp"

namespace py = pybind11;

namespace hicache {
namespace {

// Lends a Python sequence as Tokens: in place if it is a buffer of 32- or 64-bit ids.
class BorrowedTokens {
 public:
  explicit BorrowedTokens(py::handle source) {
    if (read_list(source) || read_buffer(source)) return;
    read_buffer(py::module_::import("hicache.tree.tokens").attr("to_array")(source));
  }
  BorrowedTokens(const BorrowedTokens&) = delete;
  ~BorrowedTokens() { PyBuffer_Release(&view_); }

  Tokens get() const {
    if (!view_.obj) return {copied_.data(), copied_.size()};
    if (view_.itemsize == 4) return {static_cast<const int32_t*>(view_.buf), size_t(view_.len / 4)};
    return {static_cast<const int64_t*>(view_.buf), size_t(view_.len / 8)};
  }

 private:
  bool read_list(py::handle source) {
    if (!PyList_CheckExact(source.ptr())) return false;
    copied_.resize(PyList_GET_SIZE(source.ptr()));
    for (size_t i = 0; i < copied_.size(); i++) {
      PyObject* item = PyList_GET_ITEM(source.ptr(), i);
      if (!PyLong_CheckExact(item)) return false;
      int overflow;
      copied_[i] = PyLong_AsLongLongAndOverflow(item, &overflow);
      if (overflow) return false;
    }
    return true;
  }

  bool read_buffer(py::handle source) {
    if (PyObject_GetBuffer(source.ptr(), &view_, PyBUF_FORMAT | PyBUF_C_CONTIGUOUS))
      return PyErr_Clear(), false;
    std::string_view format = view_.format;
    bool aligned = reinterpret_cast<uintptr_t>(view_.buf) % std::max<Py_ssize_t>(1, view_.itemsize) == 0;
    if (view_.ndim == 1 && aligned && (format == "i" || format == "l" || format == "q")) return true;
    PyBuffer_Release(&view_);
    return false;
  }

  Py_buffer view_{};
  std::vector<int64_t> copied_;
};

template <class T>
T* data_of(py::handle array) {
  return py::cast<py::array_t<T, py::array::c_style>>(array).mutable_data();
}

Tables tables_of(const py::object& source, const std::vector<std::string>& names) {
  Tables tables{data_of<int64_t>(source.attr("positions")),
                data_of<int32_t>(source.attr("offsets")),
                data_of<int32_t>(source.attr("lengths")),
                data_of<int64_t>(source.attr("rows")),
                {},
                int64_t(py::len(source.attr("rows"))),
                int64_t(py::len(source.attr("positions")))};
  for (const std::string& name : names) {
    Tables::Paged& out = tables.paged.emplace_back();
    if (!source.attr("paged").contains(name)) continue;
    py::object paged = source.attr("paged")[name.c_str()];
    out = {data_of<int32_t>(paged.attr("pages")), data_of<int64_t>(paged.attr("slots")),
           data_of<int32_t>(paged.attr("starts")), py::array(paged.attr("pages")).shape(2)};
  }
  return tables;
}

Hasher hasher_of(py::function chain) {
  return [chain](std::string_view previous, std::string_view mark, std::span<const Token> tokens) {
    py::bytes ids(reinterpret_cast<const char*>(tokens.data()), tokens.size_bytes());
    return chain(py::bytes(previous), py::bytes(mark), ids).cast<std::string>();
  };
}

std::vector<Component> components_of(const std::vector<std::tuple<Component::Kind, int, int>>& rows) {
  std::vector<Component> components;
  for (auto [kind, blocks, window] : rows) components.push_back({kind, blocks, window});
  return components;
}

struct Core {
  Core(const std::vector<std::string>& names,
       const std::vector<std::tuple<Component::Kind, int, int>>& components, int page_size, int device_blocks,
       int host_blocks, const std::string& eviction_policy, WritePolicy write_policy, bool has_store,
       int order_blocks, int interval, int64_t max_length, bool layerwise, bool events,
       const py::object& tables, const py::function& chain)
      : names(names),
        arrays(tables),
        tree(components_of(components), page_size, device_blocks, host_blocks, eviction_policy,
             hasher_of(chain)),
        mover(tree, write_policy, has_store, order_blocks),
        hints(tree),
        leases(tree, mover, hints, py::len(tables.attr("rows")), interval),
        steps(tree, mover, leases, tables_of(tables, names), max_length, layerwise) {
    if (events)
      tree.watched =
          std::ranges::find(tree.components, Component::kFull, &Component::kind) - tree.components.begin();
  }

  py::object convert(const Order& order, const py::str& identity) const {
    auto make = [&](const char* type, const auto&... fields) { return types.attr(type)(fields...); };
    const std::string& name = names[order.component];
    const py::bytes hashes(order.hashes);
    switch (order.kind) {
      case Order::kLoad:
        return make("Load", order.id, name, order.device, order.host);
      case Order::kBackup:
        return make("Backup", order.id, name, order.device, order.host);
      case Order::kRead:
        return make("Read", order.id, identity, name, hashes, order.device, order.host);
      case Order::kWrite:
        return make("Write", order.id, identity, name, hashes, order.device, order.host, order.overwrite);
      case Order::kTouch:
        return make("Touch", order.id, identity, name, hashes);
      case Order::kClear:
        return make("Clear", order.id, identity);
      case Order::kCancel:
        return make("Cancel", order.id);
      case Order::kSnapshot:
        return make("Snapshot", name, order.row, order.device);
      case Order::kRestore:
        return make("Restore", name, order.row, order.device);
      case Order::kClone:
        return make("Clone", name, order.device, order.host);
      case Order::kLookup:
        break;
    }
    py::dict resident;
    for (size_t c = 0; c < names.size(); c++) resident[py::str(names[c])] = py::bytes(order.resident[c]);
    return make("Lookup", order.id, identity, hashes, resident);
  }

  py::object settle(LeaseId id) {
    const Hit hit = leases.settle(leases.get(id));
    const auto& pages = hit.pages_by_tier;
    return py::make_tuple(pages[kDevice], pages[kHost], pages[kStore], int(hit.miss), hit.diverged_at);
  }

  py::dict counts(Tier tier) {
    const Pool& pool = tree.pool(tier);
    const auto& slots = pool.in_slots;
    using namespace py::literals;
    return py::dict("capacity"_a = pool.capacity(), "free"_a = pool.free(), "cached"_a = slots[Slot::kIdle],
                    "in_flight"_a = pool.room_later() - pool.room(),
                    "held"_a = pool.capacity() - pool.room_later(), "evicted"_a = pool.evicted);
  }

  py::module_ types = py::module_::import("hicache.orders");
  std::vector<std::string> names;
  py::object arrays;  // keeps the tables' memory alive
  Tree tree;
  Mover mover;
  Hints hints;
  Leases leases;
  Steps steps;
};

// Binds a method of Leases so that Python passes a lease's id.
template <class Result, class... Args>
auto by_id(Result (Leases::*method)(Lease&, Args...)) {
  return [method](Core& core, LeaseId id, Args... args) {
    return (core.leases.*method)(core.leases.get(id), args...);
  };
}

void bind_enums(py::module_& m) {
  py::enum_<Component::Kind>(m, "Kind")
      .value("FULL", Component::kFull)
      .value("WINDOW", Component::kWindow)
      .value("RECURRENT", Component::kRecurrent);
  py::enum_<WritePolicy>(m, "WritePolicy")
      .value("write_through", WritePolicy::kThrough)
      .value("write_through_selective", WritePolicy::kSelective)
      .value("write_back", WritePolicy::kBack);
}

void bind_leases(py::class_<Core>& core) {
  core.def("open",
           [](Core& c, py::handle prompt, Marks marks, int limit, HintId session, int priority,
              int64_t output_tokens, double now_s, bool may_wait) {
             c.tree.now_s = now_s;
             Lease& lease = c.leases.open(BorrowedTokens(prompt).get(), std::move(marks), limit,
                                          Request{session, priority, output_tokens});
             return py::make_tuple(lease.id,
                                   c.leases.seat_at_once(lease, may_wait) ? c.settle(lease.id) : py::none());
           })
      .def("open_prefetch",
           [](Core& c, py::handle prompt, Marks marks, int limit) {
             return c.leases.open(BorrowedTokens(prompt).get(), std::move(marks), limit, std::nullopt).id;
           })
      .def("peek",
           [](Core& c, py::handle prompt, const Marks& marks) {
             BorrowedTokens tokens(prompt);
             auto [node, pages] = c.tree.descend(c.tree.root(), tokens.get(), marks);
             tokens.get().check(size_t(pages) * c.tree.page_tokens);
             return c.tree.match(node, pages).pages;
           })
      .def("resident",
           [](Core& c, LeaseId id) {
             return c.tree.match(c.leases.get(id).goal, c.leases.get(id).limit).pages;
           })
      .def("lookup", [](Core& c, LeaseId id, int first,
                        int last) { return c.mover.lookup(c.tree.at(c.leases.get(id).goal, last), first); })
      .def("seat",
           [](Core& c, LeaseId id, int boundary) {
             auto [room, reads] = c.leases.seat(c.leases.get(id), boundary);
             return std::tuple(int(room), reads);
           })
      .def("unseat", by_id(&Leases::unseat))
      .def("prefetch", by_id(&Leases::prefetch))
      .def("save",
           [](Core& c, LeaseId id) {
             const Lease& lease = c.leases.get(id);
             c.mover.persist(c.tree.at(lease.goal, c.tree.match(lease.goal, lease.limit).pages));
           })
      .def("loaded", by_id(&Leases::loaded))
      .def("settle", &Core::settle)
      .def("keep_branch",
           [](Core& c, LeaseId id, int page) { c.leases.keep_at(c.leases.get(id), page, Keep::kLandmark); })
      .def("keep_from",
           [](Core& c, LeaseId id, int page) {
             c.leases.get(id).kept_from = std::max(c.leases.get(id).kept_from, page);
           })
      .def("distrust_store", [](Core& c, LeaseId id) { c.leases.get(id).overwrite = true; })
      .def("common",
           [](Core& c, LeaseId a, LeaseId b) { return c.leases.common(c.leases.get(a), c.leases.get(b)); })
      .def("length", [](Core& c, LeaseId id) { return c.leases.length(c.leases.get(id)); })
      .def("next_boundary", [](Core& c, LeaseId id) { return c.leases.next_boundary(c.leases.get(id)); })
      .def("blocks",
           [](Core& c, LeaseId id, const std::string& name) {
             const size_t component = std::ranges::find(c.names, name) - c.names.begin();
             if (component == c.names.size())
               throw InputError("component is '" + name + "'; name one of the spec's");
             const Lease& lease = c.leases.get(id);
             if (c.tree.components[component].paged()) return lease.parts[component].table;
             return lease.open_page.empty() ? lease.tip->states[component].in[kDevice].blocks : Blocks();
           })
      .def("spoiled", [](Core& c, LeaseId id) { return c.leases.get(id).spoiled; })
      .def("fork",
           [](Core& c, LeaseId id) {
             auto [room, lease] = c.leases.fork(c.leases.get(id));
             return std::tuple(int(room), lease ? lease->id : 0);
           })
      .def("suspend",
           [](Core& c, LeaseId id) { return c.leases.suspend(c.leases.get(id)), c.leases.get(id).limit; })
      .def("close", [](Core& c, LeaseId id, double now_s) { c.tree.now_s = now_s, c.steps.close(id); });
}

void bind_steps(py::class_<Core>& core) {
  core.def("prepare",
           [](Core& c, const std::vector<LeaseId>& ids, const std::vector<int64_t>& counts,
              const std::vector<LeaseId>& tentative, int64_t pad_to) {
             std::vector<Steps::Entry> entries;
             for (size_t i = 0; i < ids.size(); i++) {
               entries.push_back({ids[i], counts.at(i), std::ranges::count(tentative, ids[i]) > 0});
             }
             return int(c.steps.prepare(entries, pad_to));
           })
      .def("commit",
           [](Core& c, const py::iterable& sequences) {
             std::deque<BorrowedTokens> borrowed;
             std::vector<Tokens> tokens;
             for (py::handle sequence : sequences) tokens.push_back(borrowed.emplace_back(sequence).get());
             c.steps.commit(tokens);
           })
      .def("in_step", [](Core& c, LeaseId id) { return c.steps.contains(id); })
      .def_property_readonly("needed_blocks", [](Core& c) { return c.steps.needed_blocks; })
      .def_property_readonly("widths", [](Core& c) { return c.steps.widths; });
}

void bind_hints(py::class_<Core>& core) {
  core.def("set_time", [](Core& c, double now_s) { c.tree.now_s = now_s; })
      .def("open_session", [](Core& c, HintId id) { c.hints.open_session(id); })
      .def("pin",
           [](Core& c, HintId id, py::handle prompt, const Marks& marks) {
             c.hints.pin(id, c.tree.insert(c.tree.root(), BorrowedTokens(prompt).get(), marks));
           })
      .def("drop_hint", [](Core& c, HintId id, bool done) { c.hints.drop(id, done); });
}

void bind_tiers(py::class_<Core>& core) {
  core.def("take_orders",
           [](Core& c, const py::str& identity) {
             py::list orders;
             for (const Order& order : std::exchange(c.mover.orders, {}))
               orders.append(c.convert(order, identity));
             return orders;
           })
      .def("take_events",
           [](Core& c) {
             py::list events;
             for (const Event& e : std::exchange(c.tree.events, {})) {
               py::bytes tokens(reinterpret_cast<const char*>(e.tokens.data()),
                                e.tokens.size() * sizeof(Token));
               events.append(py::make_tuple(int(e.kind), int(e.tier), e.start, py::bytes(e.hashes),
                                            py::bytes(e.parent), tokens, py::bytes(e.mark)));
             }
             return events;
           })
      .def("complete",
           [](Core& c, OrderId id, int pages, bool faulted) { return c.mover.complete(id, pages, faulted); })
      .def("cancel", [](Core& c, OrderId id) { c.mover.cancel(id); })
      .def("cancel_device_writes", [](Core& c) { c.mover.cancel_all(true); })
      .def("evict", [](Core& c, int tier) { c.mover.evict_all(kMemories.at(tier)); })
      .def("clear", [](Core& c) { c.mover.cancel_all(false), c.tree.clear(); })
      .def("clear_store", [](Core& c) { return c.mover.clear_store(); })
      .def("counts", [](Core& c, int tier) { return c.counts(kMemories.at(tier)); })
      .def("totals",
           [](Core& c) {
             return std::tuple(c.tree.nodes(), c.leases.size(), c.mover.writing_blocks,
                               c.mover.skipped_write_blocks);
           })
      .def("audit", [](Core& c) {
        try {
          Audit(c.tree, c.mover, c.leases, c.hints);
        } catch (const std::logic_error& fault) {
          py::set_error(PyExc_AssertionError, fault.what());
          throw py::error_already_set();
        }
      });
}

}  // namespace
}  // namespace hicache

PYBIND11_MODULE(_native, m) {
  using namespace hicache;
  using namespace py::literals;
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      if (thrown) std::rethrow_exception(thrown);
    } catch (const InputError& error) {
      py::set_error(py::module_::import("hicache.errors").attr("InputError"), error.what());
    }
  });
  bind_enums(m);
  py::class_<Core> core(m, "Tree");
  core.def(
      py::init<const std::vector<std::string>&, const std::vector<std::tuple<Component::Kind, int, int>>&,
               int, int, int, const std::string&, WritePolicy, bool, int, int, int64_t, bool, bool,
               const py::object&, const py::function&>(),
      py::kw_only(), "names"_a, "components"_a, "page_size"_a, "device_blocks"_a, "host_blocks"_a,
      "eviction_policy"_a, "write_policy"_a, "has_store"_a, "order_blocks"_a, "interval"_a, "max_length"_a,
      "layerwise"_a, "events"_a, "tables"_a, "chain"_a);
  bind_leases(core);
  bind_steps(core);
  bind_hints(core);
  bind_tiers(core);
}
