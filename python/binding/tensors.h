// Converts between Python's tensors and the engine's, for lowering.cc and lifting.cc. tensors.cc is
// the only file that needs the headers of libtorch_python.
#pragma once

#include "shardkeep/binding/bridge.h"
#include "shardkeep/dcp/state.h"

namespace shardkeep::python {

// Returns whether `object` is a Tensor or a Parameter, of no other subclass, that is strided and
// not quantized.
bool IsOrdinaryTensor(py::handle object);

// Returns the engine's handle of `tensor`. `owner` is null, None, or a tensor through which
// training changes `tensor`, as a DTensor changes its local tensor. The owner's version counter is
// then watched and raised along with the tensor's.
State::Tensor ArrayOf(py::handle tensor, py::handle owner);

Dims ShapeOf(py::handle tensor);

// Returns the Python tensor for `state`, which is a tensor that the engine has made.
py::object TensorOf(const State& state);

}  // namespace shardkeep::python
