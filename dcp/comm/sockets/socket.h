// An owned file descriptor, and helpers for the errors of socket calls. The handshake and the
// socket communicator in this folder use them.
#pragma once

#include <unistd.h>

#include <cerrno>
#include <string>
#include <system_error>
#include <utility>

#include "absl/status/status.h"

namespace shardkeep {

// Owns the descriptor of a socket or an epoll instance, and closes it when destroyed.
class Socket {
 public:
  Socket() = default;
  explicit Socket(int number) : number_(number) {}
  Socket(Socket&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Socket& operator=(Socket&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Socket() {
    if (is_open()) ::close(number_);
  }

  bool is_open() const { return number_ >= 0; }
  int get() const { return number_; }

 private:
  int number_ = -1;
};

// A connection to the rank `peer`, whose handshake is complete.
struct Link {
  int peer = 0;
  Socket socket;
};

// Returns an Unavailable error for the system call that has just set errno. `action` is a verb,
// such as "listen".
inline absl::Status SocketFailure(const char* action) {
  const std::string cause = std::generic_category().message(errno);
  return absl::UnavailableError(std::string("cannot ") + action + " between the ranks: " + cause);
}

// Returns whether the system call that has just failed only needs to be tried again later.
inline bool WouldBlock() { return errno == EAGAIN || errno == EINTR; }

}  // namespace shardkeep
