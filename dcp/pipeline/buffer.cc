#include "shardkeep/dcp/pipeline/buffer.h"

#include <pthread.h>
#include <sys/mman.h>

#include <mutex>
#include <new>
#include <vector>

namespace shardkeep {
namespace {

constexpr size_t kHugePage = 2 << 20;
constexpr size_t kMostIdle = 16;

// Huge pages make pinning a buffer for direct I/O cheap, and give the device few segments.
std::byte* MapBuffer() {
  void* mapping = ::mmap(nullptr, kBufferSize + kHugePage, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  const size_t lead = (kHugePage - reinterpret_cast<uintptr_t>(mapping) % kHugePage) % kHugePage;
  std::byte* data = static_cast<std::byte*>(mapping) + lead;
  if (lead > 0) ::munmap(mapping, lead);
  ::munmap(data + kBufferSize, kHugePage - lead);
  ::madvise(data, kBufferSize, MADV_HUGEPAGE);
  // A fork during direct I/O into private memory can garble the data, and data loaders fork.
  ::madvise(data, kBufferSize, MADV_DONTFORK);
  return data;
}

class Pool {
 public:
  // Never destroyed, so that a call during exit still finds it.
  static Pool& Get() {
    static Pool& pool = *new Pool;
    return pool;
  }

  std::byte* Take() {
    {
      const std::scoped_lock lock(mutex_);
      if (!idle_.empty()) {
        std::byte* data = idle_.back();
        idle_.pop_back();
        return data;
      }
    }
    return MapBuffer();
  }

  void Return(std::byte* data) {
    const std::scoped_lock lock(mutex_);
    if (idle_.size() < kMostIdle) {
      idle_.push_back(data);
    } else {
      ::munmap(data, kBufferSize);
    }
  }

 private:
  Pool() {
    idle_.reserve(kMostIdle);
    // A child has none of the buffers.
    ::pthread_atfork([] { Get().mutex_.lock(); }, [] { Get().mutex_.unlock(); },
                     [] {
                       Get().idle_.clear();
                       Get().mutex_.unlock();
                     });
  }

  std::mutex mutex_;
  std::vector<std::byte*> idle_;
};

}  // namespace

Buffer::Buffer() : data_(Pool::Get().Take()) {}
Buffer::~Buffer() { Pool::Get().Return(data_); }

}  // namespace shardkeep
