#include "tree/python/orders.hpp"

#include <pybind11/stl.h>

#include <cmath>
#include <unordered_set>

namespace hicache {
namespace {

// Nothing if the attribute is missing, or is not of this type.
template <class T>
std::optional<T> field(py::handle completion, const char* name) {
  const py::object value = py::getattr(completion, name, py::ellipsis());
  py::detail::make_caster<T> caster;
  if (!caster.load(value, true)) return std::nullopt;
  return py::detail::cast_op<T>(std::move(caster));
}

std::optional<Fault> fault_of(py::handle completion) {
  const auto name = field<std::optional<std::string>>(completion, "fault");
  if (!name) return std::nullopt;
  if (!*name) return Fault::kNone;
  if (**name == "missing") return Fault::kMissing;
  if (**name == "corrupt") return Fault::kCorrupt;
  if (**name == "down") return Fault::kDown;
  if (**name == "dropped") return Fault::kDropped;
  if (**name == "cancelled") return Fault::kCancelled;
  return std::nullopt;
}

std::optional<Completion> read(py::handle completion, OrderId order) {
  const auto pages = field<int>(completion, "pages");
  const auto fault = fault_of(completion);
  const auto seen = field<int>(completion, "seen");
  const auto busy_s = field<double>(completion, "busy_s");
  if (!pages || !fault || !seen || !busy_s || !std::isfinite(*busy_s)) return std::nullopt;
  return Completion{order,
                    *pages,
                    *fault,
                    *seen,
                    *busy_s,
                    field<int>(completion, "depth").value_or(0),
                    field<int>(completion, "near").value_or(0),
                    py::getattr(completion, "lent", py::none()).is(py::bool_(true)),
                    field<int>(completion, "room").value_or(0)};
}

}  // namespace

py::object to_python(const Order& order, const py::module_& types, const py::tuple& names) {
  auto make = [&](const char* type, const auto&... fields) { return types.attr(type)(fields...); };
  const py::object name = names[order.component];
  const py::bytes hashes(order.hashes);
  auto identity = [&] {
    const std::string& text = *order.identity;
    auto decoded =
        py::reinterpret_steal<py::object>(PyUnicode_DecodeUTF8(text.data(), text.size(), "surrogatepass"));
    if (!decoded) throw py::error_already_set();
    return decoded;
  };
  switch (order.kind) {
    case Order::kLoad:
      if (order.loan) return make("LoadLent", order.id, name, order.device, order.loan, order.start);
      return make("Load", order.id, name, order.device, order.host);
    case Order::kBackup:
      return make("Backup", order.id, name, order.device, order.host);
    case Order::kRead:
      return make("Read", order.id, identity(), name, hashes, order.device, order.host, order.start);
    case Order::kWrite:
      return make("Write", order.id, identity(), name, hashes, order.device, order.host, order.overwrite,
                  order.start, order.reused);
    case Order::kTouch:
      return make("Touch", order.id, identity(), name, hashes, py::bytes(order.outlook));
    case Order::kClear:
      return make("Clear", order.id, identity());
    case Order::kDrain:
      return make("Drain", order.id);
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
  for (size_t c = 0; c < names.size(); c++) resident[names[c]] = py::bytes(order.resident[c]);
  return make("Lookup", order.id, identity(), hashes, resident, order.asking.wait_s, order.asking.max_depth,
              order.asking.borrow);
}

Completions from_python(const py::iterable& completions, const Mover& mover, bool may_repeat) {
  Completions result;
  auto complain = [&](const std::string& complaint) {
    if (result.complaint.empty()) result.complaint = complaint;
  };
  std::unordered_set<OrderId> taken;
  for (py::handle completion : completions) {
    const std::optional<OrderId> order = field<OrderId>(completion, "order");
    if (!order) {
      if (may_repeat) continue;
      complain(std::string("got a ") + Py_TYPE(completion.ptr())->tp_name +
               " with no order's id for a completion; report a hicache.orders.Completion");
    } else if (!mover.in_flight(*order) || !taken.insert(*order).second) {
      if (may_repeat) continue;
      complain("order " + std::to_string(*order) + " is not in flight; report each completion once");
    } else if (const std::optional<Completion> done = read(completion, *order)) {
      result.valid.push_back(*done);
    } else {
      result.valid.push_back({.order = *order, .fault = Fault::kDown});
      complain(
          "the completion of order " + std::to_string(*order) +
          " is malformed, and counts as a fault; give whole numbers of pages, and a fault of hicache.orders");
    }
  }
  return result;
}

}  // namespace hicache
