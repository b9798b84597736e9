// Reading, checking and delivering the bytes that ReadRequests ask for. Loads, Convert, Verify,
// Diff and the exchange's FileSupply call these functions.
//
// Every block is checked against its checksum. After an error, the requests' regions may hold
// anything.
#pragma once

#include <functional>
#include <span>

#include "absl/status/status.h"
#include "shardkeep/dcp/pipeline/read_plan.h"
#include "shardkeep/dcp/pipeline/workers.h"

namespace shardkeep {

// Runs the tasks of `plan` on the threads of `workers`, and advances their progress. `caster` is
// needed only for casts.
absl::Status ReadInParallel(CheckpointReader& checkpoint, const ReadPlan& plan, Workers& workers,
                            const Caster* caster = nullptr);

// A function that is shown some whole elements of a request, as they are in the file and at any
// alignment. It is called from several threads at once, in any order.
using Viewer = std::function<void(const ReadRequest&, std::span<const std::byte> elements)>;

// Does what ReadInParallel does for requests whose regions have no memory, and shows each of their
// elements to `viewer` once. What a request wants must be contiguous in its piece.
absl::Status ViewInParallel(CheckpointReader& checkpoint, const ReadPlan& plan, Workers& workers,
                            const Viewer& viewer);

// Plans and reads `requests` on the calling thread, with one buffer. For use within a worker's
// task.
absl::Status ReadHere(CheckpointReader& checkpoint, std::span<const ReadRequest> requests,
                      const Caster* caster = nullptr);

// Reads and checks all the bytes of `task`, and puts them at `out` as they are in the file. The
// regions of the task's requests are not filled.
absl::Status ReadBlocks(CheckpointReader& checkpoint, const ReadTask& task, std::byte* out);

}  // namespace shardkeep
