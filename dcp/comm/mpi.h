// Ranks that are those of an MPI communicator.
#pragma once

#include <mpi.h>

#include <memory>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/communicator.h"

namespace shardkeep {

// Not collective, and gives the same object each time for one `comm`, which must live as long as
// that is used. MPI is called only from the thread that makes a collective call.
//
// The first such call duplicates `comm`, so that Shardkeep's messages never meet the caller's. The
// tag 32767 on `comm` itself is reserved: the ranks use it instead if one is late for that call.
absl::StatusOr<std::shared_ptr<Communicator>> MpiCommunicator(MPI_Comm comm);

}  // namespace shardkeep
