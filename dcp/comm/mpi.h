// A Communicator over an MPI communicator. Communicator::Default uses it for MPI_COMM_WORLD. The
// Python binding and users' programs call it for any communicator of theirs.
#pragma once

#include <mpi.h>

#include <memory>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/communicator.h"

namespace shardkeep {

// Returns the Communicator whose ranks are those of `comm`. Not collective. Every call with one
// `comm` returns the same object, and `comm` must live as long as that object is used. MPI is
// called only from the thread that makes a collective call.
//
// The first collective call duplicates `comm`, so that Shardkeep's messages never meet the
// caller's. The tag 32767 on `comm` itself is reserved: the ranks use it instead of the duplicate
// if a rank is late for that first call.
absl::StatusOr<std::shared_ptr<Communicator>> MpiCommunicator(MPI_Comm comm);

}  // namespace shardkeep
