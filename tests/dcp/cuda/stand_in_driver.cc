// The functions of CUDA's driver that load and launch kernels, as the stand-in defines them. A
// launch runs the source of the kernels on the CPU, for each thread of the grid, from the last to
// the first. stand_in.h describes the stand-in.
#include <cuda.h>

#include <deque>

#include "dcp/cuda/stand_in.h"
#include "shardkeep/dcp/pipeline/kernels.h"

namespace shardkeep::stand_in {
namespace {

struct Module {
  int gpu = 0;
  std::string text;
};

struct Function {
  int gpu = 0;
  std::string name;
};

CUresult Breach(const char* rule) {
  World::Get().violations.emplace_back(rule);
  return CUDA_ERROR_INVALID_VALUE;
}

// Replaces a GPU's address by that of its host memory. Returns false if the bytes are not all
// there.
template <typename T>
bool Translate(T*& address, int64_t size, int gpu) {
  address = reinterpret_cast<T*>(Backing(address, size, gpu));
  return address != nullptr;
}

bool Translate(kernels::Run& run, int gpu) {
  return Translate(run.from, run.size, gpu) && Translate(run.to, run.size, gpu);
}

bool Translate(kernels::HashRun& run, int gpu) {
  return Translate(run.data, run.size, gpu) && Translate(run.sum, 8, gpu);
}

bool Translate(kernels::Conversion& job, int gpu) {
  const auto reach = [&](const int64_t* strides, floats::Kind kind) {
    int64_t bytes = job.size != 0 ? job.size : WithType(kind, [](auto one) { return sizeof one; });
    for (int axis = 0; axis < kernels::kAxes; ++axis)
      bytes += (job.counts[axis] - 1) * strides[axis];
    return bytes;
  };
  return Translate(job.from, reach(job.from_strides, job.from_kind), gpu) &&
         Translate(job.to, reach(job.to_strides, job.to_kind), gpu) &&
         (job.overflow == nullptr || Translate(job.overflow, 8, gpu));
}

template <typename Job>
void Launch(const void* argument, unsigned count, int64_t threads, int gpu, cudaStream_t stream) {
  static_assert(sizeof(kernels::Table<Job>) <= 4096);
  const Job* jobs = static_cast<const kernels::Table<Job>*>(argument)->jobs;
  const int64_t first = World::Get().faults.wrong_kernels ? 1 : 0;
  Enqueue(stream, [=, own = std::vector(jobs, jobs + count)](Lock& /*held*/) {
    for (size_t j = own.size(); j-- > 0;) {
      Job job = own[j];
      if (!Translate(job, gpu)) {
        Breach("a kernel touches memory that is not its GPU's");
        continue;
      }
      for (int64_t thread = threads; thread-- > first;) kernels::Do(job, thread, threads);
    }
  });
}

}  // namespace
}  // namespace shardkeep::stand_in

using namespace shardkeep;
using namespace shardkeep::stand_in;

// NOLINTBEGIN(readability-identifier-naming): the names are CUDA's.

CUresult cuGetErrorString(CUresult /*error*/, const char** pStr) {
  *pStr = "the driver refuses";
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  const Lock lock(World::Get().mutex);
  if (BreaksCapture()) return Breach("a call breaks the capture of a graph");
  if (World::Get().running_nccl_kernels > 0) return Breach("loading a module may wait for NCCL");
  if (World::Get().faults.no_kernels) return CUDA_ERROR_INVALID_PTX;
  *module = reinterpret_cast<CUmodule>(new Module{CurrentGpu(), static_cast<const char*>(image)});
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule hmod) {
  delete reinterpret_cast<Module*>(hmod);
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* hfunc, CUmodule hmod, const char* name) {
  static auto& functions = *new std::deque<Function>;
  const Lock lock(World::Get().mutex);
  const auto& module = *reinterpret_cast<Module*>(hmod);
  if (module.text.find(".entry " + std::string(name) + "(") == std::string::npos) {
    return CUDA_ERROR_NOT_FOUND;
  }
  *hfunc = reinterpret_cast<CUfunction>(&functions.emplace_back(Function{module.gpu, name}));
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction f, unsigned gridDimX, unsigned gridDimY, unsigned gridDimZ,
                        unsigned blockDimX, unsigned blockDimY, unsigned blockDimZ,
                        unsigned /*sharedMemBytes*/, CUstream hStream, void** kernelParams,
                        void** /*extra*/) {
  const Lock lock(World::Get().mutex);
  const auto& [gpu, name] = *reinterpret_cast<Function*>(f);
  if (gpu != CurrentGpu()) return Breach("a kernel is launched on another GPU than its module's");
  if (gridDimX == 0 || gridDimY == 0 || gridDimY > 65535 || blockDimX > 1024 ||
      gridDimZ * blockDimY * blockDimZ != 1) {
    return Breach("a launch has a wrong grid");
  }
  ++World::Get().counts.launches;
  const auto launch = name == "shardkeep_copy"      ? Launch<kernels::Run>
                      : name == "shardkeep_convert" ? Launch<kernels::Conversion>
                                                    : Launch<kernels::HashRun>;
  launch(kernelParams[0], gridDimY, int64_t{gridDimX} * blockDimX, gpu, hStream);
  return CUDA_SUCCESS;
}

// NOLINTEND(readability-identifier-naming)
