#include "shardkeep/binding/bridge.h"

#include <atomic>
#include <stdexcept>

#include "shardkeep/dcp/checkpoint.h"

namespace shardkeep::python {
namespace {

std::atomic<uint64_t> visits = 0;

}  // namespace

uint64_t PythonVisits() { return visits; }

absl::Status InPython(absl::FunctionRef<void()> body) {
  if (Py_IsInitialized() == 0) return absl::UnavailableError("Python has ended");
  const py::gil_scoped_acquire gil;
  ++visits;
  try {
    body();
    return absl::OkStatus();
  } catch (py::error_already_set& error) {
    if (error.trace()) PyException_SetTraceback(error.value().ptr(), error.trace().ptr());
    const py::tuple noted = py::module_::import("shardkeep._errors").attr("note")(error.value());
    return {static_cast<absl::StatusCode>(noted[0].cast<int>()), Utf8(noted[1])};
  } catch (const std::exception& error) {
    return absl::UnknownError(error.what());
  }
}

void Notify(absl::FunctionRef<void()> body) {
  const absl::Status status = InPython(body);
  if (!status.ok()) throw std::runtime_error(std::string(status.message()));
}

py::object ErrorOf(const absl::Status& status) {
  return py::module_::import("shardkeep._errors")
      .attr("from_status")(static_cast<int>(status.code()), Text(std::string(status.message())),
                           StateModified(status));
}

void Raise(const absl::Status& status) {
  const py::object error = ErrorOf(status);
  PyErr_SetObject(py::type::handle_of(error).ptr(), error.ptr());
  throw py::error_already_set();
}

bool IsInterrupted() {
  const auto handle_signals = [] {
    if (PyErr_CheckSignals() == 0) return;
    const py::error_already_set error;
    py::module_::import("shardkeep._errors").attr("note_interruption")(error.value());
    throw std::runtime_error("interrupted");
  };
  return Py_IsInitialized() != 0 && !InPython(handle_signals).ok();
}

std::string Utf8(py::handle text) {
  Py_ssize_t size = 0;
  if (const char* data = PyUnicode_AsUTF8AndSize(text.ptr(), &size)) {
    return {data, static_cast<size_t>(size)};
  }
  PyErr_Clear();
  return text.attr("encode")("utf-8", "surrogatepass").cast<std::string>();
}

py::str Text(std::string_view utf8) {
  for (const char* errors : {"surrogatepass", "surrogateescape"}) {
    PyErr_Clear();
    if (PyObject* text =
            PyUnicode_DecodeUTF8(utf8.data(), static_cast<Py_ssize_t>(utf8.size()), errors)) {
      return py::reinterpret_steal<py::str>(text);
    }
  }
  throw py::error_already_set();
}

}  // namespace shardkeep::python
