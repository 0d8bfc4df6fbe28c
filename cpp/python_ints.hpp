// Reads the ints of a long Python list, for both extensions.
#pragma once

#include <pybind11/pybind11.h>

namespace hicache {

// Of an int, or -1 if it is too large. A usual id or block is one digit of Python's, which needs no call.
inline int64_t int_value(PyObject* integer) {
  auto* digits = reinterpret_cast<PyLongObject*>(integer);
#if PY_VERSION_HEX >= 0x030C0000
  if (PyUnstable_Long_IsCompact(digits)) return PyUnstable_Long_CompactValue(digits);
#else
  if (Py_SIZE(integer) == 1) return digits->ob_digit[0];
#endif
  int overflow;
  return PyLong_AsLongLongAndOverflow(integer, &overflow);
}

}  // namespace hicache
