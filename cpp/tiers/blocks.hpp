// Turns the block numbers of an order into tables. A small order would spend most of its time in numpy.
#pragma once

#include <pybind11/pybind11.h>

namespace hicache {

void bind_blocks(pybind11::module_& module);

}  // namespace hicache
