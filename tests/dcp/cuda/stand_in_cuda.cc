// The CUDA runtime's functions, as the stand-in defines them. stand_in.h describes the stand-in.
#include <sys/mman.h>

#include <cstdio>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <thread>

#include "dcp/cuda/stand_in.h"

namespace shardkeep::stand_in {
namespace {

struct Stream {
  int gpu = 0;
  std::deque<std::function<void(Lock&)>> queue;
  // How many of the stream's operations have been queued, have been waited for, and have run.
  int64_t added = 0;
  int64_t demanded = 0;
  int64_t done = 0;
  bool destroyed = false;
};

// A point in a stream.
struct Mark {
  std::shared_ptr<Stream> stream;
  int64_t position = 0;

  // Asks the stream to run up to this mark. Returns whether the stream has already got there.
  bool Demand() const {
    if (stream == nullptr || stream->done >= position) return true;
    if (std::exchange(stream->demanded, std::max(stream->demanded, position)) < position) {
      World::Get().changed.notify_all();
    }
    return false;
  }
  void Await(Lock& lock) const {
    World::Get().changed.wait(lock, [&] { return Demand(); });
  }
};

struct Event {
  int gpu = 0;
  unsigned flags = 0;
  Mark mark;
};

struct Allocation {
  size_t size = 0;
  // The GPU, and the host memory that stands for its bytes. For pinned host memory, -1 and empty.
  int gpu = -1;
  std::vector<std::byte> backing;
};

struct Runtime {
  std::map<const std::byte*, Allocation> allocations;
  std::map<cudaStream_t, std::shared_ptr<Stream>> streams;
};

Runtime& runtime = *new Runtime;
thread_local int current_gpu = 0;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

Lock Enter() { return Lock(World::Get().mutex); }

cudaError_t Violate(const char* rule) {
  World::Get().violations.emplace_back(rule);
  return cudaErrorInvalidValue;
}

// Returns the allocation that contains `address`, or null, and the offset in that allocation.
std::pair<Allocation*, size_t> Find(const void* address) {
  const auto* byte = static_cast<const std::byte*>(address);
  auto found = runtime.allocations.upper_bound(byte);
  if (found == runtime.allocations.begin()) return {nullptr, 0};
  --found;
  const size_t offset = byte - found->first;
  return {offset < found->second.size ? &found->second : nullptr, offset};
}

// Returns the host memory behind a host or GPU address, or null if the bytes run over the end of a
// GPU's allocation.
std::byte* Resolve(const void* address, size_t size) {
  const Allocation* allocation = Find(address).first;
  if (allocation != nullptr && allocation->gpu >= 0) return Backing(address, size, allocation->gpu);
  return static_cast<std::byte*>(const_cast<void*>(address));
}

Mark EndOf(cudaStream_t handle) {
  const std::shared_ptr<Stream>& stream = runtime.streams.at(handle);
  return {stream, stream->added};
}

void Serve(const std::shared_ptr<Stream>& stream) {
  World& world = World::Get();
  Lock lock(world.mutex);
  while (true) {
    world.changed.wait(lock, [&] { return stream->done < stream->demanded || stream->destroyed; });
    if (stream->queue.empty()) return;
    const std::function<void(Lock&)> work = std::move(stream->queue.front());
    stream->queue.pop_front();
    work(lock);
    ++stream->done;
    world.changed.notify_all();
  }
}

}  // namespace

World& World::Get() {
  static World& world = *new World;
  return world;
}

Counts Count() {
  const Lock lock = Enter();
  return World::Get().counts;
}

void SetFaults(const Faults& faults) {
  const Lock lock = Enter();
  World::Get().faults = faults;
}

std::vector<std::string> TakeViolations() {
  const Lock lock = Enter();
  return std::exchange(World::Get().violations, {});
}

int CurrentGpu() { return current_gpu; }

bool BreaksCapture() {
  return World::Get().faults.capturing != nullptr && capture_mode == cudaStreamCaptureModeGlobal;
}

std::byte* Backing(const void* address, size_t size, int gpu) {
  const auto [allocation, offset] = Find(address);
  if (allocation == nullptr || allocation->gpu != gpu || offset + size > allocation->size) {
    return nullptr;
  }
  return allocation->backing.data() + offset;
}

void Enqueue(cudaStream_t stream, std::function<void(Lock&)> work) {
  Stream& target = *runtime.streams.at(stream);
  target.queue.push_back(std::move(work));
  ++target.added;
}

}  // namespace shardkeep::stand_in

