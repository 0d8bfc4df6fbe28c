// Turns the core's orders into the classes of hicache/orders.py, and their completions back.
#pragma once

#include <pybind11/pybind11.h>

#include "tree/orders/mover.hpp"

namespace hicache {

namespace py = pybind11;

// `types` is the module hicache.orders, and `names` has each component's.
py::object to_python(const Order& order, const py::module_& types, const py::tuple& names);

struct Completions {
  std::vector<Completion> valid;  // Each is of another order in flight.
  std::string complaint;          // About the first that was not as it should be, if any.
};

// One that is malformed counts as a fault of its order, if it names one, and does not affect the others. With
// `may_repeat`, those that name no order in flight are dropped without complaint.
Completions from_python(const py::iterable& completions, const Mover& mover, bool may_repeat);

}  // namespace hicache
