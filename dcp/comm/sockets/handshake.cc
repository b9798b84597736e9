#include "shardkeep/dcp/comm/sockets/handshake.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <span>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/base/bytes.h"
#include "shardkeep/base/random_id.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/dcp/comm/payload.h"

namespace shardkeep {
namespace {

constexpr char kInterfaceVariable[] = "SHARDKEEP_SOCKET_IFNAME";
constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;
constexpr int kKeepAliveSeconds = 60;

// The bytes of a sockaddr.
using Address = std::string;

template <typename T>
Address AddressOf(const T& address) {
  return {reinterpret_cast<const char*>(&address), sizeof address};
}

sockaddr_storage ToSockaddr(const Address& address) {
  sockaddr_storage stored{};
  address.copy(reinterpret_cast<char*>(&stored), sizeof stored);
  return stored;
}

// Returns this host's addresses on `interface`, or on all interfaces if it is empty, each with port
// 0. Loopback addresses are returned only if there are no others.
absl::StatusOr<std::vector<Address>> OwnAddresses(const std::string& interface) {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) return SocketFailure("list the network interfaces");
  const absl::Cleanup free = [&] { ::freeifaddrs(first); };
  std::vector<Address> addresses;
  std::vector<Address> loopback;
  for (const ifaddrs* next = first; next != nullptr; next = next->ifa_next) {
    if (next->ifa_addr == nullptr || (next->ifa_flags & IFF_UP) == 0 ||
        (!interface.empty() && interface != next->ifa_name)) {
      continue;
    }
    std::vector<Address>& list = (next->ifa_flags & IFF_LOOPBACK) != 0 ? loopback : addresses;
    const auto* six = reinterpret_cast<const sockaddr_in6*>(next->ifa_addr);
    if (next->ifa_addr->sa_family == AF_INET) {
      list.push_back(AddressOf(*reinterpret_cast<const sockaddr_in*>(next->ifa_addr)));
    } else if (next->ifa_addr->sa_family == AF_INET6 && !IN6_IS_ADDR_LINKLOCAL(&six->sin6_addr)) {
      list.push_back(AddressOf(*six));
    }
  }
  if (!addresses.empty() || !loopback.empty()) return addresses.empty() ? loopback : addresses;
  return absl::InvalidArgumentError(absl::StrCat("its host has no network interface ",
                                                 Quoted(interface), ". Set ", kInterfaceVariable));
}

// Makes TCP send at once and keep an idle connection alive. Errors are ignored: only speed and long
// pauses depend on these options, and a Unix socket has no use for them.
void Tune(const Socket& socket) {
  const int on = 1;
  ::setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  ::setsockopt(socket.get(), SOL_SOCKET, SO_KEEPALIVE, &on, sizeof on);
  ::setsockopt(socket.get(), IPPROTO_TCP, TCP_KEEPIDLE, &kKeepAliveSeconds, sizeof(int));
}

bool Say(const Socket& socket, const std::string& words) {
  return ::send(socket.get(), words.data(), words.size(), MSG_NOSIGNAL) == std::ssize(words);
}

std::string NewSecret() { return IdText(RandomId()) + IdText(RandomId()); }

void DropClosed(std::list<UnverifiedSocket>& strangers) {
  strangers.remove_if([](const UnverifiedSocket& stranger) { return !stranger.socket.is_open(); });
}

// The positions in an invitation, which is a list of strings that ends in the parent's addresses.
// Every release must read every other's invitation, so these positions never change.
enum InvitationPart : uint8_t { kGreeting, kPassword, kHost, kAddresses };

}  // namespace

std::string HostIdentity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code error;
  const std::string network = std::filesystem::read_symlink("/proc/self/ns/net", error);
  return boot.empty() || error ? "" : boot + network;
}

bool UnverifiedSocket::HasSaid(size_t size) {
  std::string more(size - heard.size(), '\0');
  const ssize_t count = ::recv(socket.get(), more.data(), more.size(), 0);
  if (count > 0) heard.append(more, 0, count);
  if (count == 0 || (count < 0 && !WouldBlock())) socket = Socket();
  return heard.size() == size;
}

HandshakeServer::HandshakeServer(const std::vector<int>& children)
    : awaited_(children.begin(), children.end()), greeting_(NewSecret()), password_(NewSecret()) {}

