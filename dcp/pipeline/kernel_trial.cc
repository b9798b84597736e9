#include "shardkeep/dcp/pipeline/kernel_trial.h"

#include <cstring>
#include <vector>

#include "shardkeep/base/status.h"
#include "shardkeep/dcp/pipeline/copier.h"

namespace shardkeep {
namespace {

// The trial's memory is slots of this size. The first has the input, and each job has one of the
// others for its results. A job of this size takes more than one block of threads.
constexpr int64_t kSlot = 20 << 10;

struct Trial {
  // Makes the jobs for the slots at `memory`.
  explicit Trial(std::byte* memory) {
    const auto next = [&] { return memory + kSlot * slots++; };
    for (const int shift : {0, 3}) {
      runs.push_back({memory + shift, next() + 2 * shift, kSlot - 21});
      hashes.push_back({memory + shift, kSlot - 5, shift, reinterpret_cast<uint64_t*>(next())});
    }
    for (const uint8_t size : {1, 2, 4, 8, 16}) {
      conversions.push_back({.from = memory + (size == 4 ? 1 : 0),
                             .to = next(),
                             .from_strides = {size * 30L, size * 6L, size * 2L, size},
                             .to_strides = {size, size * 41L, size * 205L, size * 615L},
                             .counts = {41, 5, 3, 2},
                             .size = size});
    }
    using enum floats::Kind;
    // Casts to float64 and from it to float32 are left out: the hardware decides their NaNs' bits.
    for (const auto& [from, to] : {std::pair(kFloat32, kFloat16), std::pair(kFloat32, kBFloat16),
                                   std::pair(kFloat16, kFloat32), std::pair(kBFloat16, kFloat32)}) {
      std::byte* const slot = next();
      conversions.push_back({.from = memory,
                             .to = slot + 8,
                             .overflow = reinterpret_cast<uint64_t*>(slot),
                             .from_strides = {4},
                             .to_strides = {4},
                             .counts = {kSlot / 4 - 2, 1, 1, 1},
                             .from_kind = from,
                             .to_kind = to});
    }
  }

  int64_t slots = 1;
  std::vector<kernels::Run> runs;
  std::vector<kernels::Conversion> conversions;
  std::vector<kernels::HashRun> hashes;
};

}  // namespace

absl::Status TryKernels(Device& device, Workbench& bench) {
  const Trial on_gpu(bench.scratch());
  const int64_t size = on_gpu.slots * kSlot;
  std::vector<uint64_t> expected(size / sizeof(uint64_t));
  for (int64_t i = 0; i < kSlot / 8; ++i) expected[i] = kernels::TermOf(0, i);

  SK_ASSIGN_OR_RETURN(const Buffer got, Buffer::For(&device));
  std::memcpy(got.data(), expected.data(), size);
  BusyGpus busy;
  busy.Add(&device);
  SK_RETURN_IF_ERROR(device.Enqueue(
      {.from = got.data(), .to = bench.scratch(), .width = size, .from_host = true}));
  SK_RETURN_IF_ERROR(bench.Launch(on_gpu.runs));
  SK_RETURN_IF_ERROR(bench.Launch(on_gpu.conversions));
  SK_RETURN_IF_ERROR(bench.Launch(on_gpu.hashes));
  SK_RETURN_IF_ERROR(
      device.Enqueue({.from = bench.scratch(), .to = got.data(), .width = size, .to_host = true}));

  const Trial on_cpu(reinterpret_cast<std::byte*>(expected.data()));
  for (const auto& job : on_cpu.runs) kernels::Do(job, 0, 1);
  for (const auto& job : on_cpu.conversions) kernels::Do(job, 0, 1);
  for (const auto& job : on_cpu.hashes) kernels::Do(job, 0, 1);
  SK_RETURN_IF_ERROR(busy.Wait());
  if (std::memcmp(got.data(), expected.data(), size) == 0) return absl::OkStatus();
  return absl::InternalError("the kernels give other results on the GPU than on the CPU");
}

}  // namespace shardkeep
