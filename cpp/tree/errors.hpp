// The errors that the core raises on purpose. Each becomes the class of the same name in hicache/errors.py.
#pragma once

#include <stdexcept>

namespace hicache {

struct Error : std::runtime_error {
  Error(const char* name, const std::string& message) : std::runtime_error(message), name(name) {}
  const char* name;
};

// It is raised before anything is changed.
struct InputError : Error {
  explicit InputError(const std::string& message) : Error("InputError", message) {}
};

struct ClosedError : Error {
  explicit ClosedError(const std::string& message) : Error("ClosedError", message) {}
};

struct LoadError : Error {
  LoadError()
      : Error("LoadError",
              "a copy to the device failed under a lease that was already running; discard what it has "
              "computed since it was ready, resume() it, and compute on from its length") {}
};

}  // namespace hicache
