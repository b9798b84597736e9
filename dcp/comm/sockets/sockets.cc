// Implements ConnectSockets. SocketCommunicator is in socket_communicator.cc.
#include "shardkeep/dcp/comm/sockets/sockets.h"

#include <algorithm>
#include <thread>

#include "shardkeep/base/status.h"
#include "shardkeep/dcp/comm/sockets/handshake.h"

namespace shardkeep {
namespace {

using std::chrono::milliseconds;

constexpr milliseconds kLongestNap(200);

// Makes this rank's links: `server` admits its children, and `client` reaches its parent, if it has
// one. There is no deadline for the children: one that cannot connect fails the operation, which
// cancels the wait.
absl::StatusOr<std::vector<Link>> MakeLinks(Operation& operation, HandshakeServer& server,
                                            std::optional<HandshakeClient> client) {
  std::vector<Link> links;
  const auto start = Channel::Clock::now();
  while (true) {
    SK_ASSIGN_OR_RETURN(std::vector<Link> children, server.Admit());
    std::ranges::move(children, std::back_inserter(links));
    const auto waited = std::chrono::duration_cast<milliseconds>(Channel::Clock::now() - start);
    if (client) {
      if (std::vector<Link> parent = client->Knock(); !parent.empty()) {
        links.push_back(std::move(parent[0]));
        client.reset();
      } else if (client->exhausted() || waited > operation.options().timeouts.silent) {
        return Within("background saves need connections between the ranks", client->Unreachable());
      }
    }
    if (!client && server.done()) return links;
    if (operation.workers().cancelled()) return Cancelled();
    std::this_thread::sleep_for(std::clamp(waited / 8, milliseconds(1), kLongestNap));
  }
}

}  // namespace

absl::StatusOr<std::shared_ptr<Communicator>> ConnectSockets(Operation& operation) {
  if (operation.size() == 1) return Communicator::Single();
  const RankTree& tree = operation.tree();
  const std::string host = HostIdentity();
  Operation::Letters letters;
  if (operation.rank() != 0) letters[tree.parent()] = host;
  SK_ASSIGN_OR_RETURN(letters, operation.Deliver(std::move(letters)));

  HandshakeServer server(tree.children());
  if (!letters.empty()) {
    const auto is_remote = [&](const auto& letter) { return letter.second != host; };
    SK_RETURN_IF_ERROR(server.Listen(host.empty() || std::ranges::any_of(letters, is_remote)));
    for (auto& [child, letter] : letters) letter = server.Invitation();
  }
  SK_ASSIGN_OR_RETURN(letters, operation.Deliver(std::move(letters)));

  std::optional<HandshakeClient> client;
  for (auto& [parent, invitation] : letters) {
    SK_ASSIGN_OR_RETURN(client, HandshakeClient::Invited(invitation, operation.rank(), parent));
  }
  const auto links = std::make_shared<std::vector<Link>>();
  SK_ASSIGN_OR_RETURN(*links, operation.WorkWithResult(
                                  [&] { return MakeLinks(operation, server, std::move(client)); }));
  const auto hand_over = [links] { return std::exchange(*links, {}); };
  SK_ASSIGN_OR_RETURN(auto ranks,
                      SocketCommunicator(operation.rank(), operation.size(), hand_over, nullptr));
  SK_RETURN_IF_ERROR(operation.Barrier());
  return ranks;
}

}  // namespace shardkeep
