// A second way between the ranks, which any thread may use, whatever the first allows.
#pragma once

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/comm/operation.h"
#include "shardkeep/dcp/comm/socket.h"

namespace shardkeep {

// Collective, and ends with a round. The result carries messages to and from rank 0, and no
// tensors.
//
// Ranks on one host use a Unix socket. Otherwise rank 0 listens on its network interfaces, or on
// the one that $SHARDKEEP_SOCKET_IFNAME names, until every rank has shown a secret of this job.
absl::StatusOr<std::shared_ptr<Communicator>> ConnectSockets(Operation& operation);

// `links` is by rank, and open for this rank's peers. They must not block.
absl::StatusOr<std::shared_ptr<Communicator>> SocketCommunicator(int rank,
                                                                 std::vector<Socket> links);

}  // namespace shardkeep
