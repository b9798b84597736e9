// A descriptor of the kind that a socket has.
#pragma once

#include <unistd.h>

#include <cerrno>
#include <string>
#include <system_error>
#include <utility>

#include "absl/status/status.h"

namespace shardkeep {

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

// A connection to a rank.
struct Link {
  int peer = 0;
  Socket socket;
};

// For the call that has just failed.
inline absl::Status SocketFailure(const char* action) {
  const std::string cause = std::generic_category().message(errno);
  return absl::UnavailableError(std::string("cannot ") + action + " between the ranks: " + cause);
}

inline bool WouldBlock() { return errno == EAGAIN || errno == EINTR; }

}  // namespace shardkeep
