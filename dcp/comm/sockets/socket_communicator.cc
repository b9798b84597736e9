// Implements SocketCommunicator of sockets.h, for ConnectSockets and RendezvousCommunicator. On a
// socket, each message is a Header followed by the message's bytes.
#include <sys/epoll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <deque>
#include <map>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/bytes.h"
#include "shardkeep/base/status.h"
#include "shardkeep/dcp/comm/sockets/sockets.h"

namespace shardkeep {
namespace {

struct Header {
  // The number of bytes that follow the header.
  uint64_t length = 0;
  // The rank that first sent the message, and the rank that it is for. Both are 0 in a message
  // between neighbours.
  uint32_t from = 0;
  uint32_t to = 0;
};
constexpr size_t kHeaderSize = sizeof(Header);
// No event announces a link, so a rank that lacks one looks again after this time, or after an
// eighth of its wait so far. Otherwise thousands of waiting ranks would swamp the launcher's store.
constexpr std::chrono::microseconds kLinkingInterval(10'000);

class SocketRanks final : public Communicator {
 public:
  SocketRanks(int rank, int size, Linker linker, std::unique_ptr<Transport> transport,
              std::unique_ptr<Transport> background)
      : Communicator(rank, size),
        linker_(std::move(linker)),
        transport_(std::move(transport)),
        background_(std::move(background)),
        tree_(rank, size) {
    for (const int peer : tree_.Neighbours()) lines_[peer];
    unlinked_ = lines_.size();
  }

  absl::Status Open() {
    events_ = Socket(::epoll_create1(EPOLL_CLOEXEC));
    return events_.is_open() ? absl::OkStatus() : SocketFailure("watch sockets");
  }

  absl::Status Send(int to, std::shared_ptr<const std::string> bytes) override {
    Header header{bytes->size()};
    if (!lines_.contains(to))
      header = {header.length, static_cast<uint32_t>(rank()), static_cast<uint32_t>(to)};
    return Enqueue(to, header, std::move(bytes));
  }

  absl::StatusOr<std::optional<Message>> Poll() override {
    if (arrived_.empty()) {
      SK_RETURN_IF_ERROR(Extend());
      std::array<epoll_event, 256> ready{};
      const int count = ::epoll_wait(events_.get(), ready.data(), ready.size(), 0);
      if (count < 0 && errno != EINTR) return SocketFailure("watch sockets");
      for (const epoll_event& event : std::span(ready).first(std::max(count, 0))) {
        SK_RETURN_IF_ERROR(Push(static_cast<int>(event.data.u32)));
        SK_RETURN_IF_ERROR(Pull(static_cast<int>(event.data.u32)));
      }
    }
    // A lost connection is reported last: the messages that arrived before the loss still count,
    // and the other ranks still get their last answer.
    const auto is_full = [](const auto& item) { return item.second.watching_room; };
    if (arrived_.empty() && !lost_.ok() && std::ranges::none_of(lines_, is_full)) {
      return lost_;
    }
    if (arrived_.empty()) return std::nullopt;
    Message message = std::move(arrived_.front());
    arrived_.pop_front();
    return message;
  }

  bool AllSent() const override { return unsent_ == 0; }

  void Wait(std::chrono::microseconds longest) override {
    if (!arrived_.empty()) return;
    if (unlinked_ > 0) {
      const auto now = std::chrono::steady_clock::now();
      if (!linking_since_) linking_since_ = now;
      const auto waited = std::chrono::ceil<std::chrono::microseconds>(now - *linking_since_);
      longest = std::min(longest, std::max(kLinkingInterval, waited / 8));
    }
    epoll_event event{};
    ::epoll_wait(events_.get(), &event, 1,
                 static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(longest).count()));
  }

  Transport* transport() override { return transport_.get(); }
  absl::StatusOr<Transport*> background_transport() override {
    return background_ != nullptr ? background_.get() : Communicator::background_transport();
  }

 private:
  struct Outgoing {
    Header header;
    std::shared_ptr<const std::string> body;
  };
  // The connection to one peer, with its unsent messages and partly received bytes.
  struct Line {
    Socket socket;
    bool lost = false;
    std::deque<Outgoing> outgoing;
    // How many bytes of the first outgoing message have been sent, counting its header.
    size_t sent = 0;
    // Whether the socket is full, so that epoll watches for room to write.
    bool watching_room = false;
    std::string incoming;
  };

  absl::Status Watch(int peer, int change, uint32_t events) {
    epoll_event event{.events = events, .data = {.u32 = static_cast<uint32_t>(peer)}};
    if (::epoll_ctl(events_.get(), change, lines_[peer].socket.get(), &event) != 0) {
      return SocketFailure("watch a socket");
    }
    return absl::OkStatus();
  }

  // Takes over the links that the linker has made since the last call.
  absl::Status Extend() {
    if (unlinked_ == 0) return absl::OkStatus();
    SK_ASSIGN_OR_RETURN(std::vector<Link> made, linker_());
    for (auto& [peer, socket] : made) {
      lines_[peer].socket = std::move(socket);
      if (--unlinked_ == 0) linker_ = nullptr;
      SK_RETURN_IF_ERROR(Watch(peer, EPOLL_CTL_ADD, EPOLLIN));
      SK_RETURN_IF_ERROR(Push(peer));
    }
    return absl::OkStatus();
  }

  // Queues a message on the line that leads to rank `to`.
  absl::Status Enqueue(int to, const Header& header, std::shared_ptr<const std::string> bytes) {
    if (to < 0 || to >= size()) return absl::InternalError("a message is for no rank");
    const int peer = tree_.Towards(to);
    Line& line = lines_[peer];
    if (line.lost) return absl::OkStatus();
    line.outgoing.push_back({header, std::move(bytes)});
    ++unsent_;
    return line.socket.is_open() ? Push(peer) : absl::OkStatus();
  }

  void DropOutgoing(Line& line) {
    unsent_ -= std::ssize(line.outgoing);
    line.outgoing.clear();
    line.sent = 0;
  }

  // Sends as much of the peer's outgoing messages as the socket takes without blocking.
  absl::Status Push(int peer) {
    Line& line = lines_[peer];
    while (!line.outgoing.empty()) {
      Header& header = line.outgoing.front().header;
      const std::string& body = *line.outgoing.front().body;
      const size_t of_header = std::min(line.sent, kHeaderSize);
      const size_t of_body = line.sent - of_header;
      std::array<iovec, 2> parts = {
          iovec{reinterpret_cast<char*>(&header) + of_header, kHeaderSize - of_header},
          iovec{const_cast<char*>(body.data()) + of_body, body.size() - of_body}};
      const msghdr message{.msg_iov = parts.data(), .msg_iovlen = parts.size()};
      const ssize_t count = ::sendmsg(line.socket.get(), &message, MSG_NOSIGNAL);
      if (count < 0) {
        // Pull reports a lost rank, once it has read that rank's last messages.
        if (!WouldBlock()) DropOutgoing(line);
        break;
      }
      line.sent += count;
      if (line.sent < kHeaderSize + body.size()) continue;
      line.outgoing.pop_front();
      line.sent = 0;
      --unsent_;
    }
    const bool full = !line.outgoing.empty();
    if (std::exchange(line.watching_room, full) == full) return absl::OkStatus();
    return Watch(peer, EPOLL_CTL_MOD, full ? EPOLLIN | EPOLLOUT : EPOLLIN);
  }

  // Reads what has arrived from `peer`. Queues each whole message for Poll, or forwards it if it is
  // for another rank.
  absl::Status Pull(int peer) {
    Line& line = lines_[peer];
    ssize_t count = 0;
    while ((count = ::recv(line.socket.get(), chunk_.data(), chunk_.size(), 0)) > 0) {
      line.incoming.append(chunk_.data(), count);
    }
    const bool closed = count == 0 || !WouldBlock();
    std::string_view rest = line.incoming;
    while (rest.size() >= kHeaderSize && rest.size() - kHeaderSize >= Fixed64(rest)) {
      Header header;
      rest.copy(reinterpret_cast<char*>(&header), kHeaderSize);
      std::string body(rest.substr(kHeaderSize, header.length));
      const auto to = static_cast<int>(header.to);
      if (header.from == header.to) {
        arrived_.push_back({peer, std::move(body)});
      } else if (to == rank()) {
        arrived_.push_back({static_cast<int>(header.from), std::move(body)});
      } else {
        SK_RETURN_IF_ERROR(Enqueue(to, header, std::make_shared<std::string>(std::move(body))));
      }
      rest.remove_prefix(kHeaderSize + Fixed64(rest));
    }
    if (rest.size() < line.incoming.size()) line.incoming = std::string(rest);
    if (!closed) return absl::OkStatus();
    // A forked child may have the descriptor too, so closing it would not end the watch.
    Watch(peer, EPOLL_CTL_DEL, 0).IgnoreError();
    DropOutgoing(line);
    line = Line{.lost = true};
    lost_.Update(absl::DeadlineExceededError(
        absl::StrCat("the connection to rank ", peer, " is lost: it has died or exited")));
    return absl::OkStatus();
  }

  Linker linker_;
  std::unique_ptr<Transport> transport_;
  std::unique_ptr<Transport> background_;
  // The epoll instance that watches all lines.
  Socket events_;
  RankTree tree_;
  // The connection to each neighbour, by its rank.
  std::map<int, Line> lines_;
  // How many links the linker has yet to make.
  size_t unlinked_ = 0;
  std::optional<std::chrono::steady_clock::time_point> linking_since_;
  int64_t unsent_ = 0;
  std::deque<Message> arrived_;
  std::array<char, 64 << 10> chunk_{};
  // The error for the first connection that was lost, or OK.
  absl::Status lost_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Communicator>> SocketCommunicator(
    int rank, int size, Linker linker, std::unique_ptr<Transport> transport,
    std::unique_ptr<Transport> background) {
  auto ranks = std::make_shared<SocketRanks>(rank, size, std::move(linker), std::move(transport),
                                             std::move(background));
  SK_RETURN_IF_ERROR(ranks->Open());
  return ranks;
}

}  // namespace shardkeep
