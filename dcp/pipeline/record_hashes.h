// Hashes the bytes of records without writing them. An incremental save (dcp/save/increment.cc)
// finds by these hashes which records have not changed.
#pragma once

#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/pipeline/writer.h"

namespace shardkeep {

// Returns a hash of the bytes of each of `wanted`, whose `out` is ignored. A hash depends on
// nothing but those bytes. docs/format.md defines it.
absl::StatusOr<std::vector<WideHash>> HashRecords(const RecordSource& source,
                                                  std::span<const Fragment> wanted,
                                                  Workers& workers);

}  // namespace shardkeep
