// ConnectSockets. Rank 0 greets each connection with one secret, and a rank answers with another
// and its number. So a rank that reaches a stranger, as it may at a private address that many hosts
// have, gives nothing away, and a stranger that reaches rank 0 is dropped.
#include "shardkeep/dcp/comm/sockets.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <list>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/planner/text.h"
#include "shardkeep/storage/bytes.h"
#include "shardkeep/storage/random_id.h"

namespace shardkeep {
namespace {

using Payloads = std::vector<std::string>;

constexpr char kInterfaceVariable[] = "SHARDKEEP_SOCKET_IFNAME";
constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;
constexpr int kPollMilliseconds = 20;
constexpr int kSpareDescriptors = 1024;
constexpr int kKeepAliveSeconds = 60;

// The bytes of a sockaddr.
using Address = std::string;

template <typename T>
Address AddressOf(const T& address) {
  return {reinterpret_cast<const char*>(&address), sizeof address};
}

sockaddr_storage Stored(const Address& address) {
  sockaddr_storage stored{};
  address.copy(reinterpret_cast<char*>(&stored), sizeof stored);
  return stored;
}

// The same for processes that share Unix sockets, or empty if that is not known.
std::string HostIdentity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code error;
  const std::string network = std::filesystem::read_symlink("/proc/self/ns/net", error);
  return boot.empty() || error ? "" : boot + network;
}

// Each with port 0.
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
  return absl::InvalidArgumentError(absl::StrCat("rank 0 has no network interface ",
                                                 Quoted(interface), ". Set ", kInterfaceVariable));
}

