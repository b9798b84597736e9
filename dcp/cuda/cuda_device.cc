#include "shardkeep/dcp/cuda/cuda_device.h"

#include <array>
#include <cstdlib>
#include <fstream>
#include <future>
#include <map>
#include <mutex>

#include "absl/cleanup/cleanup.h"
#include "absl/functional/function_ref.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/dcp/comm/operation.h"
#include "shardkeep/dcp/cuda/cuda_workbench.h"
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

// Makes later work on `second` wait for the work that has been put on `first`.
absl::Status Chain(cudaStream_t first, cudaStream_t second) {
  return WithEvent(
      first, [&](cudaEvent_t event) { return SK_CUDA(cudaStreamWaitEvent)(second, event, 0); });
}

// Returns the NUMA node of GPU `index`, or -1 if Linux does not tell it.
int NumaNodeOf(int index) {
  std::array<char, 32> bus{};
  if (!CheckCuda(SK_CUDA(cudaDeviceGetPCIBusId)(bus.data(), bus.size(), index), "").ok()) return -1;
  std::ifstream file("/sys/bus/pci/devices/" + absl::AsciiStrToLower(bus.data()) + "/numa_node");
  int node = -1;
  return file >> node ? node : -1;
}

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
    numa_node_ = NumaNodeOf(index_);
    return Visit(index_, [&] {
      return CheckCuda(SK_CUDA(cudaStreamCreateWithFlags)(&stream_, cudaStreamNonBlocking),
                       "make a stream");
    });
  }

  const std::string& identity() const override { return identity_; }
  int numa_node() const override { return numa_node_; }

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
      // The kernels are tried out first, so that the trial does not wait for the caller's work.
      SetUpWorkbench();
      return Chain(static_cast<cudaStream_t>(stream), stream_);
    });
  }

  absl::Status Lead(void* stream) override {
    return Visit(index_, [&] { return Chain(stream_, static_cast<cudaStream_t>(stream)); });
  }

  std::shared_ptr<Workbench> workbench() override {
    const std::scoped_lock lock(mutex_);
    return workbench_;
  }

  absl::StatusOr<std::string> Invite() override { return NcclInvitation(); }

  std::unique_ptr<Transport> Connect(const std::string& invitation, int rank, int size) override {
    return ConnectNccl(*this, index_, invitation, rank, size);
  }

  absl::Status Enqueue(const RowCopy& copy) override {
    SK_RETURN_IF_ERROR(SelectGpu(index_));
    // Left to guess the direction, CUDA would take the address of freed GPU memory for the host's,
    // and the process would crash.
    const cudaMemcpyKind kind = copy.from_host ? cudaMemcpyHostToDevice
                                : copy.to_host ? cudaMemcpyDeviceToHost
                                               : cudaMemcpyDeviceToDevice;
    return CheckCuda(
        copy.count == 1
            ? SK_CUDA(cudaMemcpyAsync)(copy.to, copy.from, copy.width, kind, stream_)
            : SK_CUDA(cudaMemcpy2DAsync)(copy.to, copy.to_pitch, copy.from, copy.from_pitch,
                                         copy.width, copy.count, kind, stream_),
        "copy");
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

  absl::Status Unpin(std::byte* host_memory) override {
    SK_RETURN_IF_ERROR(SelectGpu(index_));
    return CheckCuda(SK_CUDA(cudaHostUnregister)(host_memory), "unpin a buffer");
  }

  absl::Status Free(std::byte* gpu_memory) override {
    SK_RETURN_IF_ERROR(SelectGpu(index_));
    return CheckCuda(SK_CUDA(cudaFree)(gpu_memory), "free a buffer on the GPU");
  }

  void DropWorkbench() override {
    // Freeing the workbench may wait for the GPU, so it is freed after the lock is released.
    std::shared_ptr<Workbench> dropped;
    const std::scoped_lock lock(mutex_);
    dropped.swap(workbench_);
    is_unfit_ = false;
  }

 private:
  // A GPU without a workbench does the same work more slowly, so no error fails the call. One that
  // is short of memory is tried again in the next call.
  void SetUpWorkbench() {
    const std::scoped_lock lock(mutex_);
    if (workbench_ != nullptr || is_unfit_) return;
    const auto made = GuardedOr<std::shared_ptr<Workbench>>([&] {
      return std::async(std::launch::async, MakeWorkbench, std::ref(*this), index_, stream_).get();
    });
    workbench_ = made.value_or(nullptr);
    is_unfit_ = !made.ok() && !absl::IsResourceExhausted(made.status());
    if (!is_unfit_) return;
    Warn({}, absl::StrCat("the CPU packs, casts and hashes the tensors of GPU ", index_,
                          ", which is slower: ", made.status().message()));
  }

  int index_;
  std::string identity_;
  int numa_node_ = -1;
  cudaStream_t stream_ = nullptr;

  std::mutex mutex_;
  std::shared_ptr<Workbench> workbench_;
  // Whether the GPU has turned out to be unable to run the kernels.
  bool is_unfit_ = false;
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
