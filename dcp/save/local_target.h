// How a save reaches the local tier, which it tries before its Destination. PlannedSave calls this
// interface, and dcp/tier/local_save.cc implements it.
#pragma once

#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/comm/operation.h"
#include "shardkeep/dcp/state/captured_state.h"
#include "shardkeep/storage/native/footer.h"

namespace shardkeep {

// For one save. All functions are collective. Begin and Finish return a *refusal*, which is the
// same on every rank: why the tier cannot take the save, or an empty text if it can.
class LocalTarget {
 public:
  virtual ~LocalTarget() = default;

  // Reserves room for this rank's `files`, whose records are those of `output`. `output` must
  // outlive Finish.
  virtual absl::StatusOr<std::string> Begin(Operation& operation, uint64_t save_id,
                                            std::span<const FilePlan> files,
                                            const CapturedState::Output& output) = 0;
  // Returns the writer of those files. Only after a Begin without a refusal.
  virtual FileWriter& writer() = 0;
  // Calls `write`, which must do all of the writer's tasks, and then mirrors and commits the files
  // with the serialized `catalog`, which only rank 0 passes. Completes `report`.
  virtual absl::StatusOr<std::string> Finish(Operation& operation, const std::string& catalog,
                                             uint64_t catalog_checksum, Operation::Step write,
                                             SaveReport& report) = 0;

  // After a refusal, waits until the tier has stopped writing to the Destination's run folder.
  virtual absl::Status GiveWay(Operation& operation) = 0;
};

}  // namespace shardkeep
