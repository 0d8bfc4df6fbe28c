// Lets other threads run Python while this one works.
#pragma once

#include <Python.h>
#include <unistd.h>

namespace hicache {

class WithoutGil {
 public:
  // Taking the GIL back can cost a switch interval of 5 ms, so work that is short may as well keep it.
  explicit WithoutGil(bool worth_it = true) : state_(worth_it ? PyEval_SaveThread() : nullptr) {}
  WithoutGil(const WithoutGil&) = delete;

  ~WithoutGil() {
    try {
      if (state_) PyEval_RestoreThread(state_);
    } catch (...) {
      // The interpreter is exiting, and ends a daemon thread by unwinding it. Through a destructor that would
      // abort the process, as pybind11's guard does. So the thread sleeps until the process has gone.
      while (true) pause();
    }
  }

 private:
  PyThreadState* state_;
};

}  // namespace hicache
