// The commands of shardkeep_test_job that save in the background: repeat, leave, fork, fill-run and
// endless. job.cc calls them, and describes each in its opening comment.
#pragma once

#include "absl/status/status.h"
#include "programs/figures.h"

namespace shardkeep::testing {

absl::Status Repeat(const Arguments& arguments, int rank, int ranks);
absl::Status Leave(const Arguments& arguments, int rank, int ranks);
absl::Status Fork(const Arguments& arguments, int rank, int ranks);
absl::Status FillRun(const Arguments& arguments, int rank, int ranks);
absl::Status Endless(const Arguments& arguments, int rank, int ranks);

}  // namespace shardkeep::testing
