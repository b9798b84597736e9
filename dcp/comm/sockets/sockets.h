// A second way between the ranks, which any thread may use, whatever the first allows.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/comm/operation.h"
#include "shardkeep/dcp/comm/sockets/socket.h"

namespace shardkeep {

// Collective, and ends with a round. The result carries no tensors.
//
// Ranks on one host use a Unix socket. Otherwise rank 0 listens on its network interfaces, or on
// the one that $SHARDKEEP_SOCKET_IFNAME names, until every rank has shown a secret of this job.
absl::StatusOr<std::shared_ptr<Communicator>> ConnectSockets(Operation& operation);

// Returns the links that have been made since it was last called, without blocking.
using Linker = std::function<absl::StatusOr<std::vector<Link>>()>;

// Each rank has a link to rank 0, which passes on what the others send to each other. `linker` is
// called during collective calls until all are there. `transport` may be null.
absl::StatusOr<std::shared_ptr<Communicator>> SocketCommunicator(
    int rank, int size, Linker linker, std::unique_ptr<Transport> transport);

}  // namespace shardkeep