absl::Status HandshakeServer::Listen(bool other_hosts) {
  const char* variable = std::getenv(kInterfaceVariable);
  const std::string interface = variable == nullptr ? "" : variable;
  // Binding a Unix socket to an empty address gives it a unique abstract name, which is no file.
  if (listeners_.empty() && interface.empty()) {
    SK_RETURN_IF_ERROR(ListenAt({AddressOf(sa_family_t{AF_UNIX})}));
  }
  if (on_network_ || (interface.empty() && !other_hosts)) return absl::OkStatus();
  SK_ASSIGN_OR_RETURN(const std::vector<Address> addresses, OwnAddresses(interface));
  SK_RETURN_IF_ERROR(ListenAt(addresses));
  on_network_ = true;
  return absl::OkStatus();
}

// Listens at each of `addresses`, and fails only if none of them works.
absl::Status HandshakeServer::ListenAt(const std::vector<Address>& addresses) {
  const size_t before = listeners_.size();
  absl::Status failure;
  for (const Address& address : addresses) {
    sockaddr_storage stored = ToSockaddr(address);
    auto* name = reinterpret_cast<sockaddr*>(&stored);
    socklen_t size = sizeof stored;
    Socket listener(::socket(stored.ss_family, SOCK_STREAM | kSocketFlags, 0));
    if (!listener.is_open() || ::bind(listener.get(), name, address.size()) != 0 ||
        ::listen(listener.get(), SOMAXCONN) != 0 ||
        ::getsockname(listener.get(), name, &size) != 0) {
      failure = SocketFailure("listen");
      continue;
    }
    listeners_.push_back(std::move(listener));
    addresses_.push_back(AddressOf(stored).substr(0, size));
  }
  return listeners_.size() > before ? absl::OkStatus() : failure;
}

std::string HandshakeServer::Invitation() const {
  std::vector<std::string> parts = {greeting_, password_, HostIdentity()};
  parts.insert(parts.end(), addresses_.begin(), addresses_.end());
  return EncodePayload(parts);
}

absl::StatusOr<std::vector<Link>> HandshakeServer::Admit() {
  for (const Socket& listener : listeners_) {
    while (true) {
      Socket socket(::accept4(listener.get(), nullptr, nullptr, kSocketFlags));
      if (!socket.is_open()) break;
      Tune(socket);
      if (Say(socket, greeting_)) strangers_.push_back({std::move(socket)});
    }
    if (!WouldBlock() && errno != ECONNABORTED) return SocketFailure("accept");
  }
  std::vector<Link> links;
  for (UnverifiedSocket& stranger : strangers_) {
    if (!stranger.HasSaid(password_.size() + sizeof(uint64_t))) continue;
    Socket socket = std::move(stranger.socket);
    const uint64_t rank = Fixed64(stranger.heard.substr(password_.size()));
    if (!stranger.heard.starts_with(password_) || awaited_.erase(rank) == 0) continue;
    links.push_back({static_cast<int>(rank), std::move(socket)});
  }
  DropClosed(strangers_);
  return links;
}

absl::StatusOr<HandshakeClient> HandshakeClient::Invited(std::string invitation, int rank,
                                                         int parent) {
  std::vector<std::string> parts;
  SK_RETURN_IF_ERROR(DecodePayload(invitation, parts));
  HandshakeClient client;
  client.parent_ = parent;
  client.greeting_ = parts.at(kGreeting);
  client.answer_ = parts.at(kPassword);
  AppendFixed64(rank, client.answer_);
  client.on_other_host_ = parts.at(kHost).empty() || parts[kHost] != HostIdentity();
  for (const Address& address : std::span(parts).subspan(kAddresses)) {
    const sockaddr_storage stored = ToSockaddr(address);
    if (stored.ss_family == AF_UNIX && client.on_other_host_) continue;
    Socket socket(::socket(stored.ss_family, SOCK_STREAM | kSocketFlags, 0));
    if (!socket.is_open() && errno != EAFNOSUPPORT) return SocketFailure("make a socket");
    if (::connect(socket.get(), reinterpret_cast<const sockaddr*>(&stored), address.size()) == 0 ||
        errno == EINPROGRESS) {
      client.strangers_.push_back({std::move(socket)});
    }
  }
  return client;
}

std::vector<Link> HandshakeClient::Knock() {
  std::vector<Link> links;
  for (UnverifiedSocket& stranger : strangers_) {
    if (!links.empty() || !stranger.HasSaid(greeting_.size())) continue;
    Socket socket = std::move(stranger.socket);
    Tune(socket);
    if (stranger.heard == greeting_ && Say(socket, answer_))
      links.push_back({parent_, std::move(socket)});
  }
  DropClosed(strangers_);
  return links;
}

absl::Status HandshakeClient::Unreachable() const {
  return absl::UnavailableError(
      absl::StrCat("none of rank ", parent_, "'s addresses can be reached. Set ",
                   kInterfaceVariable, " to an interface that all ranks can reach"));
}

}  // namespace shardkeep
