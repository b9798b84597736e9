#include "shardkeep/dcp/pipeline/buffer.h"

#include <pthread.h>
#include <sys/mman.h>

#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <bitset>
#include <map>
#include <mutex>
#include <new>
#include <set>
#include <utility>
#include <vector>

#include "shardkeep/base/status.h"
#include "shardkeep/dcp/pipeline/device.h"

namespace shardkeep {
namespace {

// The most idle buffers that the plain pool keeps.
constexpr size_t kMostIdle = 16;

// Maps one buffer, aligned to its size, and so to a huge page. Huge pages make pinning a buffer for
// direct I/O cheap, and give the storage device few segments.
std::byte* MapBuffer() {
  void* mapping =
      ::mmap(nullptr, 2 * kBufferSize, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  const size_t lead = -reinterpret_cast<uintptr_t>(mapping) % kBufferSize;
  std::byte* data = static_cast<std::byte*>(mapping) + lead;
  if (lead > 0) ::munmap(mapping, lead);
  ::munmap(data + kBufferSize, kBufferSize - lead);
  ::madvise(data, kBufferSize, MADV_HUGEPAGE);
  // A fork during direct I/O into private memory can garble the data, and data loaders fork.
  ::madvise(data, kBufferSize, MADV_DONTFORK);
  return data;
}

// Asks for the pages of a new buffer to be on a NUMA node. An error is ignored: a container may
// forbid the call, and only speed depends on it.
void PreferNode(std::byte* data, int node) {
  std::bitset<1024> nodes;
  if (node < 0 || std::cmp_greater_equal(node + 1, nodes.size())) return;
  ::syscall(SYS_mbind, data, kBufferSize, MPOL_PREFERRED, &nodes.set(node), nodes.size(), 0);
}

}  // namespace

// A list of idle buffers: plain, pinned for one GPU, or on one GPU. Pools are never destroyed, so
// that a call during exit still finds them. Only the plain pool frees buffers by itself: pinning is
// slow, and both pinning and a GPU's allocator may stall the caller's streams.
class Buffer::Pool {
 public:
  static Pool& Plain() { return All().plain; }
  static Pool& Pinned(Device* device) {
    const std::scoped_lock lock(All().mutex);
    All().gpus.insert(device);
    return All().pinned[device];
  }
  static Pool& Of(Device* device) {
    const std::scoped_lock lock(All().mutex);
    All().gpus.insert(device);
    return All().on_gpu[device];
  }
  // Returns the GPUs that this process has had any buffer for.
  static std::set<Device*> Gpus() {
    const std::scoped_lock lock(All().mutex);
    return All().gpus;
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
    std::map<Device*, Pool> pinned;
    std::map<Device*, Pool> on_gpu;
    std::set<Device*> gpus;
  };

  static Pools& All() {
    static Pools& pools = []() -> Pools& {
      // A forked child has none of the buffers (MADV_DONTFORK), so it starts with empty host pools.
      ::pthread_atfork([] { All().mutex.lock(); }, [] { All().mutex.unlock(); },
                       [] {
                         ++All().generation;
                         Plain().idle_.clear();
                         for (auto& [gpu, pool] : All().pinned) pool.idle_.clear();
                         All().gpus.clear();
                         All().mutex.unlock();
                       });
      return *new Pools;
    }();
    return pools;
  }

  std::vector<std::byte*> idle_;
};

void Buffer::Return::operator()(std::byte* data) const {
  if (pool != nullptr && generation == Pool::Generation()) pool->Put(data);
}

Buffer::Buffer(Pool* pool, std::byte* data) : data_(data, Return{pool, Pool::Generation()}) {}

Buffer::Buffer() : Buffer(&Pool::Plain(), Pool::Plain().Take()) {
  if (data_ == nullptr) data_.reset(MapBuffer());
}

absl::StatusOr<Buffer> Buffer::For(Device* device) {
  if (device == nullptr) return Buffer();
  Pool& pool = Pool::Pinned(device);
  if (std::byte* idle = pool.Take()) return Buffer(&pool, idle);
  Buffer plain(&Pool::Plain(), MapBuffer());
  PreferNode(plain.data(), device->numa_node());
  // CUDA would fault the pages in itself, but for only one thread at a time.
  plain.Touch();
  SK_RETURN_IF_ERROR(device->Pin(plain.first(kBufferSize)));
  return Buffer(&pool, plain.data_.release());
}

void Buffer::Touch() const {
  constexpr int64_t kSmallestPage = 4 << 10;
  for (int64_t at = 0; at < kBufferSize; at += kSmallestPage) data()[at] = std::byte{0};
}

absl::Status Buffer::FreeIdle() {
  for (Device* gpu : Pool::Gpus()) {
    gpu->DropWorkbench();
    while (std::byte* data = Pool::Of(gpu).Take()) SK_RETURN_IF_ERROR(gpu->Free(data));
    while (std::byte* data = Pool::Pinned(gpu).Take()) {
      SK_RETURN_IF_ERROR(gpu->Unpin(data));
      ::munmap(data, kBufferSize);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Buffer> Buffer::On(Device* device) {
  if (device == nullptr) return Buffer();
  Pool& pool = Pool::Of(device);
  std::byte* data = pool.Take();
  if (data == nullptr) {
    SK_ASSIGN_OR_RETURN(data, device->Allocate(kBufferSize));
  }
  return Buffer(&pool, data);
}

}  // namespace shardkeep
