// The parts of dcp/communicator.h that all kinds of communicator share, and the choice of the
// default communicator for a call whose option `comm` is null.
#include "shardkeep/dcp/communicator.h"

#include <cstdlib>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/dcp/comm/session.h"

#ifdef SHARDKEEP_WITH_MPI
#include "shardkeep/dcp/comm/mpi.h"
#include "shardkeep/dcp/comm/mpi_library.h"
#endif

namespace shardkeep {

Communicator::Communicator(int rank, int size)
    : rank_(rank), size_(size), session_(std::make_unique<Session>()) {}

Communicator::~Communicator() = default;

std::shared_ptr<Communicator> Communicator::Single() { return Threads(1).front(); }

absl::StatusOr<std::shared_ptr<Communicator>> Communicator::Default() {
#ifdef SHARDKEEP_WITH_MPI
  if (MpiIsInitialised()) return MpiCommunicator(MPI_COMM_WORLD);
#endif
  if (const int launched = LaunchedRanks(); launched > 1) {
    return absl::InvalidArgumentError(absl::StrCat(
        "this process is one of ", launched,
        " that a launcher started, but MPI is not initialised. Call MPI_Init first, or set the ",
        "option `comm`; Communicator::Single() acts alone"));
  }
  thread_local const std::shared_ptr<Communicator> alone = Single();
  return alone;
}

absl::StatusOr<std::shared_ptr<Communicator>> OrDefault(std::shared_ptr<Communicator> comm) {
  if (comm != nullptr) return comm;
  return Communicator::Default();
}

int LaunchedRanks() {
  for (const char* name :
       {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "WORLD_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    const char* value = std::getenv(name);
    if (int count = 0; value != nullptr && absl::SimpleAtoi(value, &count) && count > 1) {
      return count;
    }
  }
  return 1;
}

}  // namespace shardkeep
