// The handshake by which each rank connects a socket to its parent in the RankTree. ConnectSockets
// and RendezvousCommunicator drive it by polling; nothing here blocks.
//
// The parent makes an invitation, which holds its addresses and two secrets, and the caller takes
// it to the children. The parent greets each connection with the first secret, and a child answers
// with the second and its rank. So a child that reaches an unrelated process, as it may at a
// private address that many hosts have, gives nothing away, and an unrelated process that reaches
// the parent is dropped.
#pragma once

#include <cstdint>
#include <list>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/comm/sockets/socket.h"

namespace shardkeep {

// Returns a text that is equal for processes that can reach each other's Unix sockets: those with
// one kernel and one network namespace. Empty if that cannot be found out.
std::string HostIdentity();

// A connection whose other end has yet to prove itself.
struct UnverifiedSocket {
  Socket socket;
  std::string heard;

  // Appends what has arrived to `heard`, and returns whether `heard` has reached `size` bytes.
  // Never reads beyond that. Closes the socket if the connection has ended or failed.
  bool HasSaid(size_t size);
};

// The parent's side of the handshake, which listens and admits each child once.
class HandshakeServer {
 public:
  explicit HandshakeServer(const std::vector<int>& children);

  // Returns whether every child has been admitted.
  bool done() const { return awaited_.empty(); }

  // Listens on a Unix socket and, if `other_hosts` is true, on the network interfaces too. If
  // $SHARDKEEP_SOCKET_IFNAME names an interface, listens there alone. May be called again, to add
  // the network interfaces later.
  absl::Status Listen(bool other_hosts);
  // Returns a serialized proto::Invitation for HandshakeClient::Invited, with the addresses
  // listened on so far.
  std::string Invitation() const;

  // Accepts connections, and returns the links of the ranks that have completed the handshake since
  // the last call.
  absl::StatusOr<std::vector<Link>> Admit();

 private:
  absl::Status ListenAt(const std::vector<std::string>& addresses);

  std::set<uint64_t> awaited_;
  std::string greeting_;
  std::string password_;
  std::vector<std::string> addresses_;
  bool on_network_ = false;
  std::vector<Socket> listeners_;
  std::list<UnverifiedSocket> strangers_;
};

// A child's side of the handshake. A HandshakeClient tries all of the parent's addresses at
// once, since some may lead nowhere.
class HandshakeClient {
 public:
  // Starts to connect, as rank `rank`, to the addresses in `parent`'s result of
  // HandshakeServer::Invitation.
  static absl::StatusOr<HandshakeClient> Invited(std::string invitation, int rank, int parent);

  // Advances the handshake. Returns the link to the parent when it is made, and an empty list until
  // then.
  std::vector<Link> Knock();

  // Returns whether this rank needs the network, because it may not reach the parent's Unix socket.
  bool on_other_host() const { return on_other_host_; }
  // Returns whether no connection is left to wait for. Before Knock has returned a link, that means
  // that every address has failed.
  bool exhausted() const { return strangers_.empty(); }
  // Returns the error for a rank that cannot reach its parent.
  absl::Status Unreachable() const;

 private:
  int parent_ = 0;
  std::string greeting_;
  std::string answer_;
  bool on_other_host_ = false;
  std::list<UnverifiedSocket> strangers_;
};

}  // namespace shardkeep
