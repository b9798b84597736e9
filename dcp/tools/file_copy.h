// Copies one file between any two stores, through the pipeline of a save. Copy calls these
// functions. Each advances the workers' progress by the size of the file, and expects nothing.
#pragma once

#include "absl/status/statusor.h"
#include "shardkeep/base/checksum.h"
#include "shardkeep/dcp/pipeline/workers.h"
#include "shardkeep/storage/location.h"

namespace shardkeep {

// Writes and syncs `to`, which must be free, with the bytes and the permissions of `from`. Returns
// what HashOfFile gives for those bytes.
absl::StatusOr<WideHash> CopyFile(const Location& from, const Location& to, Workers& workers);

// Reads a file from its store, past any cache, and returns a hash of it.
absl::StatusOr<WideHash> HashOfFile(const Location& file, Workers& workers);

}  // namespace shardkeep
