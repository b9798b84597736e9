// What Save, SaveAsync and a Checkpointer have in common.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "shardkeep/dcp/async.h"
#include "shardkeep/dcp/comm/session.h"
#include "shardkeep/dcp/pipeline/timeline.h"
#include "shardkeep/dcp/save/commit_rounds.h"
#include "shardkeep/dcp/state/captured_state.h"

namespace shardkeep {

struct SaveCall {
  // Collective. Waits for the communicator's last save. An error is that of the save in `slot`, of
  // which some rank had not been told. A null `slot` is the one for saves without a Checkpointer.
  static absl::StatusOr<SaveCall> Begin(SaveOptions options,
                                        std::unique_ptr<Destination> destination,
                                        SharedSlot<PendingSave>* slot = nullptr);

  // With a communicator.
  SaveOptions options;
  std::unique_ptr<Destination> destination;
  Timeline timeline;
  // Where a background save is left for its owner's next call.
  SharedSlot<PendingSave>* slot = nullptr;
  // An error of this rank's so far, which the save will make every rank's.
  absl::Status trouble;
  // What the ranks must agree on, besides the destination and the options.
  NamedValues terms;
};

// Collective.
absl::StatusOr<SaveReport> SaveNow(SaveCall call, const State& state);

// Runs on the background thread when a save has ended, with a communicator that it may use. An
// error, which must be the same on every rank, becomes the result of a save that had succeeded.
using Epilogue = std::function<absl::Status(const std::shared_ptr<Communicator>&,
                                            const absl::StatusOr<SaveReport>&)>;

// Collective. As SaveAsync.
absl::StatusOr<std::shared_ptr<PendingSave>> SaveBehind(SaveCall call, State state,
                                                        Epilogue epilogue = nullptr);

// Waits for the communicator's background save, and frees the memory that is kept for the next.
absl::Status FreeSnapshot(Communicator& comm);

// A save that the ranks have agreed on, and that has not touched the destination yet.
struct PlannedSave {
  // Collective, and ends with a round. `name` is the call's.
  static absl::StatusOr<PlannedSave> Make(Operation& operation, const std::string& name,
                                          SaveCall& call, const CapturedState& captured,
                                          SaveReport& report);

  CommitRounds commit;
  Index index;
  std::unique_ptr<CapturedState::Output> output;
  std::vector<FilePlan> files;
};

}  // namespace shardkeep
