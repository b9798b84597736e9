// Tensors in host memory, over MPI.
#pragma once

#include <mpi.h>

#include <deque>
#include <vector>

#include "shardkeep/dcp/transport.h"

namespace shardkeep {

class MpiTransport final : public Transport {
 public:
  // Until it is attached, and once it is aborted, it refuses to start anything.
  void Attach(MPI_Comm comm) { comm_ = comm; }

  absl::Status Start(std::vector<Transfer> group) override;
  absl::StatusOr<int> Poll() override;
  bool Abort() override;

 private:
  struct Group {
    std::vector<Transfer> transfers;
    std::vector<MPI_Request> requests;
  };

  MPI_Comm comm_ = MPI_COMM_NULL;
  std::deque<Group> groups_;
};

// An MPI return code as a status.
absl::Status CheckMpi(int code);

}  // namespace shardkeep
