// The Transport that moves tensors in host memory over MPI. The communicator in mpi_communicator.cc
// owns two: one for exchanges, and one for the mirrors of the local tier.
#pragma once

#include <deque>
#include <vector>

#include "shardkeep/dcp/comm/mpi_library.h"
#include "shardkeep/dcp/transport.h"

namespace shardkeep {

class MpiTransport final : public Transport {
 public:
  // Transports on one MPI communicator need different tags, and none may have the tag 0.
  explicit MpiTransport(int tag) : tag_(tag) {}

  // Sets the MPI communicator to use. Start fails before Attach is called, and after Abort.
  void Attach(MPI_Comm comm) { comm_ = comm; }

  absl::Status Start(std::vector<Transfer> group) override;
  absl::StatusOr<int> Poll() override;
  bool Abort() override;

 private:
  struct Group {
    std::vector<Transfer> transfers;
    std::vector<MPI_Request> requests;
  };

  int tag_;
  MPI_Comm comm_ = MPI_COMM_NULL;
  // The unfinished groups, oldest first.
  std::deque<Group> groups_;
};

// Returns OK for MPI_SUCCESS, and otherwise Unavailable with MPI's text for `code`.
absl::Status CheckMpi(int code);

}  // namespace shardkeep
