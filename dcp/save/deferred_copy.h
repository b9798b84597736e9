// Lets a background save return before it has copied the state to host memory. save_async.cc makes
// a DeferredCopy when the option `deferred` or `device_memory` is set.
//
// A leaf is steady if its bytes will stay as they are until the save has copied them. In a deferred
// save, parameters and optimizer state are steady, because the user calls WaitStaged before the
// next optimizer step. Other tensors become steady by being copied at once, within their GPU if
// `device_memory` has room.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/pipeline/buffer.h"
#include "shardkeep/dcp/pipeline/region_hasher.h"
#include "shardkeep/dcp/save/device_snapshot.h"
#include "shardkeep/dcp/state/captured_state.h"

namespace shardkeep {

class DeferredCopy {
 public:
  // Copies GPU tensors into `snapshot`, as far as `options.device_memory` allows. With
  // `options.deferred`, marks as steady the other leaves that only an optimizer's step changes, and
  // starts to watch them. Copies as many of the rest as fit into one buffer, smallest first. Call
  // on the thread that called the save. `captured` must outlive the result.
  static absl::StatusOr<DeferredCopy> Make(CapturedState& captured, const SaveOptions& options,
                                           DeviceSnapshot& snapshot);

  // Returns whether every tensor and value is steady, so that the save's call can return without
  // waiting for the plan.
  bool complete() const { return complete_; }

  // Returns whether the save will read any of the caller's tensors.
  bool reads_caller() const { return !complete_ || !watched_.empty(); }

  // Returns FailedPrecondition if one of an optimizer's tensors is known to have changed since
  // Make.
  absl::Status Check() const;
  // Returns FailedPrecondition if the bits of such a tensor on a GPU have changed, which notices
  // the steps of a CUDA graph too. Call once, on the save's thread, when it has copied them.
  absl::Status CheckOnGpus();
  // Lets go of what CheckOnGpus needs, on the save's thread.
  void DropHashes() { before_ = nullptr; }

 private:
  // The bytes of the first and the last element of a leaf's first region, or zeros for a GPU
  // tensor. Comparing them reveals writes that bypass the version counter, such as those that
  // LibTorch's SGD makes through `tensor.data()`.
  using Sample = std::array<std::byte, 32>;

  struct Watched {
    Leaf* leaf = nullptr;
    // The path of the PerRank that holds the leaf, or null if the leaf is in none.
    const Path* inside = nullptr;
    std::unique_ptr<Watch> watch;
    Sample sample;
  };

  DeferredCopy() = default;

  static Sample SampleOf(const Leaf& leaf);
  // Copies the smallest of `leaves` into `copies_` until it is full, and points their regions at
  // the copies.
  absl::Status CopySmallest(std::vector<Leaf*> leaves);
  // Adds the regions of the watched leaves that lie on GPUs to `hasher`, and queues its work.
  absl::Status HashWatched(RegionHasher& hasher) const;

  std::vector<Watched> watched_;
  // The hashes of those regions at the time of Make.
  std::unique_ptr<RegionHasher> before_;
  std::optional<Buffer> copies_;
  bool complete_ = true;
};

}  // namespace shardkeep
