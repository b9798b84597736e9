// Lets a deferred save go on reading an optimizer's tensors after its call has returned.
// save_async.cc makes a DeferredCopy when the option `deferred` is set.
//
// A leaf is steady if its bytes will stay as they are until the save has copied them. Parameters
// and optimizer state are steady, because the user calls WaitStaged before the next optimizer step.
// Other tensors become steady by being copied at once.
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
  // Marks as steady the leaves that only an optimizer's step changes, and starts to watch them.
  // Copies as many of the other tensors as fit into one buffer, smallest first, and marks those as
  // steady too. Call on the thread that called the save. `captured` must outlive the result.
  static absl::StatusOr<DeferredCopy> Make(CapturedState& captured);

  // Returns whether every tensor and value is steady, so that the save's call can return without
  // waiting for the plan.
  bool complete() const { return complete_; }

  // Returns FailedPrecondition if one of an optimizer's tensors has changed since Make.
  absl::Status Check() const;

 private:
  // The bytes of the first and the last element of a leaf's first region, or zeros for a GPU
  // tensor. Comparing them reveals writes that bypass the version counter, such as those that
  // LibTorch's SGD makes through `tensor.data()`.
  using Sample = std::array<std::byte, 32>;

  struct Watched {
    const Leaf* leaf = nullptr;
    // The path of the PerRank that holds the leaf, or null if the leaf is in none.
    const Path* inside = nullptr;
    std::unique_ptr<Watch> watch;
    Sample sample;
  };

  DeferredCopy() = default;

  static Sample SampleOf(const Leaf& leaf);
  // Copies the smallest of `leaves` into `copies_` until it is full, and points their regions at
  // the copies.
  absl::Status CopySmallest(std::vector<Leaf*> leaves, Device* device);

  std::vector<Watched> watched_;
  std::optional<Buffer> copies_;
  bool complete_ = true;
};

}  // namespace shardkeep
