// The commands of job.cc that move tensors between ranks.
#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"

namespace shardkeep::testing {

using Arguments = std::vector<std::string>;

absl::Status RandomMoves(const Arguments& arguments, int rank);
absl::Status CountReads(const Arguments& arguments, int rank, int ranks);
absl::Status Huge(int rank);
absl::Status Budget(const Arguments& arguments, int rank, int ranks);
absl::Status FailInStream(const Arguments& arguments, int rank, int ranks);
absl::Status PrintGpus();

}  // namespace shardkeep::testing
