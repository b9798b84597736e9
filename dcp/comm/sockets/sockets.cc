// Implements ConnectSockets. SocketCommunicator is in socket_communicator.cc.
#include "shardkeep/dcp/comm/sockets/sockets.h"

#include <algorithm>
#include <thread>

#include "shardkeep/base/status.h"
#include "shardkeep/dcp/comm/sockets/handshake.h"

namespace shardkeep {
namespace {

using std::chrono::milliseconds;

constexpr milliseconds kNap(1);

// Waits on rank 0 until every other rank has connected. There is no deadline here: a rank that
// cannot connect fails the operation, which cancels the wait.
absl::Status AdmitAll(Operation& operation, HandshakeServer& server, std::vector<Link>& links) {
  while (std::ssize(links) < operation.size() - 1) {
    if (operation.workers().cancelled()) return Cancelled();
    std::this_thread::sleep_for(kNap);
    SK_ASSIGN_OR_RETURN(std::vector<Link> more, server.Admit());
    std::ranges::move(more, std::back_inserter(links));
  }
  return absl::OkStatus();
}

// Connects a rank other than 0 to rank 0, and sets `links` to that one link.
absl::Status Join(Operation& operation, const std::string& invitation, std::vector<Link>& links) {
  SK_ASSIGN_OR_RETURN(HandshakeClient client,
                      HandshakeClient::Invited(invitation, operation.rank()));
  const auto start = Channel::Clock::now();
  while ((links = client.Knock()).empty()) {
    if (operation.workers().cancelled()) return Cancelled();
    const auto waited = std::chrono::duration_cast<milliseconds>(Channel::Clock::now() - start);
    if (client.exhausted() || waited > operation.options().timeouts.silent) {
      return Within("background saves need a connection to rank 0", HandshakeClient::Unreachable());
    }
    std::this_thread::sleep_for(kNap);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::shared_ptr<Communicator>> ConnectSockets(Operation& operation) {
  if (operation.size() == 1) return Communicator::Single();
  std::unique_ptr<HandshakeServer> server;
  const auto invite = [&](const std::vector<std::string>& hosts) -> absl::StatusOr<std::string> {
    server = std::make_unique<HandshakeServer>(operation.size());
    SK_RETURN_IF_ERROR(server->Listen(hosts[0].empty() ||
                                      std::ranges::count(hosts, hosts[0]) < std::ssize(hosts)));
    return server->Invitation();
  };
  SK_ASSIGN_OR_RETURN(const std::string invitation,
                      operation.Round<std::string>(HostIdentity(), invite));
  const auto links = std::make_shared<std::vector<Link>>();
  SK_RETURN_IF_ERROR(operation.Work([&] {
    return server != nullptr ? AdmitAll(operation, *server, *links)
                             : Join(operation, invitation, *links);
  }));
  const auto hand_over = [links] { return std::exchange(*links, {}); };
  SK_ASSIGN_OR_RETURN(auto ranks,
                      SocketCommunicator(operation.rank(), operation.size(), hand_over, nullptr));
  SK_RETURN_IF_ERROR(operation.Barrier());
  return ranks;
}

}  // namespace shardkeep
