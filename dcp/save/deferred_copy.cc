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

// Runs `work`, on a thread of its own if it may use a GPU, as only Shardkeep's own threads may.
absl::Status AwayFromCaller(bool uses_gpu, absl::FunctionRef<absl::Status()> work) {
  return uses_gpu ? std::async(std::launch::async, work).get() : work();
}

// Takes the snapshot of the leaves on GPUs. Those that an optimizer steps come last, since they can
// be read later if there is no room for them.
absl::Status TakeSnapshot(const std::vector<FlatState*>& states,
                          const absl::flat_hash_set<const std::byte*>& stepped, int64_t limit,
                          DeviceSnapshot& snapshot) {
  std::vector<Leaf*> leaves;
  for (FlatState* flat : states) {
    for (Leaf& leaf : flat->leaves) {
      if (!leaf.regions.empty() && leaf.view.device != nullptr && leaf.tied_to < 0)
        leaves.push_back(&leaf);
    }
  }
  if (leaves.empty()) return absl::OkStatus();
  std::ranges::stable_partition(leaves,
                                [&](Leaf* leaf) { return !stepped.contains(leaf->view.data); });
  SK_RETURN_IF_ERROR(AwayFromCaller(true, [&] { return snapshot.Take(leaves, limit); }));
  for (FlatState* flat : states) {
    for (Leaf& leaf : flat->leaves) {
      if (leaf.tied_to < 0 || !flat->leaves[leaf.tied_to].steady) continue;
      leaf.regions = flat->leaves[leaf.tied_to].regions;
      leaf.steady = true;
    }
  }
  return absl::OkStatus();
}

absl::Status ChangedError(const Path* inside, const Leaf& leaf) {
  return absl::FailedPreconditionError(
      Quoted(Under(inside, leaf.path)) +
      " changed during a deferred save. Call WaitStaged (wait_staged in Python) first");
}

}  // namespace

absl::StatusOr<DeferredCopy> DeferredCopy::Make(CapturedState& captured, const SaveOptions& options,
                                                DeviceSnapshot& snapshot) {
  const std::vector<FlatState*> states = captured.FlatStates();
  absl::flat_hash_set<const std::byte*> stepped;
  if (options.deferred) {
    SK_ASSIGN_OR_RETURN(stepped, FindStepped(states));
  }
  if (options.device_memory) {
    SK_RETURN_IF_ERROR(TakeSnapshot(states, stepped, *options.device_memory, snapshot));
  }

  DeferredCopy made;
  made.complete_ = !captured.HasLentBytes();
  std::vector<Leaf*> others;
  bool uses_gpu = false;
  for (FlatState* flat : states) {
    for (Leaf& leaf : flat->leaves) {
      if (leaf.regions.empty() || leaf.steady) continue;
      uses_gpu |= leaf.view.device != nullptr;
      std::unique_ptr<Watch> watch = stepped.contains(leaf.view.data) && leaf.further.empty()
                                         ? leaf.array->StartWatch()
                                         : nullptr;
      leaf.steady = watch != nullptr;
      if (leaf.steady) {
        made.watched_.push_back({&leaf, flat->inside, std::move(watch), SampleOf(leaf)});
      } else {
        others.push_back(&leaf);
      }
    }
  }
  SK_RETURN_IF_ERROR(AwayFromCaller(uses_gpu, [&]() -> absl::Status {
    SK_RETURN_IF_ERROR(made.CopySmallest(std::move(others)));
    auto hasher = std::make_unique<RegionHasher>();
    SK_RETURN_IF_ERROR(made.HashWatched(*hasher));
    made.before_ = std::move(hasher);
    return absl::OkStatus();
  }));
  // From now on the trainer runs beside the save, and may free a tensor.
  for (const Watched& one : made.watched_) {
    for (Region& region : one.leaf->regions) region.may_vanish = region.device != nullptr;
  }
  for (const FlatState* flat : states) {
    for (const auto& [device, stream] : flat->streams) SK_RETURN_IF_ERROR(device->Lead(stream));
  }
  return made;
}

absl::Status DeferredCopy::HashWatched(RegionHasher& hasher) const {
  for (const Watched& one : watched_) {
    for (const Region& region : one.leaf->regions) {
      if (region.device != nullptr) SK_RETURN_IF_ERROR(hasher.Add(region));
    }
  }
  return hasher.Flush();
}

absl::Status DeferredCopy::CheckOnGpus() {
  if (before_ == nullptr) return absl::OkStatus();
  SK_ASSIGN_OR_RETURN(const std::vector<uint64_t> before,
                      std::exchange(before_, nullptr)->Finish());
  RegionHasher hasher;
  SK_RETURN_IF_ERROR(HashWatched(hasher));
  SK_ASSIGN_OR_RETURN(const std::vector<uint64_t> after, hasher.Finish());
  size_t next = 0;
  for (const Watched& one : watched_) {
    for (const Region& region : one.leaf->regions) {
      if (region.device == nullptr) continue;
      if (before[next] != after[next]) return ChangedError(one.inside, *one.leaf);
      ++next;
    }
  }
  return absl::OkStatus();
}

absl::Status DeferredCopy::CopySmallest(std::vector<Leaf*> leaves) {
  if (leaves.empty()) return absl::OkStatus();
  Device* const device = std::ranges::max(leaves, {}, [](const Leaf* leaf) {
                           return leaf->view.device != nullptr;
                         })->view.device;
  SK_ASSIGN_OR_RETURN(Buffer buffer, Buffer::For(device));
  std::byte* const start = copies_.emplace(std::move(buffer)).data();
  std::ranges::sort(leaves, {}, [](const Leaf* leaf) { return RoomFor(*leaf); });
  size_t count = 0;
  for (int64_t room = kBufferSize; count < leaves.size() && RoomFor(*leaves[count]) <= room;
       ++count) {
    room -= RoomFor(*leaves[count]);
  }
  complete_ &= count == leaves.size();
  leaves.resize(count);
  // With the GPUs' tensors last, only padding lies between their copies.
  std::ranges::stable_partition(leaves,
                                [](const Leaf* leaf) { return leaf->view.device == nullptr; });
  Copier copier;
  copier.OverwriteGaps();
  int64_t used = 0;
  for (Leaf* leaf : leaves) {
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
  return ChangedError(changed->inside, *changed->leaf);
}

}  // namespace shardkeep
