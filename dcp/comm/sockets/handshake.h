// The handshake by which each rank connects a socket to rank 0. ConnectSockets and
// RendezvousCommunicator drive it by polling; nothing here blocks.
//
// Rank 0 makes an invitation, which holds its addresses and two secrets, and the caller takes it to
// the other ranks. Rank 0 greets each connection with the first secret, and a rank answers with the
// second and its rank number. So a rank that reaches an unrelated process, as it may at a private
// address that many hosts have, gives nothing away, and an unrelated process that reaches rank 0 is
// dropped.
#pragma once

#include <list>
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

// Rank 0's side of the handshake, which listens and admits each other rank once.
class HandshakeServer {
 public:
  // `size` is the number of ranks in the job.
  explicit HandshakeServer(int size);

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

  std::vector<bool> admitted_;
  std::string greeting_;
  std::string password_;
  std::vector<std::string> addresses_;
  bool on_network_ = false;
  std::vector<Socket> listeners_;
  std::list<UnverifiedSocket> strangers_;
};

// The handshake's side on a rank other than 0. A HandshakeClient tries all of rank 0's addresses at
// once, since some may lead nowhere.
class HandshakeClient {
 public:
  // Starts to connect, as rank `rank`, to the addresses in the result of
  // HandshakeServer::Invitation.
  static absl::StatusOr<HandshakeClient> Invited(std::string invitation, int rank);

  // Advances the handshake. Returns the link to rank 0 when it is made, and an empty list until
  // then.
  std::vector<Link> Knock();

  // Returns whether this rank needs the network, because it may not reach rank 0's Unix socket.
  bool on_other_host() const { return on_other_host_; }
  // Returns whether no connection is left to wait for. Before Knock has returned a link, that means
  // that every address has failed.
  bool exhausted() const { return strangers_.empty(); }
  // Returns the error for a rank that cannot reach rank 0.
  static absl::Status Unreachable();

 private:
  std::string greeting_;
  std::string answer_;
  bool on_other_host_ = false;
  std::list<UnverifiedSocket> strangers_;
};

}  // namespace shardkeep
