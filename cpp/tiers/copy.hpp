// Executes copy plans (hicache/tiers/memory/plans.py) on the CPU, without the GIL.
#pragma once

#include <pybind11/pybind11.h>

void bind_copy(pybind11::module_& module);