// Rank 0 needs a descriptor for each rank, and the usual limit is 1,024.
void MakeRoomForDescriptors(int ranks) {
  rlimit limit{};
  const rlim_t wanted = ranks + kSpareDescriptors;
  if (ranks < kSpareDescriptors / 8 || ::getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = std::max(limit.rlim_cur, std::min(wanted, limit.rlim_max));
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

// Only speed and long pauses depend on these, and a Unix socket has no use for them.
void Tune(const Socket& socket) {
  const int on = 1;
  ::setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  ::setsockopt(socket.get(), SOL_SOCKET, SO_KEEPALIVE, &on, sizeof on);
  ::setsockopt(socket.get(), IPPROTO_TCP, TCP_KEEPIDLE, &kKeepAliveSeconds, sizeof(int));
}

bool Say(const Socket& socket, const std::string& words) {
  return ::send(socket.get(), words.data(), words.size(), MSG_NOSIGNAL) == std::ssize(words);
}

// A connection whose other end has yet to prove itself.
struct Stranger {
  Socket socket;
  std::string heard;

  // Reads up to `size` bytes in all. Closes the socket if the connection has failed.
  bool HasSaid(size_t size) {
    std::string more(size - heard.size(), '\0');
    const ssize_t count = ::recv(socket.get(), more.data(), more.size(), 0);
    if (count > 0) heard.append(more, 0, count);
    if (count == 0 || (count < 0 && !WouldBlock())) socket = Socket();
    return heard.size() == size;
  }
};

class Rendezvous {
 public:
  explicit Rendezvous(Operation& operation) : operation_(operation), links_(operation.size()) {}

  absl::StatusOr<std::vector<Socket>> Run() {
    const auto invite = [&](const Payloads& hosts) { return Listen(hosts); };
    SK_ASSIGN_OR_RETURN(const std::string invitation, operation_.Round(HostIdentity(), invite));
    SK_ASSIGN_OR_RETURN(const Payloads parts, UnpackStrings(invitation));
    greeting_ = parts.at(0);
    password_ = parts.at(1);
    SK_RETURN_IF_ERROR(operation_.Work(
        [&] { return operation_.rank() == 0 ? Admit() : Join(std::span(parts).subspan(2)); }));
    return std::move(links_);
  }

 private:
  absl::StatusOr<std::string> Listen(const Payloads& hosts) {
    const char* variable = std::getenv(kInterfaceVariable);
    const std::string interface = variable == nullptr ? "" : variable;
    // Binding a Unix socket to nothing gives it a new name that is in no folder.
    std::vector<Address> addresses = {AddressOf(sa_family_t{AF_UNIX})};
    if (!interface.empty() || hosts[0].empty() ||
        std::ranges::count(hosts, hosts[0]) < std::ssize(hosts)) {
      SK_ASSIGN_OR_RETURN(addresses, OwnAddresses(interface));
    }
    MakeRoomForDescriptors(operation_.size());
    Payloads invitation(2);
    for (std::string& secret : invitation) secret = IdText(RandomId()) + IdText(RandomId());
    absl::Status failure;
    for (const Address& address : addresses) {
      sockaddr_storage stored = Stored(address);
      auto* name = reinterpret_cast<sockaddr*>(&stored);
      socklen_t size = sizeof stored;
      Socket listener(::socket(stored.ss_family, SOCK_STREAM | kSocketFlags, 0));
      if (!listener.is_open() || ::bind(listener.get(), name, address.size()) != 0 ||
          ::listen(listener.get(), std::max(operation_.size(), SOMAXCONN)) != 0 ||
          ::getsockname(listener.get(), name, &size) != 0) {
        failure = SocketFailure("listen");
        continue;
      }
      listeners_.push_back(std::move(listener));
      invitation.push_back(AddressOf(stored).substr(0, size));
    }
    if (listeners_.empty()) return failure;
    return PackStrings(invitation);
  }

  // Returns those of the strangers that there is something to read from.
  absl::StatusOr<std::vector<Stranger*>> Sleep() {
    if (operation_.workers().cancelled()) return Cancelled();
    strangers_.remove_if([](const Stranger& stranger) { return !stranger.socket.is_open(); });
    std::vector<pollfd> watched;
    watched.reserve(strangers_.size() + listeners_.size());
    for (const Stranger& stranger : strangers_) watched.push_back({stranger.socket.get(), POLLIN});
    for (const Socket& listener : listeners_) watched.push_back({listener.get(), POLLIN});
    if (::poll(watched.data(), watched.size(), kPollMilliseconds) < 0 && !WouldBlock()) {
      return SocketFailure("watch sockets");
    }
    std::vector<Stranger*> ready;
    auto result = watched.begin();
    for (Stranger& stranger : strangers_) {
      if ((result++)->revents != 0) ready.push_back(&stranger);
    }
    return ready;
  }

  // A rank that cannot get through says so, which cancels this.
  absl::Status Admit() {
    for (int missing = operation_.size() - 1; missing > 0;) {
      SK_ASSIGN_OR_RETURN(const std::vector<Stranger*> ready, Sleep());
      for (Stranger* stranger : ready) {
        if (!stranger->HasSaid(password_.size() + sizeof(uint64_t))) continue;
        Socket socket = std::move(stranger->socket);
        const uint64_t rank = Fixed64(stranger->heard.substr(password_.size()));
        if (!stranger->heard.starts_with(password_) || rank == 0 || rank >= links_.size()) continue;
        if (!links_[rank].is_open()) --missing;
        links_[rank] = std::move(socket);
      }
      for (const Socket& listener : listeners_) SK_RETURN_IF_ERROR(Greet(listener));
    }
    return absl::OkStatus();
  }

  absl::Status Greet(const Socket& listener) {
    while (true) {
      Socket socket(::accept4(listener.get(), nullptr, nullptr, kSocketFlags));
      if (!socket.is_open()) {
        return WouldBlock() || errno == ECONNABORTED ? absl::OkStatus() : SocketFailure("accept");
      }
      Tune(socket);
      if (Say(socket, greeting_)) strangers_.push_back({std::move(socket)});
    }
  }

  // Tries all addresses at once, since some may lead nowhere.
  absl::Status Join(std::span<const Address> addresses) {
    for (const Address& address : addresses) {
      const sockaddr_storage stored = Stored(address);
      Socket socket(::socket(stored.ss_family, SOCK_STREAM | kSocketFlags, 0));
      if (!socket.is_open() && errno != EAFNOSUPPORT) return SocketFailure("make a socket");
      if (::connect(socket.get(), reinterpret_cast<const sockaddr*>(&stored), address.size()) ==
              0 ||
          errno == EINPROGRESS) {
        strangers_.push_back({std::move(socket)});
      }
    }
    std::string answer = password_;
    AppendFixed64(operation_.rank(), answer);
    const auto start = Channel::Clock::now();
    const auto waited = [&] {
      return std::chrono::duration_cast<std::chrono::milliseconds>(Channel::Clock::now() - start);
    };
    while (!strangers_.empty() && waited() < operation_.options().deadlines.silent) {
      SK_ASSIGN_OR_RETURN(const std::vector<Stranger*> ready, Sleep());
      for (Stranger* stranger : ready) {
        if (!stranger->HasSaid(greeting_.size())) continue;
        Socket socket = std::move(stranger->socket);
        Tune(socket);
        if (stranger->heard != greeting_ || !Say(socket, answer)) continue;
        links_[0] = std::move(socket);
        return absl::OkStatus();
      }
    }
    return absl::UnavailableError(absl::StrCat(
        "background saves need a connection to rank 0, and none of its addresses can be reached. ",
        "Set ", kInterfaceVariable, " to an interface that all ranks can reach, or use Save"));
  }

  Operation& operation_;
  std::string greeting_;
  std::string password_;
  std::vector<Socket> listeners_;
  std::list<Stranger> strangers_;
  std::vector<Socket> links_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Communicator>> ConnectSockets(Operation& operation) {
  if (operation.size() == 1) return Communicator::Single();
  SK_ASSIGN_OR_RETURN(std::vector<Socket> links, Rendezvous(operation).Run());
  SK_ASSIGN_OR_RETURN(auto ranks, SocketCommunicator(operation.rank(), std::move(links)));
  SK_RETURN_IF_ERROR(operation.Barrier());
  return ranks;
}

}  // namespace shardkeep
