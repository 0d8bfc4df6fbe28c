#include "tree/python/insight.hpp"

#include <pybind11/stl.h>

#include "tree/insight/records.hpp"

namespace hicache {

void bind_insight(pybind11::module_& m) {
  pybind11::class_<Parting>(m, "Parting")
      .def_readonly("from_token", &Parting::from_token)
      .def_readonly("to_token", &Parting::to_token)
      .def_readonly("requests", &Parting::requests)
      .def_readonly("lost_tokens", &Parting::lost_tokens)
      .def_readonly("share", &Parting::share);
  pybind11::class_<Findings>(m, "Findings")
      .def_readonly("prompt_tokens", &Findings::prompt_tokens)
      .def_readonly("hit_tokens", &Findings::hit_tokens)
      .def_readonly("memory_hit_tokens", &Findings::memory_hit_tokens)
      .def_readonly("lost_tokens", &Findings::lost_tokens)
      .def_readonly("partings", &Findings::partings);
}

}  // namespace hicache
