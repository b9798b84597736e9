// The steps that Save, SaveAsync and Checkpointer::Save have in common. Each of them makes a
// SaveCall, and passes it to SaveNow (a blocking save) or SaveInBackground (a background save).
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "shardkeep/dcp/async.h"
#include "shardkeep/dcp/comm/session.h"
#include "shardkeep/dcp/pipeline/timeline.h"
#include "shardkeep/dcp/save/commit_rounds.h"
#include "shardkeep/dcp/save/increment.h"
#include "shardkeep/dcp/save/local_target.h"
#include "shardkeep/dcp/state/captured_state.h"

namespace shardkeep {

// The arguments of one save, with what has been found out before its operation starts.
struct SaveCall {
  // Collective. Waits for the communicator's last background save, and returns the SaveCall of a
  // new save. If the save in `slot` failed and some rank has not been told yet, or it missed a
  // deadline, returns that save's error instead. A null `slot` means the session's slot for saves
  // without a Checkpointer.
  static absl::StatusOr<SaveCall> Begin(SaveOptions options,
                                        std::unique_ptr<Destination> destination,
                                        SharedSlot<PendingSave>* slot = nullptr);
  // Collective. Begins a save without a Checkpointer, into the folder `location`.
  static absl::StatusOr<SaveCall> Begin(const SaveOptions& options, const Location& location) {
    return Begin(options, InFolder(location, {.overwrite = options.overwrite,
                                              .as_dcp = options.as_dcp,
                                              .on_committed = options.on_committed}));
  }

  // The caller's options. Begin fills in `comm` if it was null.
  SaveOptions options;
  std::unique_ptr<Destination> destination;
  Timeline timeline;
  // Where SaveInBackground puts the PendingSave, so that its owner's next save can report a
  // failure.
  SharedSlot<PendingSave>* slot = nullptr;
  // An error that this rank has found so far, such as a bad option. The save raises it inside its
  // operation, so that every rank gets it.
  absl::Status local_error;
  // Further arguments that all ranks must agree on, besides the destination and the options.
  NamedValues terms;
  // What this rank remembers of earlier saves, if the save is incremental. Otherwise null.
  std::shared_ptr<SaveHistory> history;
  // The local tier, if the save is to try that before `destination`. Otherwise null.
  std::unique_ptr<LocalTarget> local;
  // Whether the caller leaves the state alone until the save has ended.
  bool is_blocking = false;
};

// Collective. Saves `state`, and returns once the checkpoint is committed or the save has failed.
absl::StatusOr<SaveReport> SaveNow(SaveCall call, const State& state);

// A function that runs on the background thread when a save has ended, with the save's result and a
// communicator that it may use. If it returns an error, which must be the same on every rank, that
// error becomes the save's result. If the background save cannot even start, the function runs on
// the caller's thread, and its error is ignored.
using Epilogue = std::function<absl::Status(const std::shared_ptr<Communicator>&,
                                            const absl::StatusOr<SaveReport>&)>;

// Collective. Starts a background save of `state`, and returns as soon as SaveAsync may (see
// dcp/async.h). `epilogue` may be null.
absl::StatusOr<std::shared_ptr<PendingSave>> SaveInBackground(SaveCall call, State state,
                                                              Epilogue epilogue = nullptr);

// Waits for the communicator's background save, and frees what is kept for later calls: the
// SnapshotMemory, pinned and GPU memory, and Shardkeep's own NCCL communicator.
absl::Status FreeSnapshot(Communicator& comm);
// Gets the SnapshotMemory ready, behind the caller's work, for a save of the state that the
// communicator has last loaded. `limit` is the option `snapshot_memory`.
void PrepareSnapshot(Communicator& comm, std::optional<int64_t> limit);

// A save that the ranks have agreed on, and that has not touched the destination yet.
struct PlannedSave {
  // Collective, and ends with a round. Checks that the ranks agree on the arguments, plans the
  // save, and checks the destination. `name` is the name of the call, such as "Save". Adds the
  // entries whose copies differ to `report`.
  static absl::StatusOr<PlannedSave> Make(Operation& operation, const std::string& name,
                                          SaveCall& call, const CapturedState& captured,
                                          SaveReport& report);

  // For an incremental save, within the `write` of Finish: reuses what it can, and points `writer`
  // at a writer of the rest, unless that is everything. `source` gives the bytes of `output`.
  absl::Status Reuse(Operation& operation, const SaveCall& call, const RecordSource& source);
  // A `write` for Finish, which reuses what it can, and writes the rest from `source`.
  absl::Status WriteAll(Operation& operation, const SaveCall& call, const RecordSource& source);
  // Collective. Does what CommitRounds::Finish does, or commits in the local tier.
  absl::Status Finish(Operation& operation, const SaveCall& call, Operation::Step write,
                      SaveReport& report);

  // Returns whether the save looks for files to reuse.
  bool IsIncremental(const SaveCall& call) const { return call.history != nullptr && !is_local; }

  CommitRounds commit;
  Index index;
  // The records that this rank writes, and the shard files that they are divided into.
  std::unique_ptr<CapturedState::Output> output;
  std::vector<FilePlan> files;
  uint64_t catalog_checksum = 0;
  std::unique_ptr<Increment> increment;
  // The writer of this rank's files. `commit` owns it or, if `is_local`, the call's LocalTarget.
  FileWriter* writer = nullptr;
  bool is_local = false;
};

}  // namespace shardkeep
