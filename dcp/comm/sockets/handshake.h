// How a rank's socket finds rank 0's. Nothing here blocks.
//
// Rank 0 greets each connection with one secret, and a rank answers with another and its number. So
// a rank that reaches a stranger, as it may at a private address that many hosts have, gives
// nothing away, and a stranger that reaches rank 0 is dropped.
#pragma once

#include <list>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/comm/sockets/socket.h"

namespace shardkeep {

// The same for processes that share Unix sockets, or empty if that is not known.
std::string HostIdentity();

// A connection whose other end has yet to prove itself.
struct Stranger {
  Socket socket;
  std::string heard;

  // Reads up to `size` bytes in all. Closes the socket if the connection has failed.
  bool HasSaid(size_t size);
};

// Rank 0's side.
class Reception {
 public:
  explicit Reception(int size);

  // Listens on a Unix socket, and if there are `other_hosts` on the network interfaces too. If
  // $SHARDKEEP_SOCKET_IFNAME names an interface, it listens there alone. May be called again.
  absl::Status Listen(bool other_hosts);
  std::string Invitation() const;

  // The ranks that have got through since the last call.
  absl::StatusOr<std::vector<Link>> Admit();

 private:
  absl::Status ListenAt(const std::vector<std::string>& addresses);

  std::vector<bool> admitted_;
  std::string greeting_;
  std::string password_;
  std::vector<std::string> addresses_;
  bool on_network_ = false;
  std::vector<Socket> listeners_;
  std::list<Stranger> strangers_;
};

// Another rank's side. It tries all addresses at once, since some may lead nowhere.
class Guest {
 public:
  static absl::StatusOr<Guest> Invited(std::string encoded_invitation, int rank);

  // The link to rank 0 once it is made, and nothing until then.
  std::vector<Link> Knock();

  bool on_other_host() const { return on_other_host_; }
  // Whether every address has failed.
  bool exhausted() const { return strangers_.empty(); }
  static absl::Status Unreachable();

 private:
  std::string greeting_;
  std::string answer_;
  bool on_other_host_ = false;
  std::list<Stranger> strangers_;
};

}  // namespace shardkeep
