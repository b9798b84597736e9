// Compares the checkpoints of a run: which is the newest, and which replaces which. RunSurvey
// chooses the newest with these functions, and Lineage, RunFolder and retention.cc decide what may
// be pruned.
//
// Each checkpoint records, for each job, up to which sequence number it has seen, continued and
// given up that job's checkpoints. So neither question depends on a clock, or on a listing having
// been complete.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/storage/run.h"

namespace shardkeep {

// Returns how `record` relates to the checkpoints of `job`. For its own job, a record has seen the
// earlier checkpoints, and continues those and itself.
Ancestry::Kinship KinshipOf(const RunRecord& record, uint64_t job);

// Returns whether the job that saved `newer`, or a job that it continues, knew of `older`.
bool HasSeen(const RunRecord& newer, const RunRecord& older);
// Returns whether `newer` is `older`, or was trained on from it.
bool Continues(const RunRecord& newer, const RunRecord& older);
// Returns whether retention may remove `older` in favour of `newer`: either `newer` continues it
// and has no lower step, or a rollback has given it up.
bool Replaces(const RunRecord& newer, const RunRecord& older);

// Sorts `checkpoints` oldest first, beginning with those that have no sequence number. Returns how
// many at the end are heads: checkpoints that none of the others has seen. Heads are in the order
// of their steps. There are several only if jobs ran at once, or if a job missed a checkpoint.
size_t SortByAge(std::vector<CheckpointInfo>& checkpoints);

// Returns the newest checkpoint that has a sequence number, which is the head with the highest
// step, or nullopt if none has a number. Returns the error of InDoubt if another head has no
// ancestor in common with that one, or saw some of its ancestors and chose not to continue them.
absl::StatusOr<std::optional<CheckpointInfo>> NewestOf(std::vector<CheckpointInfo> checkpoints);

// Returns DataLoss if a checkpoint's index is damaged or missing and its step is no lower than that
// of `newest`, or there is no `newest`.
absl::Status RefuseIfNewerIsDamaged(const std::vector<CheckpointInfo>& checkpoints,
                                    const std::optional<CheckpointInfo>& newest);

// Returns the FailedPrecondition error for a run whose newest checkpoint cannot be decided. Each of
// `candidates` is a checkpoint's name, with what is known of it.
absl::Status InDoubt(const std::string& reason, const std::vector<std::string>& candidates);
// Returns a checkpoint's quoted name and its step, for InDoubt.
std::string AsCandidate(const CheckpointInfo& info);

}  // namespace shardkeep
