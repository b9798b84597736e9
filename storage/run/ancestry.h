// How the checkpoints of a run stand to each other: which is the newest, and which replaces which.
//
// Each checkpoint records, for each job, how far it has seen, continued and given up that job's
// checkpoints. So neither question depends on a clock, or on a listing having been complete.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/storage/run.h"

namespace shardkeep {

// Counts the record itself among its own job's checkpoints.
Ancestry::Kinship KinshipOf(const RunRecord& record, uint64_t job);

bool HasSeen(const RunRecord& newer, const RunRecord& older);
// Whether `newer` is `older`, or was trained on from it.
bool Continues(const RunRecord& newer, const RunRecord& older);
// Whether retention may remove `older` in favour of `newer`.
bool Replaces(const RunRecord& newer, const RunRecord& older);

// Sorts oldest first, after those without a sequence number. Returns how many at the end are
// *heads*, which none of the others has seen. Heads are in the order of their steps. There are
// several only if jobs ran at once, or if a job missed a checkpoint.
size_t SortByAge(std::vector<CheckpointInfo>& checkpoints);

// The newest of those that have a sequence number: the head with the highest step. It is an error
// if another head has no ancestor in common with that one, or has turned away from its history.
absl::StatusOr<std::optional<CheckpointInfo>> NewestOf(std::vector<CheckpointInfo> checkpoints);

// DataLoss if a checkpoint has no sound index, and its step is no lower than that of `newest`.
absl::Status RefuseIfNewerIsDamaged(const std::vector<CheckpointInfo>& checkpoints,
                                    const std::optional<CheckpointInfo>& newest);

// The error for evidence that conflicts. Each candidate is a name, with what is known of it.
absl::Status InDoubt(const std::string& reason, const std::vector<std::string>& candidates);
std::string AsCandidate(const CheckpointInfo& info);

}  // namespace shardkeep
