// Python's tensors as the engine's. This alone needs the headers of libtorch_python.
#pragma once

#include "shardkeep/binding/bridge.h"
#include "shardkeep/dcp/state.h"

namespace shardkeep::python {

// A Tensor or a Parameter, and no other subclass.
bool IsOrdinaryTensor(py::handle object);

// `owner` is null, or a tensor through which training changes `tensor`, as a DTensor does its local
// one. Its version counter is then watched and raised too.
State::Tensor ArrayOf(py::handle tensor, py::handle owner);

Dims ShapeOf(py::handle tensor);

// For a tensor that the engine has made.
py::object TensorOf(const State& state);

}  // namespace shardkeep::python
