// A Communicator whose ranks are those of a torch.distributed group. shardkeep._ranks makes one,
// through the function torch_communicator that ranks.cc defines.
#pragma once

#include <memory>

#include "shardkeep/binding/bridge.h"
#include "shardkeep/dcp/communicator.h"

namespace shardkeep::python {

// Returns this rank's communicator. Not collective. `store` is the group's c10d store. Tensors in
// host memory travel over a gloo backend of their own, since a transfer that fails would break the
// trainer's backend. The Python function `connect` makes a shardkeep._gloo.GlooLink when it is
// first needed, and is given a name for the backend's keys in the store.
std::shared_ptr<Communicator> TorchCommunicator(const py::object& store, int rank, int size,
                                                py::object connect);

}  // namespace shardkeep::python
