// Copying between regions in any memory: the host's, or a GPU's. The reader, CapturedState,
// DeferredCopy, the Loader and the exchange use a Copier wherever a tensor may be on a GPU.
#pragma once

#include <memory>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "shardkeep/dcp/pipeline/buffer.h"
#include "shardkeep/dcp/pipeline/device.h"
#include "shardkeep/dcp/pipeline/region.h"
#include "shardkeep/planner/path.h"

namespace shardkeep {

// A Caster that forwards to another, and remembers whether any cast has overflowed.
class CastWatch final : public Caster {
 public:
  explicit CastWatch(const Caster* caster) : caster_(caster) {}

  bool Cast(const std::byte* from, DType from_type, std::byte* to, DType to_type,
            int64_t count) const override {
    const bool fits = caster_->Cast(from, from_type, to, to_type, count);
    overflowed_ |= !fits;
    return fits;
  }

  bool overflowed() const { return overflowed_; }

 private:
  const Caster* caster_;
  mutable bool overflowed_ = false;
};

// Copies regions, for one worker thread. Copies that involve a GPU may be under way, in any order,
// until Finish returns or the copier is destroyed, and their memory must stay in place that long.
//
// No GPU kernels are used. What a GPU's copy engine cannot do well, which is casting, reordering
// and reaching memory that is not pinned, is done on the host, in one more buffer.
class Copier {
 public:
  // `caster` is needed only for casts.
  explicit Copier(const Caster* caster = nullptr) : caster_(caster) {}
  Copier(const Copier&) = delete;
  Copier& operator=(const Copier&) = delete;
  // Waits for unfinished copies, and ignores their result. Copies are left unfinished only after an
  // earlier error, which is the one to report.
  ~Copier() { Finish().IgnoreError(); }

  // Copy, Pack and Unpack do what CopyBox, Pack and Unpack in region.h do, for any memory. `in` and
  // `out` must lie in a Buffer in host memory.
  absl::Status Copy(const Box& box, const Region& from, const Region& to);
  absl::Status Pack(const Region& from, const Box& piece, Range elements, std::byte* out,
                    Reuse reuse = Reuse::kSoon);
  absl::Status Unpack(const std::byte* in, DType dtype, const Box& piece, Range elements,
                      const Region& to);

  // Hands later copies to the GPU one at a time, which is slower for small ones. Use it if their
  // GPU memory may have been freed, which then gives an error and no crash.
  void StopBatching() { batching_ = false; }

  // Waits until every GPU copy that this copier has started is done.
  absl::Status Finish();

  // Returns an error that names the tensor `key` if any cast so far has met a number that is too
  // large for its target type. `dtype` is that type, for the message.
  absl::Status CheckCasts(const Path* key, DType dtype) const;

 private:
  // Queues a copy on the GPU, as copies of rows. Both regions have the same box and dtype.
  absl::Status Enqueue(const Region& from, const Region& to);
  // Repeats `copy` along `axes`, which are innermost first.
  absl::Status Repeat(RowCopy copy, std::span<const Axis> axes);
  // Hands `batch_` to its GPU.
  absl::Status Flush();
  // Copies by way of `staging_`, where the CPU casts and reorders the elements.
  absl::Status CopyThroughHost(const Region& from, const Region& to);

  CastWatch caster_;
  std::unique_ptr<Buffer> staging_;
  // The copies that `batch_device_` has not been given yet. A call to CUDA for each would take
  // longer than the copy of a small tensor does.
  std::vector<RowCopy> batch_;
  Device* batch_device_ = nullptr;
  bool batching_ = true;
  // The GPUs that Finish must wait for.
  absl::InlinedVector<Device*, 1> busy_;
};

}  // namespace shardkeep
