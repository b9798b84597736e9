// The ranks of a job, and the means to reach them.
#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/transport.h"

namespace shardkeep {

struct Session;

// Keep one for the life of the job: it holds the cached plans, the NCCL communicator, and the
// memory of background saves.
class Communicator {
 public:
  // MPI_COMM_WORLD if MPI is initialised, else this process alone. An error if a launcher started
  // several ranks and MPI is not initialised, since each would save as if it were the only one.
  static absl::StatusOr<std::shared_ptr<Communicator>> Default();

  // A job of one rank.
  static std::shared_ptr<Communicator> Single();

  // A job whose ranks are threads of this process. Give one communicator to each.
  static std::vector<std::shared_ptr<Communicator>> Threads(int size);

  virtual ~Communicator();

  int rank() const { return rank_; }
  int size() const { return size_; }

  // The rest is for those who implement a communicator. It is used only on the thread that made the
  // collective call. No function but Wait may block. Messages from one rank to another keep their
  // order.

  struct Message {
    int from = 0;
    std::string bytes;
  };

  virtual absl::Status Send(int to, std::shared_ptr<const std::string> bytes) = 0;
  // Also moves earlier sends along.
  virtual absl::StatusOr<std::optional<Message>> Poll() = 0;
  // Whether everything sent will arrive without further calls.
  virtual bool AllSent() const = 0;
  // Sleeps for at most `longest`, and less if a message may have come.
  virtual void Wait(std::chrono::microseconds longest) = 0;
  // Called when a rank is overdue. A communicator that carries nothing until every rank has joined
  // now finds another way, so that the late rank can be named. Returns whether it had to.
  virtual bool Insist() { return false; }

  // For tensors in host memory. Null if it is only ever used for saving.
  virtual Transport* transport() = 0;

  Session& session() { return *session_; }

 protected:
  Communicator(int rank, int size);

 private:
  int rank_;
  int size_;
  std::unique_ptr<Session> session_;
};

// The rest is internal. `comm`, or the default one for null.
absl::StatusOr<std::shared_ptr<Communicator>> OrDefault(std::shared_ptr<Communicator> comm);

// The number of ranks that mpirun, srun or torchrun started, or 1.
int LaunchedRanks();

}  // namespace shardkeep
