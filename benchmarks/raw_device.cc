#include "raw_device.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <deque>
#include <future>
#include <random>
#include <system_error>

#include "shardkeep/base/bytes.h"
#include "shardkeep/dcp/pipeline/buffer.h"
#include "shardkeep/storage/store.h"

namespace shardkeep::bench {
namespace {

void RequireCall(bool succeeded, const char* call) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), call);
}

// Returns a thread's buffer, which is filled once with noise, so that a device that compresses
// gains nothing.
std::byte* BufferOf(int thread) {
  static std::deque<Buffer> buffers;
  std::mt19937_64 random(std::random_device{}());
  while (std::ssize(buffers) <= thread) {
    std::byte* data = buffers.emplace_back().data();
    for (int64_t at = 0; at < kBufferSize; at += sizeof(uint64_t)) {
      const uint64_t noise = random();
      std::memcpy(data + at, &noise, sizeof noise);
    }
  }
  return buffers[thread].data();
}

template <typename Transfer>
void InChunks(int64_t size, int threads, Transfer transfer) {
  std::atomic<int64_t> next = 0;
  std::vector<std::future<void>> running;
  running.reserve(threads);
  for (int t = 0; t < threads; ++t) {
    running.push_back(std::async(std::launch::async, [&, buffer = BufferOf(t)] {
      for (int64_t at = 0; (at = next.fetch_add(kBufferSize)) < size;) {
        transfer(buffer, std::min(kBufferSize, size - at), at);
      }
    }));
  }
  for (std::future<void>& thread : running) thread.get();
}

}  // namespace

void RawWrite(const std::string& path, int64_t size, RawMode mode) {
  size = RoundUp(size, kIoAlignment);
  const int file =
      ::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | (mode.direct ? O_DIRECT : 0), 0666);
  RequireCall(file >= 0, "open");
  RequireCall(::fallocate(file, 0, 0, size) == 0 || errno == EOPNOTSUPP, "fallocate");
  InChunks(size, mode.threads, [&](const std::byte* buffer, int64_t count, int64_t at) {
    RequireCall(::pwrite(file, buffer, count, at) == count, "pwrite");
    if (!mode.direct) ::sync_file_range(file, at, count, SYNC_FILE_RANGE_WRITE);
  });
  RequireCall(::fsync(file) == 0 && ::close(file) == 0, "fsync");
}

void RawRead(const std::string& path, int64_t size, RawMode mode) {
  const int file = ::open(path.c_str(), O_RDONLY | (mode.direct ? O_DIRECT : 0));
  RequireCall(file >= 0, "open");
  InChunks(RoundUp(size, kIoAlignment), mode.threads,
           [&](std::byte* buffer, int64_t count, int64_t at) {
             RequireCall(::pread(file, buffer, count, at) == count, "pread");
           });
  ::close(file);
}

void RawFill(const std::string& path, const std::vector<std::span<std::byte>>& parts, int threads) {
  const int file = ::open(path.c_str(), O_RDONLY);
  RequireCall(file >= 0, "open");
  std::vector<int64_t> starts = {0};
  for (const std::span<std::byte> part : parts) starts.push_back(starts.back() + std::ssize(part));
  InChunks(starts.back(), threads, [&](std::byte* /*buffer*/, int64_t count, int64_t at) {
    const int64_t stop = at + count;
    for (auto i = std::ranges::upper_bound(starts, at) - starts.begin() - 1; at < stop; ++i) {
      const int64_t size = std::min(stop, starts[i + 1]) - at;
      RequireCall(::pread(file, parts[i].data() + (at - starts[i]), size, at) == size, "pread");
      at += size;
    }
  });
  ::close(file);
}

}  // namespace shardkeep::bench
