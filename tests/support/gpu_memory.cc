#include "support/gpu_memory.h"

#include <ATen/core/Tensor.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <cstring>
#include <thread>

namespace shardkeep::testing {
namespace {

thread_local cudaStream_t current_stream = nullptr;

void Require(cudaError_t code) {
  if (code != cudaSuccess) throw std::runtime_error(cudaGetErrorString(code));
}

// What LibTorch asks for a thread's current stream.
struct Streams final : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  c10::Stream getStream(c10::Device device) const noexcept override {
    return c10::Stream(c10::Stream::UNSAFE, device,
                       reinterpret_cast<c10::StreamId>(current_stream));
  }
  // NOLINTNEXTLINE(modernize-use-override): LibTorch 2.11 has no such function to override.
  void* getStreamNativeHandle(const c10::Stream stream) const {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): it was a pointer.
    return reinterpret_cast<void*>(stream.id());
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    Require(cudaStreamSynchronize(static_cast<cudaStream_t>(getStreamNativeHandle(stream))));
  }
};

void Dawdle(void* /*unused*/) { std::this_thread::sleep_for(std::chrono::milliseconds(2)); }

}  // namespace

int GpuCount() {
  int count = 0;
  const cudaError_t code = cudaGetDeviceCount(&count);
  if (code == cudaSuccess) return count;
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver != 0 && code != cudaErrorNoDevice) Require(code);
  return 0;
}

GpuMemory::GpuMemory(int gpu) : gpu_(gpu) {
  static const c10::impl::DeviceGuardImplRegistrar registered(c10::kCUDA, new Streams);
  Require(cudaSetDevice(gpu));
  Require(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
  current_stream = stream_;
}

GpuMemory::~GpuMemory() {
  current_stream = nullptr;
  cudaStreamSynchronize(stream_);
  cudaStreamDestroy(stream_);
  for (void* memory : pinned_) cudaFreeHost(memory);
}

State::Tensor GpuMemory::Zeros(int64_t count, DType dtype) {
  const int64_t size = count * SizeOf(dtype);
  void* data = nullptr;
  Require(cudaSetDevice(gpu_));
  Require(cudaMalloc(&data, std::max<int64_t>(size, 1)));
  c10::DataPtr owner(
      data, data, [](void* memory) { cudaFree(memory); },
      c10::Device(c10::kCUDA, static_cast<c10::DeviceIndex>(gpu_)));
  Require(cudaMemsetAsync(data, 0, size, stream_));
  const at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(c10::Storage::use_byte_size_t(), size, std::move(owner)),
      c10::DispatchKeySet(c10::DispatchKey::CUDA),
      State(testing::Zeros({0}, dtype)).tensor().dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous({count});
  return *State(tensor).As<State::Tensor>();
}

void GpuMemory::Write(std::byte* to, std::span<const std::byte> bytes) {
  if (bytes.empty()) return;
  Require(cudaHostAlloc(&pinned_.emplace_back(), bytes.size(), cudaHostAllocPortable));
  std::memcpy(pinned_.back(), bytes.data(), bytes.size());
  Require(cudaLaunchHostFunc(stream_, Dawdle, nullptr));
  Require(cudaMemcpyAsync(to, pinned_.back(), bytes.size(), cudaMemcpyDefault, stream_));
}

std::vector<std::byte> GpuMemory::Read(const std::byte* from, int64_t size) {
  std::vector<std::byte> bytes(size);
  if (size > 0) Require(cudaMemcpyAsync(bytes.data(), from, size, cudaMemcpyDefault, stream_));
  Require(cudaStreamSynchronize(stream_));
  return bytes;
}

State GpuMemory::Upload(const State& tensor) {
  const View from = ViewOf(tensor);
  const State::Tensor copy =
      Strided(Zeros(Volume(from.shape), from.dtype), from.shape, from.strides);
  Write(ViewOf(copy).data, std::span(from.data, Volume(from.shape) * SizeOf(from.dtype)));
  const auto* sharded = tensor.As<DTensor>();
  return sharded == nullptr ? State(copy) : DTensor(copy, sharded->sharding());
}

Numbers GpuMemory::Download(const State& tensor) {
  const View from = ViewOf(tensor);
  const State::Tensor copy = testing::Zeros(from.shape, from.dtype);
  std::ranges::copy(Read(from.data, Volume(from.shape) * SizeOf(from.dtype)), ViewOf(copy).data);
  return NumbersOf(copy);
}

}  // namespace shardkeep::testing
