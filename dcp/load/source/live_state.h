// State in the ranks' memory, as the origin and the supply of a load.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "shardkeep/dcp/exchange/supply.h"
#include "shardkeep/dcp/load/source/load_source.h"
#include "shardkeep/dcp/save/save_plan.h"
#include "shardkeep/dcp/state/captured_state.h"

namespace shardkeep {

// It has the catalog that a save would write, and each rank serves the pieces that it would write.
class LiveState final : public Supply {
 public:
  // Collective. The states of all ranks, which must outlive the result.
  static absl::StatusOr<std::unique_ptr<LiveState>> OfRanks(Operation& operation,
                                                            const State& state,
                                                            const ReplicaRules& rules);
  // Collective. Rank 0's state, of whole tensors.
  static absl::StatusOr<std::unique_ptr<LiveState>> OfRank0(Operation& operation,
                                                            const State& full);

  const LoadSource& source() const { return *source_; }

  // Drops the requests whose memory is this state's, and holds what they want. Refuses any other
  // that shares memory with it.
  absl::Status SettleOverlaps(std::vector<ReadRequest>& requests) const;

  absl::StatusOr<Routes> Route(Operation& operation,
                               std::span<const ReadRequest> requests) override;
  absl::StatusOr<std::vector<Batch>> Accept(std::span<Order> orders) override;
  Region Find(const Portion& portion, const Box& box, std::byte* buffer) const override;
  Device* device() const override { return captured_ ? captured_->device() : nullptr; }

  LiveState(Operation& operation, const State& state) : operation_(operation), state_(state) {}
  LiveState(const LiveState&) = delete;
  LiveState& operator=(const LiveState&) = delete;
  ~LiveState() override;

 private:
  absl::Status DescribeFull(Subtrees& subtrees);
  const Catalog& catalog() const { return source_->catalog(); }
  // The snapshot and the number of this rank's leaf for a request, if it has one.
  std::pair<const CapturedState*, int> LeafFor(const ReadRequest& request) const;
  // This rank's region with the elements of a request in `box`, or null.
  const Region* RegionFor(const ReadRequest& request, const Box& box) const;

  Operation& operation_;
  const State& state_;
  std::shared_ptr<CapturedState> captured_;
  // For the states of all ranks. Otherwise entries are rank 0's leaves, in `catalog_`.
  std::shared_ptr<const SavePlan> plan_;
  Catalog catalog_;
  // By entry and writer.
  std::map<std::pair<int, int>, const CapturedState*> subtrees_;
  std::unique_ptr<LoadSource> source_;
  // By order.
  std::vector<Region> regions_;
};

}  // namespace shardkeep
