// Lets a bound function take any Python sequence of token ids as Tokens, which last for the call.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>

#include "tree/tokens.hpp"

namespace pybind11::detail {

// A buffer of 32- or 64-bit ids is read in place, and a list of ints is copied. hicache/tree/tokens.py
// converts or refuses all else.
template <>
class type_caster<hicache::Tokens> {
 public:
  PYBIND11_TYPE_CASTER(hicache::Tokens, const_name("Tokens"));

  bool load(handle source, bool) {
    if (read_list(source) || read_buffer(source)) return true;
    return read_buffer(module_::import("hicache.tree.tokens").attr("to_array")(source));
  }

 private:
  bool read_list(handle source) {
    if (!PyList_CheckExact(source.ptr())) return false;
    const size_t size = PyList_GET_SIZE(source.ptr());
    auto copy = reinterpret_steal<object>(PyByteArray_FromStringAndSize(nullptr, size * sizeof(int64_t)));
    if (!copy) throw error_already_set();
    auto* ids = reinterpret_cast<int64_t*>(PyByteArray_AS_STRING(copy.ptr()));
    for (size_t i = 0; i < size; i++) {
      PyObject* item = PyList_GET_ITEM(source.ptr(), i);
      if (!PyLong_CheckExact(item)) return false;
      int overflow;
      ids[i] = PyLong_AsLongLongAndOverflow(item, &overflow);
      if (overflow) return false;
    }
    loader_life_support::add_patient(copy);
    value = {ids, size};
    return true;
  }

  bool read_buffer(handle source) {
    auto view = reinterpret_steal<object>(PyMemoryView_FromObject(source.ptr()));
    if (!view) {
      PyErr_Clear();
      return false;
    }
    const Py_buffer& buffer = *PyMemoryView_GET_BUFFER(view.ptr());
    const std::string_view format = buffer.format;
    if (buffer.ndim != 1 || (format != "i" && format != "l" && format != "q")) return false;
    const bool aligned = reinterpret_cast<uintptr_t>(buffer.buf) % buffer.itemsize == 0;
    if (!aligned || !PyBuffer_IsContiguous(&buffer, 'C')) return false;
    loader_life_support::add_patient(view);
    const size_t size = buffer.len / buffer.itemsize;
    value = buffer.itemsize == 4 ? hicache::Tokens(static_cast<const int32_t*>(buffer.buf), size)
                                 : hicache::Tokens(static_cast<const int64_t*>(buffer.buf), size);
    return true;
  }
};

}  // namespace pybind11::detail
