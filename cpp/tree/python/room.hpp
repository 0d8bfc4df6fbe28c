// Room is returned and compared in every step. As an IntEnum, that costs far less than as one of pybind11's.
#pragma once

#include <pybind11/pybind11.h>

#include "tree/orders/mover.hpp"

namespace pybind11::detail {

template <>
class type_caster<hicache::Room> {
 public:
  static constexpr auto name = const_name("Room");

  static void bind(module_& module) {
    const object type = module_::import("enum").attr("IntEnum")("Room", "NOW LATER NONE");
    module.attr("Room") = type;
    for (size_t i = 0; i < members_.size(); i++) members_[i] = type(i + 1).release();
  }
  static handle cast(hicache::Room room, return_value_policy, handle) {
    return members_[int(room)].inc_ref();
  }

 private:
  static inline std::array<handle, 3> members_;
};

}  // namespace pybind11::detail
