// The commands of shardkeep_test_job that move tensors between ranks (random-move, rchar, huge,
// budget and stream), and gpus. job.cc calls them, and describes each in its opening comment.
#pragma once

#include "absl/status/status.h"
#include "programs/figures.h"

namespace shardkeep::testing {

absl::Status RandomMoves(const Arguments& arguments, int rank);
absl::Status CountReads(const Arguments& arguments, int rank, int ranks);
absl::Status Huge(int rank);
absl::Status Budget(const Arguments& arguments, int rank, int ranks);
absl::Status FailInStream(const Arguments& arguments, int rank, int ranks);
absl::Status PrintGpus();

}  // namespace shardkeep::testing
