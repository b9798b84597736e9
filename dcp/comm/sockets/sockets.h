// Communicators over sockets. Any thread may use one, whatever the job's own communicator allows,
// so background saves (dcp/save/save_async.cc) make one with ConnectSockets. RendezvousCommunicator
// builds on SocketCommunicator too.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/comm/operation.h"
#include "shardkeep/dcp/comm/sockets/socket.h"

namespace shardkeep {

// Collective, and ends with a round. Returns a second communicator for the ranks of `operation`.
// The result carries messages, but no tensors.
//
// Each rank connects to its parent in the RankTree. A parent whose children are all on its own host
// uses a Unix socket. Any other listens on its network interfaces, or on the one that
// $SHARDKEEP_SOCKET_IFNAME names, until every child has shown a secret of this job.
absl::StatusOr<std::shared_ptr<Communicator>> ConnectSockets(Operation& operation);

// A function that returns the links that have been made since it was last called, without blocking.
using Linker = std::function<absl::StatusOr<std::vector<Link>>()>;

// Returns a communicator in which each rank has a link to each of its neighbours in the RankTree,
// and passes on what other ranks send to each other. Not collective: `linker` is called during
// later collective calls, until all links are made. The two transports may be null.
absl::StatusOr<std::shared_ptr<Communicator>> SocketCommunicator(
    int rank, int size, Linker linker, std::unique_ptr<Transport> transport,
    std::unique_ptr<Transport> background = nullptr);

}  // namespace shardkeep
