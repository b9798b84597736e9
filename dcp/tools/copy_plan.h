// Lists what a copy is to move, and in which order. Copy calls PlanCopy on rank 0.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "shardkeep/proto/calls.pb.h"
#include "shardkeep/storage/location.h"

namespace shardkeep {

// Returns the place at the relative `path` under `top`, or `top` itself for an empty path.
inline Location Below(const Location& top, const std::string& path) {
  return path.empty() ? top : top / path;
}

// The end of the name of a file or a folder that is still being copied.
inline constexpr char kPartialSuffix[] = ".copying";

// Returns where `step` puts the source's `path`.
Location TargetOf(const Location& destination, const proto::CopyStep& step,
                  const std::string& path);

// Returns the error for a file at `copy` that is not the source's.
absl::Status DiffersError(const Location& copy);

// Returns the steps of a copy: the files that make a checkpoint come last in it, and a run's
// checkpoints come oldest first. Changes nothing. Returns NotFound if `source` is neither a
// checkpoint nor a run, and AlreadyExists if `destination` shows to hold something else.
absl::StatusOr<proto::CopyPlan> PlanCopy(const Location& source, const Location& destination);

}  // namespace shardkeep
