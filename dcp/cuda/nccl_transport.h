// Tensors in GPU memory, over NCCL. These implement Device::Invite and Device::Connect.
#pragma once

#include <memory>
#include <string>

#include "shardkeep/dcp/transport.h"

namespace shardkeep {

absl::StatusOr<std::string> NcclInvitation();

// `index` is CUDA's for the device.
std::unique_ptr<Transport> ConnectNccl(Device& device, int index, const std::string& invitation,
                                       int rank, int size);

}  // namespace shardkeep
