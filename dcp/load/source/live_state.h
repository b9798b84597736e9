// State in the ranks' memory, as the source of a load and the Supply of its exchange. Gather,
// Scatter and Reshard in dcp/load/transfer.cc, and Export in dcp/export/export.cc, take their data
// from a LiveState.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "shardkeep/dcp/exchange/supply.h"
#include "shardkeep/dcp/load/source/load_source.h"
#include "shardkeep/dcp/save/save_plan.h"
#include "shardkeep/dcp/state/captured_state.h"

namespace shardkeep {

// A LiveState has the catalog that a save of the state would write, and each rank serves the pieces
// that it would write.
class LiveState final : public Supply {
 public:
  // Collective. Returns a LiveState of the states of all ranks. `state` is this rank's, and must
  // outlive the result.
  static absl::StatusOr<std::unique_ptr<LiveState>> OfRanks(Operation& operation,
                                                            const State& state,
                                                            const ReplicaRules& rules);
  // Collective. Returns a LiveState of rank 0's state `full`, which must have only whole tensors
  // and must outlive the result. The other ranks' `full` is ignored.
  static absl::StatusOr<std::unique_ptr<LiveState>> OfRank0(Operation& operation,
                                                            const State& full);

  const LoadSource& source() const { return *source_; }

  // Deals with the requests that would write into this state's own memory. Removes from `requests`
  // each one whose target already holds the wanted elements, and returns InvalidArgument if there
  // is any other.
  absl::Status SettleOverlaps(std::vector<ReadRequest>& requests) const;

  bool is_on_rank0() const override { return plan_ == nullptr; }
  int64_t WaveKey(const ReadRequest& request) const override;
  absl::StatusOr<Routes> Route(Operation& operation,
                               std::span<const ReadRequest> requests) override;
  absl::StatusOr<std::vector<Batch>> Accept(std::span<Order> orders) override;
  Region Find(const Portion& portion, const Box& box, std::byte* buffer) const override;
  Device* device() const override { return captured_ ? captured_->device() : nullptr; }

  // Only for OfRanks and OfRank0, which need a public constructor for std::make_unique.
  LiveState(Operation& operation, const State& state) : operation_(operation), state_(state) {}
  LiveState(const LiveState&) = delete;
  LiveState& operator=(const LiveState&) = delete;
  ~LiveState() override;

 private:
  // On rank 0: captures the full state, makes `catalog_`, and fills `subtrees`.
  absl::Status DescribeFull(Subtrees& subtrees);
  const Catalog& catalog() const { return source_->catalog(); }
  // Returns the CapturedState that has the data of `request`, and the number of the leaf in it. The
  // pointer is null if this rank lacks the leaf.
  std::pair<const CapturedState*, int> LeafFor(const ReadRequest& request) const;
  // Returns this rank's region of the requested leaf that contains all of `box`, or null if no
  // region does.
  const Region* RegionFor(const ReadRequest& request, const Box& box) const;

  Operation& operation_;
  const State& state_;
  // This rank's leaves. After OfRank0, null on the other ranks.
  std::shared_ptr<CapturedState> captured_;
  // After OfRanks, the plan that a save would use, which has the catalog. Null after OfRank0.
  std::shared_ptr<const SavePlan> plan_;
  // After OfRank0, the catalog, whose entry k is leaf k of rank 0's state.
  Catalog catalog_;
  // The PerRank values that this rank serves, by entry and writing rank.
  std::map<std::pair<int, int>, const CapturedState*> subtrees_;
  std::unique_ptr<LoadSource> source_;
  // For each Order that Accept was last given, the memory that has its data.
  std::vector<Region> regions_;
};

}  // namespace shardkeep
