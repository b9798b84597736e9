// Ranks that are those of an MPI communicator.
#pragma once

#include <mpi.h>

#include <memory>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/comm/communicator.h"

namespace shardkeep {

// Not collective, and gives the same object each time for one `comm`. The first Save or Load that
// uses it duplicates `comm`, so that Shardkeep's messages never meet the caller's; `comm` must live
// until then. MPI is called only from the thread that calls Save or Load.
absl::StatusOr<std::shared_ptr<Communicator>> MpiCommunicator(MPI_Comm comm);

}  // namespace shardkeep
