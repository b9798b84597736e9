// Ranks that are those of a torch.distributed group.
#pragma once

#include <memory>

#include "shardkeep/binding/bridge.h"
#include "shardkeep/dcp/communicator.h"

namespace shardkeep::python {

// Not collective. `store` is the group's. Tensors in host memory travel over a gloo backend of
// their own, since a transfer that fails would break the trainer's. `connect` makes it when it is
// first needed, from a name for its keys in the store.
std::shared_ptr<Communicator> TorchCommunicator(const py::object& store, int rank, int size,
                                                py::object connect);

}  // namespace shardkeep::python
