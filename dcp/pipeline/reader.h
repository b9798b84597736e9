// Reading, checking and delivering the bytes that requests ask for.
//
// Every block is checked against its checksum. After an error, the regions may hold anything.
#pragma once

#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/pipeline/read_plan.h"
#include "shardkeep/dcp/pipeline/workers.h"

namespace shardkeep {

// On the workers' threads, advancing their progress. `caster` is needed only for casts.
absl::Status ReadInParallel(CheckpointReader& checkpoint, const ReadPlan& plan, Workers& workers,
                            const Caster* caster = nullptr);

// On this thread, with one buffer: for use within a worker's task.
absl::Status ReadHere(CheckpointReader& checkpoint, std::span<const ReadRequest> requests,
                      const Caster* caster = nullptr);

// Puts all the bytes of a task at `out`, whatever its requests' regions are.
absl::Status ReadBlocks(CheckpointReader& checkpoint, const ReadTask& task, std::byte* out);

}  // namespace shardkeep
