// Ranks that are those of an MPI communicator.
#pragma once

#include <mpi.h>

#include <memory>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/comm/communicator.h"

namespace shardkeep {

// Not collective, and gives the same object each time for one `comm`. The first collective call
// that uses it duplicates `comm`, so that Shardkeep's messages never meet the caller's; `comm` must
// live until then. Only if a rank misses the deadline for that call do the others talk on `comm`
// itself, with the tag 32767, to name it. MPI is called only from the thread that makes the call.
absl::StatusOr<std::shared_ptr<Communicator>> MpiCommunicator(MPI_Comm comm);

}  // namespace shardkeep
