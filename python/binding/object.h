// Wraps the Python adapter of a live object, such as a module or an optimizer, as the engine's
// Stateful. lowering.cc makes the wrappers, and calls.cc uses NotesForPython.
#pragma once

#include <memory>
#include <string>

#include "shardkeep/binding/converter.h"

namespace shardkeep::python {

// Returns a Stateful that calls `adapter`, a shardkeep._state.adapter.Adapter. `name` is the
// object's dotted name in the state. `converter` must outlive the result.
std::unique_ptr<Stateful> MakeObject(Converter& converter, py::object adapter, std::string name);

// Returns `notes` as a Python list of (path, topic, value).
py::list NotesForPython(Converter& converter, const std::vector<Note>& notes);

}  // namespace shardkeep::python
