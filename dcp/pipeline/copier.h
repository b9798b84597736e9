// Copying between regions in any memory: the host's, or a GPU's.
#pragma once

#include <memory>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "shardkeep/dcp/pipeline/buffer.h"
#include "shardkeep/dcp/pipeline/region.h"
#include "shardkeep/planner/path.h"

namespace shardkeep {

// Passes casts on, and remembers whether one has overflowed.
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

// For one worker thread. Copies that involve a GPU may be under way until Finish, or until the
// copier is destroyed, and their memory must stay in place that long.
//
// No kernels are used. What a GPU's copy engine cannot do well, which is casting, reordering and
// reaching memory that is not pinned, is done on the host, in one more buffer.
class Copier {
 public:
  // `caster` is needed only for casts.
  explicit Copier(const Caster* caster = nullptr) : caster_(caster) {}
  Copier(const Copier&) = delete;
  Copier& operator=(const Copier&) = delete;
  // Only an error leaves anything to wait for, and it is the one to report.
  ~Copier() { Finish().IgnoreError(); }

  // As the functions in region.h. `in` and `out` lie in a Buffer of the host's.
  absl::Status Copy(const Box& box, const Region& from, const Region& to);
  absl::Status Pack(const Region& from, const Box& piece, Range elements, std::byte* out,
                    Reuse reuse = Reuse::kSoon);
  absl::Status Unpack(const std::byte* in, DType dtype, const Box& piece, Range elements,
                      const Region& to);

  absl::Status Finish();

  // An error that names the tensor `key` if a number has been too large for `dtype`.
  absl::Status CheckCasts(const Path* key, DType dtype) const;

 private:
  absl::Status Enqueue(const Region& from, const Region& to);
  absl::Status CopyThroughHost(const Region& from, const Region& to);

  CastWatch caster_;
  std::unique_ptr<Buffer> staging_;
  absl::InlinedVector<Device*, 1> busy_;
};

}  // namespace shardkeep
