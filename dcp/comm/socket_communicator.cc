// SocketCommunicator. A message is its length in 8 bytes, and then its bytes.
#include <sys/epoll.h>
#include <sys/socket.h>

#include <array>
#include <deque>

#include "absl/strings/str_cat.h"
#include "shardkeep/dcp/comm/sockets.h"
#include "shardkeep/storage/bytes.h"

namespace shardkeep {
namespace {

constexpr size_t kHeaderSize = sizeof(uint64_t);

class SocketRanks final : public Communicator {
 public:
  SocketRanks(int rank, std::vector<Socket> sockets)
      : Communicator(rank, static_cast<int>(sockets.size())), links_(sockets.size()) {
    for (size_t peer = 0; peer < sockets.size(); ++peer) {
      links_[peer].socket = std::move(sockets[peer]);
    }
  }

  absl::Status Open() {
    events_ = Socket(::epoll_create1(EPOLL_CLOEXEC));
    if (!events_.is_open()) return SocketFailure("watch sockets");
    for (int peer = 0; peer < size(); ++peer) {
      if (links_[peer].socket.is_open()) SK_RETURN_IF_ERROR(Watch(peer, EPOLL_CTL_ADD, EPOLLIN));
    }
    return absl::OkStatus();
  }

  absl::Status Send(int to, std::shared_ptr<const std::string> bytes) override {
    if (rank() != 0 && to != 0) return absl::UnimplementedError("sockets lead only to rank 0");
    Link& link = links_[to];
    if (!link.socket.is_open()) return absl::OkStatus();
    link.outgoing.push_back(std::move(bytes));
    ++unsent_;
    return Push(to);
  }

  absl::StatusOr<std::optional<Message>> Poll() override {
    if (arrived_.empty()) {
      std::array<epoll_event, 256> ready{};
      const int count = ::epoll_wait(events_.get(), ready.data(), ready.size(), 0);
      if (count < 0 && errno != EINTR) return SocketFailure("watch sockets");
      for (const epoll_event& event : std::span(ready).first(std::max(count, 0))) {
        SK_RETURN_IF_ERROR(Push(static_cast<int>(event.data.u32)));
        Pull(static_cast<int>(event.data.u32));
      }
    }
    // What a rank said before it went still counts.
    if (arrived_.empty() && !lost_.ok()) return lost_;
    if (arrived_.empty()) return std::nullopt;
    Message message = std::move(arrived_.front());
    arrived_.pop_front();
    return message;
  }

  bool AllSent() const override { return unsent_ == 0; }

  void Wait(std::chrono::microseconds longest) override {
    if (!arrived_.empty()) return;
    epoll_event event{};
    ::epoll_wait(events_.get(), &event, 1,
                 static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(longest).count()));
  }

  Transport* transport() override { return nullptr; }

 private:
  struct Link {
    Socket socket;
    std::deque<std::shared_ptr<const std::string>> outgoing;
    // How much has left of the first message, with its header.
    size_t sent = 0;
    bool watching_room = false;
    std::string incoming;
  };

  absl::Status Watch(int peer, int change, uint32_t events) {
    epoll_event event{.events = events, .data = {.u32 = static_cast<uint32_t>(peer)}};
    if (::epoll_ctl(events_.get(), change, links_[peer].socket.get(), &event) != 0) {
      return SocketFailure("watch a socket");
    }
    return absl::OkStatus();
  }

  void DropOutgoing(Link& link) {
    unsent_ -= std::ssize(link.outgoing);
    link.outgoing.clear();
    link.sent = 0;
  }

  absl::Status Push(int peer) {
    Link& link = links_[peer];
    while (!link.outgoing.empty()) {
      const std::string& body = *link.outgoing.front();
      uint64_t length = body.size();
      const size_t of_header = std::min(link.sent, kHeaderSize);
      const size_t of_body = link.sent - of_header;
      std::array<iovec, 2> parts = {
          iovec{reinterpret_cast<char*>(&length) + of_header, kHeaderSize - of_header},
          iovec{const_cast<char*>(body.data()) + of_body, body.size() - of_body}};
      const msghdr message{.msg_iov = parts.data(), .msg_iovlen = parts.size()};
      const ssize_t count = ::sendmsg(link.socket.get(), &message, MSG_NOSIGNAL);
      if (count < 0) {
        // Pull reports a lost rank, once it has read that rank's last words.
        if (!WouldBlock()) DropOutgoing(link);
        break;
      }
      link.sent += count;
      if (link.sent < kHeaderSize + body.size()) continue;
      link.outgoing.pop_front();
      link.sent = 0;
      --unsent_;
    }
    const bool full = !link.outgoing.empty();
    if (std::exchange(link.watching_room, full) == full) return absl::OkStatus();
    return Watch(peer, EPOLL_CTL_MOD, full ? EPOLLIN | EPOLLOUT : EPOLLIN);
  }

  void Pull(int peer) {
    Link& link = links_[peer];
    ssize_t count = 0;
    while ((count = ::recv(link.socket.get(), chunk_.data(), chunk_.size(), 0)) > 0) {
      link.incoming.append(chunk_.data(), count);
    }
    const bool closed = count == 0 || !WouldBlock();
    std::string_view rest = link.incoming;
    while (rest.size() >= kHeaderSize && rest.size() - kHeaderSize >= Fixed64(rest)) {
      arrived_.push_back({peer, std::string(rest.substr(kHeaderSize, Fixed64(rest)))});
      rest.remove_prefix(kHeaderSize + Fixed64(rest));
    }
    if (rest.size() < link.incoming.size()) link.incoming = std::string(rest);
    if (!closed) return;
    // A forked child may have the descriptor too, so closing it would not end the watch.
    Watch(peer, EPOLL_CTL_DEL, 0).IgnoreError();
    DropOutgoing(link);
    link = Link();
    lost_.Update(absl::DeadlineExceededError(
        absl::StrCat("the connection to rank ", peer, " is lost: it has died or exited")));
  }

  Socket events_;
  std::vector<Link> links_;
  int64_t unsent_ = 0;
  std::deque<Message> arrived_;
  std::array<char, 64 << 10> chunk_{};
  absl::Status lost_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Communicator>> SocketCommunicator(int rank,
                                                                 std::vector<Socket> links) {
  auto ranks = std::make_shared<SocketRanks>(rank, std::move(links));
  SK_RETURN_IF_ERROR(ranks->Open());
  return ranks;
}

}  // namespace shardkeep
