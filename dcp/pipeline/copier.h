// Copying between regions in any memory: the host's, or a GPU's. The reader, CapturedState,
// DeferredCopy, RegionHasher, the Loader and the exchange use a Copier wherever a tensor may be on
// a GPU.
#pragma once

#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "shardkeep/dcp/pipeline/buffer.h"
#include "shardkeep/dcp/pipeline/device.h"
#include "shardkeep/dcp/pipeline/gpu_batch.h"
#include "shardkeep/dcp/pipeline/region.h"
#include "shardkeep/planner/path.h"

namespace shardkeep {

// The GPUs that have been given work, and have not been waited for since.
class BusyGpus {
 public:
  BusyGpus() = default;
  BusyGpus(BusyGpus&& other) noexcept : gpus_(std::exchange(other.gpus_, {})) {}
  // Waits, and ignores the result. Work is left unfinished only after an earlier error, which is
  // the one to report.
  ~BusyGpus() { Wait().IgnoreError(); }

  void Add(Device* gpu);
  // Takes over the GPUs of `other`.
  void Add(BusyGpus other);
  absl::Status Wait();
  // For work that nobody has to wait for.
  void Forget() { gpus_.clear(); }

 private:
  std::vector<Device*> gpus_;
};

// Copies regions, for one worker thread. Copies that involve a GPU may be under way, in any order,
// until Finish returns or the copier is destroyed, and their memory must stay in place that long.
//
// The GPU packs, reorders and casts the elements itself, in a GpuBatch. The CPU does that, in one
// more buffer, for host memory that is not pinned, for rare dtypes, for memory that may vanish, and
// if the GPU has no Workbench.
class Copier {
 public:
  // `caster` is needed only for casts.
  explicit Copier(const Caster* caster = nullptr) : caster_(caster) {}

  // Copy, Pack and Unpack do what CopyBox, Pack and Unpack in region.h do, for any memory. `in` and
  // `out` must lie in a Buffer in host memory. If a cast meets a number that is too large for its
  // target, Finish or Release fails, and names the tensor `key`.
  absl::Status Copy(const Box& box, const Region& from, const Region& to,
                    const Path* key = nullptr);
  absl::Status Pack(const Region& from, const Box& piece, Range elements, std::byte* out);
  absl::Status Unpack(const std::byte* in, DType dtype, const Box& piece, Range elements,
                      const Region& to, const Path* key);

  // See GpuBatch::OverwriteGaps.
  void OverwriteGaps() { batch_.OverwriteGaps(); }

  // Adds the copies so far to their GPUs' queues.
  absl::Status Flush() { return batch_.Flush(); }
  // Waits until every GPU copy that this copier has started is done.
  absl::Status Finish();
  // Queues the copies so far, and leaves the waiting to the caller. Only if the copier's own memory
  // is in use does Release wait, as Finish does.
  absl::StatusOr<BusyGpus> Release();

 private:
  // A cast by a GPU that may overflow.
  struct Narrowing {
    const Path* key = nullptr;
    DType dtype = DType::kUInt8;
  };

  // Copies within one GPU, or between it and a Buffer. The two regions have the same box.
  absl::Status Convert(const Region& from, const Region& to, const Path* key);
  absl::Status AddRun(const Region& from, const Region& to, int64_t size);
  // Queues a copy on the GPU, as copies of rows. Both regions have the same box and dtype.
  absl::Status EnqueueRows(const Region& from, const Region& to);
  // Copies by way of `staging_`, where the CPU casts and reorders the elements.
  absl::Status CopyThroughHost(const Region& from, const Region& to, const Path* key);
  // Runs `copy` on the CPU, with a caster that notes an overflow in a cast to `dtype`.
  void OnHost(const Path* key, DType dtype, absl::FunctionRef<void(const Caster*)> copy);
  // Returns the pinned word that is to say whether the GPU's cast of `key` to `dtype` overflows.
  absl::StatusOr<uint64_t*> NewFlag(Device* device, const Path* key, DType dtype);
  absl::Status NeedStaging(Device* device);
  std::byte* staging() const;
  uint64_t* flags() const;
  // Waits for the GPUs, and notes any overflow.
  absl::Status Wait();

  const Caster* caster_;
  std::optional<Buffer> staging_;
  GpuBatch batch_;
  // The casts whose flags are in `staging_`.
  std::vector<Narrowing> narrowings_;
  // The error for the first overflow.
  absl::Status overflow_;
  // The last member, so that its destructor waits before `staging_` is given back.
  BusyGpus busy_;
};

}  // namespace shardkeep
