// System calls, and the open files of the POSIX store.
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

// "cannot `action` 'path': cause", under the code that suits the errno.
absl::Status Failure(int error, const char* action, const std::string& path);

// Older kernel headers lack FUSE_SUPER_MAGIC.
inline constexpr int64_t kFuseMagic = 0x65735546;

inline int64_t Nanoseconds(const timespec& time) {
  return std::min<int64_t>(time.tv_sec, 9'000'000'000) * 1'000'000'000 + time.tv_nsec;
}

// Makes a system call, again if a signal interrupts it. Returns its result, or minus the errno.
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

// For a file that exists, and is empty.
absl::StatusOr<std::unique_ptr<WriteFile>> OpenForWriting(const SharedOptions& options,
                                                          const std::string& path);

// The folder must exist. Leaves no file behind if it fails.
absl::StatusOr<std::unique_ptr<WriteFile>> CreateForWriting(const SharedOptions& options,
                                                            const std::string& path, int64_t size);

}  // namespace shardkeep::posix
