// The open files of the POSIX store, and wrappers for its system calls. posix_store.cc is the
// caller, and mapped_file.cc and storage/foreign/decompression_cache.cc borrow the wrappers.
#pragma once

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <ctime>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "shardkeep/storage/posix_store.h"

namespace shardkeep::posix {

// Returns the error "cannot `action` 'path': cause", under the status code that suits the errno
// `error`.
absl::Status Failure(int error, const char* action, const std::string& path);

// The value of FUSE_SUPER_MAGIC, which older kernel headers lack.
inline constexpr int64_t kFuseMagic = 0x65735546;

inline int64_t Nanoseconds(const timespec& time) {
  return std::min<int64_t>(time.tv_sec, 9'000'000'000) * 1'000'000'000 + time.tv_nsec;
}

// Runs `body`, which makes the system call `name`, and repeats it if a signal interrupts it. Asks
// `options.intercept` first. Returns the call's result, or minus the errno.
template <typename Body>
int64_t Call(const PosixOptions& options, std::string_view name, const std::string& path,
             Body body) {
  while (true) {
    int error = options.intercept ? options.intercept(name, path) : 0;
    if (error == 0) {
      const int64_t result = body();
      if (result >= 0) return result;
      error = errno;
    }
    if (error != EINTR) return -error;
  }
}

// Owns a file descriptor. Holds minus the errno instead if opening failed.
class Descriptor {
 public:
  Descriptor() = default;
  Descriptor(const PosixOptions& options, const std::string& path, int flags);
  Descriptor(Descriptor&& other) noexcept : number_(other.Release()) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  bool is_open() const { return number_ >= 0; }
  int get() const { return number_; }
  int Release() { return std::exchange(number_, -EBADF); }

 private:
  int number_ = -EBADF;
};

using SharedOptions = std::shared_ptr<const PosixOptions>;

absl::StatusOr<std::unique_ptr<ReadFile>> OpenForReading(const SharedOptions& options,
                                                         const std::string& path);

// Opens a file that exists and is empty, such as a ticket.
absl::StatusOr<std::unique_ptr<WriteFile>> OpenForWriting(const SharedOptions& options,
                                                          const std::string& path);

// Creates a file, and reserves `size` bytes for it. The folder must exist, and the file must not.
// Leaves no file behind if it fails.
absl::StatusOr<std::unique_ptr<WriteFile>> CreateForWriting(const SharedOptions& options,
                                                            const std::string& path, int64_t size);

}  // namespace shardkeep::posix