using namespace shardkeep::stand_in;

// NOLINTBEGIN(readability-identifier-naming): the names are CUDA's.

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : "invalid argument";
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = kGpus;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* driverVersion) {
  *driverVersion = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* prop, int device) {
  prop->uuid.bytes[0] = static_cast<char>(device + 1);
  return device >= 0 && device < kGpus ? cudaSuccess : cudaErrorInvalidDevice;
}

cudaError_t cudaDeviceGetPCIBusId(char* pciBusId, int len, int device) {
  std::snprintf(pciBusId, len, "FFFF:FF:0%d.0", device);
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_gpu;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  const Lock lock = Enter();
  ++World::Get().counts.selections.at(current_gpu = device);
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** devPtr, size_t size) {
  const Lock lock = Enter();
  if (BreaksCapture()) return Violate("a call breaks the capture of a graph");
  if (World::Get().running_nccl_kernels > 0) return Violate("an allocation may wait for NCCL");
  const Faults& faults = World::Get().faults;
  if (faults.out_of_memory || std::cmp_equal(size, faults.refused_size))
    return cudaErrorMemoryAllocation;
  *devPtr = ::mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  runtime.allocations[static_cast<std::byte*>(*devPtr)] = {
      size, current_gpu, std::vector<std::byte>(size, std::byte{0xCD})};
  World::Get().counts.allocated_bytes += static_cast<int64_t>(size);
  return cudaSuccess;
}

