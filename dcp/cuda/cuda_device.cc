#include "shardkeep/dcp/cuda/cuda_device.h"

#include <cstdlib>
#include <future>
#include <map>
#include <mutex>

#include "absl/cleanup/cleanup.h"
#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/dcp/cuda/libraries.h"
#include "shardkeep/dcp/cuda/nccl_transport.h"

namespace shardkeep {
namespace {

// Runs `work` with GPU `index` current, without changing the calling thread's current GPU: if that
// is another, `work` runs on a new thread. Switching there and back would make a context on GPU 0,
// where every new thread starts.
absl::Status Visit(int index, absl::FunctionRef<absl::Status()> work) {
  int current = 0;
  SK_RETURN_IF_ERROR(CheckCuda(SK_CUDA(cudaGetDevice)(&current), "find the current GPU"));
  const auto select_and_work = [&] {
    SK_RETURN_IF_ERROR(CheckCuda(SK_CUDA(cudaSetDevice)(index), "select the GPU"));
    return work();
  };
  return current == index ? select_and_work()
                          : std::async(std::launch::async, select_and_work).get();
}

// Records an event after the work that has been put on `stream`, and passes the event to `use`.
absl::Status WithEvent(cudaStream_t stream, absl::FunctionRef<cudaError_t(cudaEvent_t)> use) {
  cudaEvent_t event = nullptr;
  SK_RETURN_IF_ERROR(CheckCuda(
      SK_CUDA(cudaEventCreateWithFlags)(&event, cudaEventDisableTiming | cudaEventBlockingSync),
      "make an event"));
  const absl::Cleanup destroy = [&] { SK_CUDA(cudaEventDestroy)(event); };
  SK_RETURN_IF_ERROR(CheckCuda(SK_CUDA(cudaEventRecord)(event, stream), "record an event"));
  return CheckCuda(use(event), "wait for a stream");
}

absl::Status EnqueueOne(const RowCopy& copy, cudaStream_t stream) {
  // Left to guess the direction, CUDA would take the address of freed GPU memory for the host's,
  // and the process would crash.
  const cudaMemcpyKind kind = copy.from_host ? cudaMemcpyHostToDevice
                              : copy.to_host ? cudaMemcpyDeviceToHost
                                             : cudaMemcpyDeviceToDevice;
  return CheckCuda(
      copy.count == 1
          ? SK_CUDA(cudaMemcpyAsync)(copy.to, copy.from, copy.width, kind, stream)
          : SK_CUDA(cudaMemcpy2DAsync)(copy.to, copy.to_pitch, copy.from, copy.from_pitch,
                                       copy.width, copy.count, kind, stream),
      "copy");
}

struct Batch {
  std::vector<const void*> sources;
  std::vector<void*> targets;
  std::vector<size_t> sizes;
};

#if CUDART_VERSION >= 13000

// CUDA 12.8 has a cudaMemcpyBatchAsync too, with other arguments.
bool HasBatches() {
  static const bool has = [] {
    int version = 0;
    return SK_CUDA(cudaRuntimeGetVersion)(&version) == cudaSuccess && version >= 13000;
  }();
  return has;
}

absl::Status EnqueueBatch(const Batch& batch, cudaStream_t stream) {
  cudaMemcpyAttributes attributes{.srcAccessOrder = cudaMemcpySrcAccessOrderStream};
  size_t first = 0;
  return CheckCuda(
      SK_CUDA(cudaMemcpyBatchAsync)(batch.targets.data(), batch.sources.data(), batch.sizes.data(),
                                    batch.sizes.size(), &attributes, &first, 1, stream),
      "copy");
}

#else

bool HasBatches() { return false; }
absl::Status EnqueueBatch(const Batch& /*batch*/, cudaStream_t /*stream*/) {
  return absl::InternalError("this build has no batches of copies");
}

#endif

class Gpu final : public Device {
 public:
  explicit Gpu(int index) : index_(index) {}

  absl::Status Open() {
    SK_RETURN_IF_ERROR(CudaLibrary().Open());
    // The size of cudaDeviceProp differs between versions of CUDA, and the place of its UUID does
    // not.
    std::vector<cudaDeviceProp> room(4);
    SK_RETURN_IF_ERROR(
        CheckCuda(SK_CUDA(cudaGetDeviceProperties)(room.data(), index_), "find the GPU"));
    identity_.assign(room[0].uuid.bytes, sizeof room[0].uuid.bytes);
    // NCCL takes processes with different values here for different hosts, and connects them.
    if (const char* host = std::getenv("NCCL_HOSTID")) identity_ += host;
    return Visit(index_, [&] {
      return CheckCuda(SK_CUDA(cudaStreamCreateWithFlags)(&stream_, cudaStreamNonBlocking),
                       "make a stream");
    });
  }

