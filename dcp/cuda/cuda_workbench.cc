#include "shardkeep/dcp/cuda/cuda_workbench.h"

#include <algorithm>
#include <future>

#include "absl/strings/str_cat.h"
#include "kernels_ptx.h"
#include "shardkeep/base/status.h"
#include "shardkeep/dcp/cuda/cuda_device.h"
#include "shardkeep/dcp/cuda/libraries.h"
#include "shardkeep/dcp/pipeline/buffer.h"
#include "shardkeep/dcp/pipeline/kernel_trial.h"

namespace shardkeep {
namespace {

constexpr unsigned kThreadsInBlock = 256;
constexpr int64_t kMostBlocksForJob = 1024;

// Returns how many threads a job can keep busy. Each thread of a hash ends with an atomic addition,
// and so is given more.
int64_t ThreadsFor(const kernels::Run& run) { return CeilDiv(run.size, 64); }
int64_t ThreadsFor(const kernels::Conversion& job) { return CeilDiv(ElementsOf(job), 4); }
int64_t ThreadsFor(const kernels::HashRun& run) { return CeilDiv(run.size, 1024); }

absl::Status CheckDriver(CUresult result, const char* doing) {
  if (result == CUDA_SUCCESS) return absl::OkStatus();
  const char* text = nullptr;
  SK_DRIVER(cuGetErrorString)(result, &text);
  return {result == CUDA_ERROR_OUT_OF_MEMORY ? absl::StatusCode::kResourceExhausted
                                             : absl::StatusCode::kUnavailable,
          absl::StrCat("CUDA cannot ", doing, ": ", text != nullptr ? text : "unknown error")};
}

class CudaWorkbench final : public Workbench {
 public:
  CudaWorkbench(Device& device, int index, cudaStream_t stream)
      : device_(device), index_(index), stream_(stream) {}
  CudaWorkbench(const CudaWorkbench&) = delete;
  CudaWorkbench& operator=(const CudaWorkbench&) = delete;

  // The last user may be any thread. Errors are ignored, since a GPU that has failed frees nothing.
  ~CudaWorkbench() override {
    const auto free = [&] {
      if (scratch_ == nullptr) return absl::OkStatus();
      SK_RETURN_IF_ERROR(device_.Finish());
      if (module_ != nullptr) SK_DRIVER(cuModuleUnload)(module_);
      return device_.Free(scratch_);
    };
    Guarded([&] { return std::async(std::launch::async, free).get(); }).IgnoreError();
  }

  absl::Status Open() {
    SK_ASSIGN_OR_RETURN(scratch_, device_.Allocate(kBufferSize + kFlags * sizeof(uint64_t)));
    SK_RETURN_IF_ERROR(DriverLibrary().Open());
    SK_RETURN_IF_ERROR(
        CheckDriver(SK_DRIVER(cuModuleLoadData)(&module_, kKernelsPtx), "load the kernels"));
    for (const auto& [function, name] :
         {std::pair(&copy_, "shardkeep_copy"), std::pair(&convert_, "shardkeep_convert"),
          std::pair(&hash_, "shardkeep_hash")}) {
      SK_RETURN_IF_ERROR(
          CheckDriver(SK_DRIVER(cuModuleGetFunction)(function, module_, name), "find a kernel"));
    }
    return absl::OkStatus();
  }

  absl::Status Launch(std::span<const kernels::Run> jobs) override { return Launch(copy_, jobs); }
  absl::Status Launch(std::span<const kernels::Conversion> jobs) override {
    return Launch(convert_, jobs);
  }
  absl::Status Launch(std::span<const kernels::HashRun> jobs) override {
    return Launch(hash_, jobs);
  }

  absl::Status Zero(std::byte* gpu_memory, int64_t size) override {
    SK_RETURN_IF_ERROR(SelectGpu(index_));
    return CheckCuda(SK_CUDA(cudaMemsetAsync)(gpu_memory, 0, size, stream_), "clear memory");
  }

  std::byte* scratch() const override { return scratch_; }

 private:
  template <typename Job>
  absl::Status Launch(CUfunction function, std::span<const Job> jobs) {
    if (!jobs.empty()) SK_RETURN_IF_ERROR(SelectGpu(index_));
    kernels::Table<Job> table;
    while (!jobs.empty()) {
      const auto some = jobs.first(std::min<size_t>(jobs.size(), table.kJobs));
      std::ranges::copy(some, table.jobs);
      jobs = jobs.subspan(some.size());
      int64_t threads = 1;
      for (const Job& job : some) threads = std::max(threads, ThreadsFor(job));
      const int64_t blocks = std::min(CeilDiv(threads, kThreadsInBlock), kMostBlocksForJob);
      void* argument = &table;
      SK_RETURN_IF_ERROR(CheckDriver(
          SK_DRIVER(cuLaunchKernel)(function, static_cast<unsigned>(blocks),
                                    static_cast<unsigned>(some.size()), 1, kThreadsInBlock, 1, 1, 0,
                                    stream_, &argument, nullptr),
          "launch a kernel"));
    }
    return absl::OkStatus();
  }

  Device& device_;
  int index_;
  cudaStream_t stream_;
  std::byte* scratch_ = nullptr;
  CUmodule module_ = nullptr;
  CUfunction copy_ = nullptr;
  CUfunction convert_ = nullptr;
  CUfunction hash_ = nullptr;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Workbench>> MakeWorkbench(Device& device, int index,
                                                         cudaStream_t stream) {
  auto bench = std::make_shared<CudaWorkbench>(device, index, stream);
  SK_RETURN_IF_ERROR(bench->Open());
  SK_RETURN_IF_ERROR(TryKernels(device, *bench));
  return bench;
}

}  // namespace shardkeep
