// The Transport that moves GPU memory between ranks over NCCL. cuda_device.cc calls these functions
// to implement Device::Invite and Device::Connect.
#pragma once

#include <memory>
#include <string>

#include "shardkeep/dcp/transport.h"

namespace shardkeep {

// Returns a new NCCL unique id, as bytes for every rank to pass to ConnectNccl.
absl::StatusOr<std::string> NcclInvitation();

// Returns this rank's end of the transport, without waiting for the other ranks. `index` is CUDA's
// index of `device`.
std::unique_ptr<Transport> ConnectNccl(Device& device, int index, const std::string& invitation,
                                       int rank, int size);

}  // namespace shardkeep
