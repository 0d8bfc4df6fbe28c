// Binds what insight/ finds.
#pragma once

#include <pybind11/pybind11.h>

namespace hicache {

void bind_insight(pybind11::module_& m);

}  // namespace hicache
