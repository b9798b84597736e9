// A Python adapter of a live object, as the engine's Stateful. The lowering makes these.
#pragma once

#include <memory>
#include <string>

#include "shardkeep/binding/converter.h"

namespace shardkeep::python {

// `adapter` is a shardkeep._objects.Adapter, and `name` its dotted name in the state.
std::unique_ptr<Stateful> MakeObject(Converter& converter, py::object adapter, std::string name);

// A list of (path, topic, value).
py::list NotesForPython(Converter& converter, const std::vector<Note>& notes);

}  // namespace shardkeep::python