  const std::string& identity() const override { return identity_; }

  absl::Status Follow(void* stream) override {
    return Visit(index_, [&] {
      cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
      SK_RETURN_IF_ERROR(
          CheckCuda(SK_CUDA(cudaStreamIsCapturing)(static_cast<cudaStream_t>(stream), &capture),
                    "look at the current stream"));
      if (capture != cudaStreamCaptureStatusNone) {
        return absl::InvalidArgumentError(
            "the current stream is capturing a CUDA graph, which cannot hold a call of "
            "Shardkeep's");
      }
      return WithEvent(static_cast<cudaStream_t>(stream), [&](cudaEvent_t event) {
        return SK_CUDA(cudaStreamWaitEvent)(stream_, event, 0);
      });
    });
  }

  absl::StatusOr<std::string> Invite() override { return NcclInvitation(); }

  std::unique_ptr<Transport> Connect(const std::string& invitation, int rank, int size) override {
    return ConnectNccl(*this, index_, invitation, rank, size);
  }

  absl::Status Enqueue(std::span<const RowCopy> copies) override {
    SK_RETURN_IF_ERROR(SelectGpu(index_));
    // A batch takes no pitches, and is no faster for copies within the GPU.
    const bool batches = copies.size() > 1 && HasBatches();
    Batch batch;
    for (const RowCopy& copy : copies) {
      if (batches && copy.count == 1 && (copy.from_host || copy.to_host)) {
        batch.sources.push_back(copy.from);
        batch.targets.push_back(copy.to);
        batch.sizes.push_back(copy.width);
      } else {
        SK_RETURN_IF_ERROR(EnqueueOne(copy, stream_));
      }
    }
    return batch.sizes.empty() ? absl::OkStatus() : EnqueueBatch(batch, stream_);
  }

  absl::Status Finish() override {
    SK_RETURN_IF_ERROR(SelectGpu(index_));
    return WithEvent(stream_, SK_CUDA(cudaEventSynchronize));
  }

  absl::Status Pin(std::span<std::byte> host_memory) override {
    SK_RETURN_IF_ERROR(SelectGpu(index_));
    return CheckCuda(
        SK_CUDA(cudaHostRegister)(host_memory.data(), host_memory.size(), cudaHostRegisterPortable),
        "pin a buffer");
  }

  absl::StatusOr<std::byte*> Allocate(int64_t size) override {
    SK_RETURN_IF_ERROR(SelectGpu(index_));
    void* memory = nullptr;
    SK_RETURN_IF_ERROR(
        CheckCuda(SK_CUDA(cudaMalloc)(&memory, size), "allocate a buffer on the GPU"));
    return static_cast<std::byte*>(memory);
  }

 private:
  int index_;
  std::string identity_;
  cudaStream_t stream_ = nullptr;
};

}  // namespace

absl::Status CheckCuda(int code, const char* doing) {
  if (code == cudaSuccess) return absl::OkStatus();
  // Clear the error, or the caller's next kernel launch would be blamed for it.
  SK_CUDA(cudaGetLastError)();
  return {code == cudaErrorMemoryAllocation ? absl::StatusCode::kResourceExhausted
                                            : absl::StatusCode::kUnavailable,
          absl::StrCat("CUDA cannot ", doing, ": ",
                       SK_CUDA(cudaGetErrorString)(static_cast<cudaError_t>(code)))};
}

absl::Status SelectGpu(int index) {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  SK_RETURN_IF_ERROR(
      CheckCuda(SK_CUDA(cudaThreadExchangeStreamCaptureMode)(&mode), "set up a thread"));
  return CheckCuda(SK_CUDA(cudaSetDevice)(index), "select the GPU");
}

absl::StatusOr<Device*> CudaDevice(int index) {
  // Never destroyed: the runtime may be gone by the time that static objects are.
  static auto& gpus = *new std::map<int, std::unique_ptr<Gpu>>;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  std::unique_ptr<Gpu>& known = gpus[index];
  if (known == nullptr) {
    auto gpu = std::make_unique<Gpu>(index);
    SK_RETURN_IF_ERROR(gpu->Open());
    known = std::move(gpu);
  }
  return known.get();
}

}  // namespace shardkeep
