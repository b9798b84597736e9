// Helpers for crossing between Python and the engine: the GIL, errors, and text. Every part of
// python/binding/ uses them.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "shardkeep/dcp/comm/interrupt.h"
#include "shardkeep/planner/path.h"

namespace shardkeep::python {

namespace py = pybind11;

// Returns a shared pointer to `owned` that any thread may copy and drop. The last owner takes the
// GIL to delete the object, or leaks it if the interpreter has ended.
template <typename T>
std::shared_ptr<T> SharedWithGil(std::unique_ptr<T> owned) {
  return {owned.release(), [](T* object) {
            if (Py_IsInitialized() == 0) return;
            const py::gil_scoped_acquire gil;
            delete object;
          }};
}

// A Python object that threads without the GIL may keep, copy and drop.
using Held = std::shared_ptr<py::object>;
inline Held Hold(py::object object) {
  return SharedWithGil(std::make_unique<py::object>(std::move(object)));
}

// Runs `body` with the GIL, from any thread. An exception is returned as a status. A Python
// exception is also remembered, to be the cause of the error that this thread's call ends with.
absl::Status InPython(absl::FunctionRef<void()> body);
// Returns how often InPython has been called in this process. If the number has not changed, the
// engine has run no Python code in between.
uint64_t PythonVisits();
// Runs `body` as InPython does, for a callback that has no status to return. Throws
// std::runtime_error if `body` fails.
void Notify(absl::FunctionRef<void()> body);

// Returns the shardkeep.Error that stands for the failure `status`.
py::object ErrorOf(const absl::Status& status);
// Raises ErrorOf(status) in Python, by throwing py::error_already_set. Needs the GIL.
[[noreturn]] void Raise(const absl::Status& status);

// Raises the Python error for a status that is not OK. The overload for StatusOr returns the value.
inline void Check(const absl::Status& status) {
  if (!status.ok()) Raise(status);
}
template <typename T>
T Check(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

// Runs Python's signal handlers, and returns whether one has raised.
bool IsInterrupted();

// Runs engine code without the GIL, and lets Ctrl-C end its waits.
template <typename Body>
auto Released(const Body& body) {
  const py::gil_scoped_release release;
  const InterruptScope scope(IsInterrupted);
  return body();
}

// Utf8 and Text convert between Python's str and UTF-8. Both take any text, such as a name with
// lone surrogates, or a name from a file that is not UTF-8.
std::string Utf8(py::handle text);
py::str Text(std::string_view utf8);

// Returns a key of a map as Python's str or int.
inline py::object KeyOf(const Key& key) {
  return key.kind() == Key::Kind::kName ? py::object(Text(key.name())) : py::int_(key.number());
}

// Each Define function adds its classes and functions to the extension module shardkeep._core.
void DefineCalls(py::module_& module);
void DefineCheckpointer(py::module_& module);
void DefineRanks(py::module_& module);
void DefineSaved(py::module_& module);
void DefineShardings(py::module_& module);

}  // namespace shardkeep::python
