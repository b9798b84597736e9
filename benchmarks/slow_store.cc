#include "slow_store.h"

#include <linux/magic.h>
#include <sys/statfs.h>
#include <sys/types.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>

namespace shardkeep::bench {
namespace {

using LinkClock = std::chrono::steady_clock;

std::atomic<double> bandwidth = 0;

// Makes the system call `transfer`, and returns no sooner than the link has carried `size` bytes
// after those of earlier calls.
template <typename Transfer>
ssize_t OverTheLink(int descriptor, size_t size, Transfer transfer) {
  struct statfs system{};
  if (bandwidth == 0 || (::fstatfs(descriptor, &system) == 0 && system.f_type == TMPFS_MAGIC))
    return transfer();
  static std::mutex mutex;
  static LinkClock::time_point busy_until;
  const std::chrono::duration<double> seconds(static_cast<double>(size) / bandwidth);
  std::unique_lock lock(mutex);
  const auto end = busy_until =
      std::max(busy_until, LinkClock::now()) + std::chrono::ceil<LinkClock::duration>(seconds);
  lock.unlock();
  const ssize_t result = transfer();
  const int error = errno;
  std::this_thread::sleep_until(end);
  errno = error;
  return result;
}

}  // namespace

void LimitBandwidth(double bytes_per_second) { bandwidth = bytes_per_second; }

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmissing-declarations"
// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the linker's names.
extern "C" {

ssize_t __real_pread(int descriptor, void* data, size_t size, off_t offset);
ssize_t __real_pwrite(int descriptor, const void* data, size_t size, off_t offset);

ssize_t __wrap_pread(int descriptor, void* data, size_t size, off_t offset) {
  return OverTheLink(descriptor, size,
                     [&] { return __real_pread(descriptor, data, size, offset); });
}

ssize_t __wrap_pwrite(int descriptor, const void* data, size_t size, off_t offset) {
  return OverTheLink(descriptor, size,
                     [&] { return __real_pwrite(descriptor, data, size, offset); });
}

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
#pragma GCC diagnostic pop

}  // namespace shardkeep::bench
