#include "shardkeep/dcp/pipeline/buffer.h"

#include <pthread.h>
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <mutex>
#include <new>
#include <vector>

#include "shardkeep/base/huge_pages.h"
#include "shardkeep/base/status.h"
#include "shardkeep/dcp/pipeline/device.h"

namespace shardkeep {
namespace {

// The most idle buffers that the plain pool keeps.
constexpr size_t kMostIdle = 16;

// Maps one buffer, aligned to a huge page. Huge pages make pinning a buffer for direct I/O cheap,
// and give the storage device few segments.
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

}  // namespace

// A list of idle buffers: plain, pinned, or on one GPU. Pools are never destroyed, so that a call
// during exit still finds them. Only the plain pool ever frees a buffer: pinning is slow, and both
// pinning and a GPU's allocator may stall the caller's streams.
class Buffer::Pool {
 public:
  static Pool& Plain() { return All().plain; }
  static Pool& Pinned() { return All().pinned; }
  static Pool& Of(const Device* device) {
    const std::scoped_lock lock(All().mutex);
    return All().scratch[device];
  }

  static int Generation() { return All().generation; }

  // Removes an idle buffer from the pool and returns it. Returns null if none is idle.
  std::byte* Take() {
    const std::scoped_lock lock(All().mutex);
    if (idle_.empty()) return nullptr;
    std::byte* data = idle_.back();
    idle_.pop_back();
    return data;
  }

  void Put(std::byte* data) {
    const std::scoped_lock lock(All().mutex);
    if (this == &Plain() && idle_.size() >= kMostIdle) {
      ::munmap(data, kBufferSize);
    } else {
      idle_.push_back(data);
    }
  }

 private:
  struct Pools {
    std::mutex mutex;
    int generation = 0;
    Pool& plain = *new Pool;
    Pool& pinned = *new Pool;
    std::map<const Device*, Pool> scratch;
  };

  static Pools& All() {
    static Pools& pools = []() -> Pools& {
      // A forked child has none of the buffers (MADV_DONTFORK), so it starts with empty host pools.
      ::pthread_atfork([] { All().mutex.lock(); }, [] { All().mutex.unlock(); },
                       [] {
                         ++All().generation;
                         Plain().idle_.clear();
                         Pinned().idle_.clear();
                         All().mutex.unlock();
                       });
      return *new Pools;
    }();
    return pools;
  }

  std::vector<std::byte*> idle_;
};

void Buffer::Return::operator()(std::byte* data) const {
  if (generation == Pool::Generation()) pool->Put(data);
}

Buffer::Buffer(Pool& pool, std::byte* data) : data_(data, Return{&pool, Pool::Generation()}) {}

Buffer::Buffer() : Buffer(Pool::Plain(), Pool::Plain().Take()) {
  if (data_ == nullptr) data_.reset(MapBuffer());
}

absl::StatusOr<Buffer> Buffer::For(Device* device) {
  if (device == nullptr) return Buffer();
  if (std::byte* idle = Pool::Pinned().Take()) return Buffer(Pool::Pinned(), idle);
  Buffer plain;
  // CUDA would fault the pages in itself, but for only one thread at a time.
  std::memset(plain.data(), 0, kBufferSize);
  SK_RETURN_IF_ERROR(device->Pin(plain.first(kBufferSize)));
  return Buffer(Pool::Pinned(), plain.data_.release());
}

absl::StatusOr<Buffer> Buffer::On(Device* device) {
  if (device == nullptr) return Buffer();
  Pool& pool = Pool::Of(device);
  std::byte* data = pool.Take();
  if (data == nullptr) {
    SK_ASSIGN_OR_RETURN(data, device->Allocate(kBufferSize));
  }
  return Buffer(pool, data);
}

}  // namespace shardkeep
