#include "shardkeep/dcp/save/deferred_copy.h"

#include <algorithm>
#include <cstring>
#include <future>

#include "absl/container/flat_hash_set.h"
#include "shardkeep/base/bytes.h"
#include "shardkeep/base/status.h"
#include "shardkeep/dcp/pipeline/copier.h"
#include "shardkeep/storage/native/footer.h"

namespace shardkeep {
namespace {

int64_t RoomFor(const Region& region) { return RoundUp(region.bytes(), kPieceAlignment); }

int64_t RoomFor(const Leaf& leaf) {
  int64_t bytes = 0;
  for (const Region& region : leaf.regions) bytes += RoomFor(region);
  return bytes;
}

// Returns the addresses of the tensors that an optimizer's step changes: the parameters and the
// state of every optimizer in `states`.
absl::StatusOr<absl::flat_hash_set<const std::byte*>> FindStepped(
    const std::vector<FlatState*>& states) {
  absl::flat_hash_set<const std::byte*> stepped;
  for (const FlatState* flat : states) {
    for (const FlatState::Object& opened : flat->objects) {
      const std::vector<State::Tensor> parameters = opened.object->SteppedParameters();
      if (parameters.empty()) continue;
      for (const State::Tensor& parameter : parameters) {
        if (parameter == nullptr) continue;
        // A parameter that cannot be opened is not among the leaves, so it can be skipped.
        if (const auto view = parameter->Open(Access::kRead); view.ok()) stepped.insert(view->data);
      }
      for (int64_t i = opened.leaves.start; i < opened.leaves.stop; ++i) {
        stepped.insert(flat->leaves[i].view.data);
      }
    }
  }
  return stepped;
}

}  // namespace

absl::StatusOr<DeferredCopy> DeferredCopy::Make(CapturedState& captured) {
  const std::vector<FlatState*> states = captured.FlatStates();
  SK_ASSIGN_OR_RETURN(const auto stepped, FindStepped(states));
  DeferredCopy deferred_copy;
  deferred_copy.complete_ = !captured.HasLentBytes();
  std::vector<Leaf*> others;
  for (FlatState* flat : states) {
    for (Leaf& leaf : flat->leaves) {
      if (leaf.regions.empty()) continue;
      std::unique_ptr<Watch> watch = stepped.contains(leaf.view.data) && leaf.further.empty()
                                         ? leaf.array->StartWatch()
                                         : nullptr;
      leaf.steady = watch != nullptr;
      if (leaf.steady) {
        deferred_copy.watched_.push_back({&leaf, flat->inside, std::move(watch), SampleOf(leaf)});
      } else {
        others.push_back(&leaf);
      }
    }
  }
  if (others.empty()) return deferred_copy;
  // Only Shardkeep's own threads may copy from a GPU, so such a copy runs on a thread of its own.
  const auto where = captured.device() == nullptr ? std::launch::deferred : std::launch::async;
  const auto copy = [&] {
    return deferred_copy.CopySmallest(std::move(others), captured.device());
  };
  SK_RETURN_IF_ERROR(std::async(where, copy).get());
  return deferred_copy;
}

absl::Status DeferredCopy::CopySmallest(std::vector<Leaf*> leaves, Device* device) {
  SK_ASSIGN_OR_RETURN(Buffer buffer, Buffer::For(device));
  std::byte* const start = copies_.emplace(std::move(buffer)).data();
  std::ranges::sort(leaves, {}, [](const Leaf* leaf) { return RoomFor(*leaf); });
  Copier copier;
  int64_t used = 0;
  for (Leaf* leaf : leaves) {
    if (used + RoomFor(*leaf) > kBufferSize) {
      complete_ = false;
      break;
    }
    for (Region& region : leaf->regions) {
      const Region copy = Region::InBuffer(region.box, start + used, region.dtype);
      SK_RETURN_IF_ERROR(copier.Copy(region.box, region, copy));
      used += RoomFor(region);
      region = copy;
    }
    leaf->steady = true;
  }
  return copier.Finish();
}

DeferredCopy::Sample DeferredCopy::SampleOf(const Leaf& leaf) {
  Sample sample{};
  const Region& region = leaf.regions[0];
  if (region.device != nullptr) return sample;
  const int64_t size = SizeOf(region.dtype);
  std::memcpy(sample.data(), region.data, size);
  std::memcpy(sample.data() + size,
              region.data + (Reach(region.box.shape, region.strides) - 1) * size, size);
  return sample;
}

absl::Status DeferredCopy::Check() const {
  // The samples come first, because a watch that has been asked may let go of the memory.
  auto changed = std::ranges::find_if(
      watched_, [](const auto& one) { return SampleOf(*one.leaf) != one.sample; });
  if (changed == watched_.end()) {
    changed = std::ranges::find_if(watched_, [](const auto& one) { return one.watch->Changed(); });
  }
  if (changed == watched_.end()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      Quoted(Under(changed->inside, changed->leaf->path)) +
      " changed during a deferred save. Call WaitStaged (wait_staged in Python) first");
}

}  // namespace shardkeep
