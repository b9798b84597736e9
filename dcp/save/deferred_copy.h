// Letting a save go on reading an optimizer's tensors after its call has returned.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/pipeline/buffer.h"
#include "shardkeep/dcp/state/captured_state.h"

namespace shardkeep {

class DeferredCopy {
 public:
  // On the caller's thread. Marks as steady the leaves that only an optimizer's step changes, and
  // as many of the others as it can copy into one buffer. `captured` must outlive the result.
  static absl::StatusOr<DeferredCopy> Make(CapturedState& captured);

  // Whether every tensor and value is steady, so that the call need not wait for the plan.
  bool complete() const { return complete_; }

  // FailedPrecondition if one of an optimizer's tensors has changed since.
  absl::Status Check() const;

 private:
  // The first and the last element. They give away writes that bypass the version counter, such as
  // those through `tensor.data()` that LibTorch's SGD makes.
  using Sample = std::array<std::byte, 32>;

  struct Watched {
    const Leaf* leaf = nullptr;
    const Path* inside = nullptr;
    std::unique_ptr<Watch> watch;
    Sample sample;
  };

  DeferredCopy() = default;

  static Sample SampleOf(const Leaf& leaf);
  absl::Status CopySmallest(std::vector<Leaf*> leaves, Device* device);

  std::vector<Watched> watched_;
  std::optional<Buffer> copies_;
  bool complete_ = true;
};

}  // namespace shardkeep