// Waits for all of the GPU's streams, as the real cudaFree does.
cudaError_t cudaFree(void* devPtr) {
  Lock lock = Enter();
  const auto found = runtime.allocations.find(static_cast<std::byte*>(devPtr));
  std::vector<Mark> ends;
  for (const auto& [handle, stream] : runtime.streams) {
    if (stream->gpu == found->second.gpu) ends.push_back(EndOf(handle));
  }
  for (const Mark& end : ends) end.Await(lock);
  ::munmap(devPtr, found->second.size);
  World::Get().counts.freed_bytes += static_cast<int64_t>(found->second.size);
  runtime.allocations.erase(found);
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* ptr, size_t size, unsigned int flags) {
  const Lock lock = Enter();
  if (World::Get().running_nccl_kernels > 0) return Violate("pinning may wait for NCCL");
  if (BreaksCapture()) return Violate("a call breaks the capture of a graph");
  if (Find(ptr).first != nullptr) return Violate("memory is pinned twice");
  if ((flags & cudaHostRegisterPortable) == 0) return Violate("memory is pinned for one GPU only");
  runtime.allocations[static_cast<std::byte*>(ptr)] = {size};
  World::Get().counts.pinned_bytes += static_cast<int64_t>(size);
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* ptr) {
  const Lock lock = Enter();
  if (BreaksCapture()) return Violate("a call breaks the capture of a graph");
  const auto pinned = runtime.allocations.extract(static_cast<std::byte*>(ptr));
  if (pinned.empty()) return Violate("memory is unpinned that is not pinned");
  World::Get().counts.unpinned_bytes += static_cast<int64_t>(pinned.mapped().size);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** pHost, size_t size, unsigned int /*flags*/) {
  const Lock lock = Enter();
  auto* memory = new std::byte[size];
  runtime.allocations[memory] = {size};
  *pHost = memory;
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* ptr) {
  const Lock lock = Enter();
  runtime.allocations.erase(static_cast<std::byte*>(ptr));
  delete[] static_cast<std::byte*>(ptr);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* pStream, unsigned int flags) {
  const Lock lock = Enter();
  if (flags != cudaStreamNonBlocking) return Violate("a stream would wait for the default one");
  const auto stream = std::make_shared<Stream>(Stream{.gpu = current_gpu});
  *pStream = reinterpret_cast<cudaStream_t>(stream.get());
  runtime.streams[*pStream] = stream;
  std::thread(Serve, stream).detach();
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* pCaptureStatus) {
  const Lock lock = Enter();
  const bool captures = stream != nullptr && stream == World::Get().faults.capturing;
  *pCaptureStatus = captures ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const Lock lock = Enter();
  runtime.streams.extract(stream).mapped()->destroyed = true;
  World::Get().changed.notify_all();
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  Lock lock = Enter();
  ++World::Get().counts.waits;
  EndOf(stream).Await(lock);
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned int /*flags*/) {
  const Lock lock = Enter();
  // Nothing is ever put on the default stream.
  if (World::Get().faults.skip_stream_waits || stream == nullptr) return cudaSuccess;
  Enqueue(stream, [mark = reinterpret_cast<Event*>(event)->mark](Lock& held) { mark.Await(held); });
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned int flags) {
  *event = reinterpret_cast<cudaEvent_t>(new Event{current_gpu, flags});
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete reinterpret_cast<Event*>(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const Lock lock = Enter();
  auto& recorded = *reinterpret_cast<Event*>(event);
  // Nothing is ever put on the default stream.
  recorded.mark = stream == nullptr ? Mark() : EndOf(stream);
  if (recorded.gpu == (stream == nullptr ? current_gpu : recorded.mark.stream->gpu))
    return cudaSuccess;
  return Violate("an event is recorded on a stream of another GPU");
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const Lock lock = Enter();
  return reinterpret_cast<Event*>(event)->mark.Demand() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  Lock lock = Enter();
  if (BreaksCapture()) return Violate("a call breaks the capture of a graph");
  const auto& awaited = *reinterpret_cast<Event*>(event);
  if ((awaited.flags & cudaEventBlockingSync) == 0) return Violate("a wait would spin");
  if (awaited.gpu == World::Get().faults.broken_gpu) return cudaErrorLaunchFailure;
  ++World::Get().counts.waits;
  if (!World::Get().faults.skip_event_waits) awaited.mark.Await(lock);
  return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t fn, void* userData) {
  const Lock lock = Enter();
  Enqueue(stream, [=](Lock& held) {
    held.unlock();
    fn(userData);
    held.lock();
  });
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* devPtr, int value, size_t count, cudaStream_t stream) {
  const Lock lock = Enter();
  Enqueue(stream,
          [=, to = Resolve(devPtr, count)](Lock& /*held*/) { std::memset(to, value, count); });
  return cudaSuccess;
}

cudaError_t cudaMemcpy2DAsync(void* dst, size_t dpitch, const void* src, size_t spitch,
                              size_t width, size_t height, cudaMemcpyKind kind,
                              cudaStream_t stream) {
  const Lock lock = Enter();
  const auto on_gpu = [](const void* address) {
    return Find(address).first != nullptr && Find(address).first->gpu >= 0;
  };
  const bool fits_kind = on_gpu(src) == (kind != cudaMemcpyHostToDevice) &&
                         on_gpu(dst) == (kind != cudaMemcpyDeviceToHost);
  if ((kind != cudaMemcpyDefault && !fits_kind) || std::min(dpitch, spitch) < width) {
    return Violate("a copy has a wrong kind or pitch");
  }
  if (on_gpu(src) != on_gpu(dst)) {
    ++World::Get().counts.pcie_copies;
    World::Get().counts.pcie_bytes += static_cast<int64_t>(width * height);
  }
  std::byte* to = Resolve(dst, (height - 1) * dpitch + width);
  const std::byte* from = Resolve(src, (height - 1) * spitch + width);
  const auto fits = [&](const void* address, size_t pitch) {
    const auto [allocation, offset] = Find(address);
    return allocation == nullptr || offset + (height - 1) * pitch + width <= allocation->size;
  };
  if (!fits(dst, dpitch) || !fits(src, spitch))
    return Violate("a copy runs over the end of an allocation");
  if (Find(dst).first == nullptr || Find(src).first == nullptr) {
    World::Get().counts.pageable_bytes += static_cast<int64_t>(width * height);
  }
  Enqueue(stream, [=](Lock& /*held*/) {
    for (size_t row = 0; row < height; ++row)
      std::memcpy(to + row * dpitch, from + row * spitch, width);
  });
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t count, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return cudaMemcpy2DAsync(dst, count, src, count, count, 1, kind, stream);
}

// NOLINTEND(readability-identifier-naming)
