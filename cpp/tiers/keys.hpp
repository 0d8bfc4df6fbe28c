// A batch of a store's keys, as native code sees it. hicache/tiers/stores/keys.py is the Python side.
#pragma once

#include <pybind11/pybind11.h>

#include <string_view>
#include <vector>

namespace hicache {

// A bound function that takes a `const Keys&` accepts Python's `Keys` or any sequence of str. The views stay
// valid for the call, and may be read without the GIL.
struct Keys : std::vector<std::string_view> {};

// Fills `keys`, and returns the object that owns their bytes.
pybind11::object view_keys(pybind11::handle source, Keys& keys);

void bind_keys(pybind11::module_& module);

}  // namespace hicache

template <>
struct pybind11::detail::type_caster<hicache::Keys> {
  PYBIND11_TYPE_CASTER(hicache::Keys, const_name("Sequence[str]"));

  bool load(handle source, bool) {
    owner_ = hicache::view_keys(source, value);
    return true;
  }

 private:
  object owner_;
};
