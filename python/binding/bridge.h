// Crossing between Python and the engine: the GIL, errors, and text.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "shardkeep/dcp/comm/interrupt.h"

namespace shardkeep::python {

namespace py = pybind11;

// An owner that any thread may copy and drop. It takes the GIL to delete, and leaks instead once
// the interpreter has ended.
template <typename T>
std::shared_ptr<T> SharedWithGil(std::unique_ptr<T> owned) {
  return {owned.release(), [](T* object) {
            if (Py_IsInitialized() == 0) return;
            const py::gil_scoped_acquire gil;
            delete object;
          }};
}

using Held = std::shared_ptr<py::object>;
inline Held Hold(py::object object) {
  return SharedWithGil(std::make_unique<py::object>(std::move(object)));
}

// Runs Python code from any thread. An exception becomes the status, and the cause of the error
// that this thread's call ends with.
absl::Status InPython(absl::FunctionRef<void()> body);
// For a callback that has no status to return. Throws std::runtime_error.
void Notify(absl::FunctionRef<void()> body);

// The shardkeep.Error for a failure.
py::object ErrorOf(const absl::Status& status);
[[noreturn]] void Raise(const absl::Status& status);

inline void Check(const absl::Status& status) {
  if (!status.ok()) Raise(status);
}
template <typename T>
T Check(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

// Runs Python's signal handlers, and says whether one has raised.
bool IsInterrupted();

// Runs engine code without the GIL, and lets Ctrl-C end its waits.
template <typename Body>
auto Released(const Body& body) {
  const py::gil_scoped_release release;
  const InterruptScope scope(IsInterrupted);
  return body();
}

// Both take any text, such as a name with lone surrogates, or one from a file that is not UTF-8.
std::string Utf8(py::handle text);
py::str Text(std::string_view utf8);

// Each adds its part to the module.
void DefineCalls(py::module_& module);
void DefineCheckpointer(py::module_& module);
void DefineRanks(py::module_& module);
void DefineSaved(py::module_& module);
void DefineShardings(py::module_& module);

}  // namespace shardkeep::python
