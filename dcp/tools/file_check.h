// Checks one file of a checkpoint against its index and its checksums. Verify and Copy call
// CheckFile.
#pragma once

#include "absl/status/status.h"
#include "shardkeep/dcp/pipeline/workers.h"
#include "shardkeep/storage/checkpoint_reader.h"

namespace shardkeep {

// Divides the file's data into `shares` parts, and reads part number `share` from the store, past
// any cache. Also checks the file's records. Returns DataLoss for damage.
absl::Status CheckFile(CheckpointReader& checkpoint, int file, Workers& workers, int share = 0,
                       int shares = 1);

}  // namespace shardkeep
