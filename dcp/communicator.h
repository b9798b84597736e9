// Communicator: the ranks of a job, and the means to reach them. Users pass one as the option
// `comm` of a collective call, and the engine's Operation sends its messages through it. dcp/comm/
// has the implementations for MPI, sockets and threads.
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

// One rank's connection to the other ranks. Keep one communicator for the life of the job: it holds
// the cached plans, and the connections and the memory of background saves.
class Communicator {
 public:
  // Returns the communicator of MPI_COMM_WORLD if MPI is initialised, and otherwise one for this
  // process alone. Returns an error if a launcher started several ranks and MPI is not initialised,
  // since each rank would save as if it were the only one.
  static absl::StatusOr<std::shared_ptr<Communicator>> Default();

  // Returns a new communicator for a job of one rank.
  static std::shared_ptr<Communicator> Single();

  // Returns the communicators, in rank order, of a job whose ranks are `size` threads of this
  // process. Give one to each thread.
  static std::vector<std::shared_ptr<Communicator>> Threads(int size);

  virtual ~Communicator();

  int rank() const { return rank_; }
  int size() const { return size_; }

  // The members below are for those who implement a communicator. They are used only on the thread
  // that made the collective call. No function but Wait may block. Messages from one rank to
  // another must keep their order.

  struct Message {
    int from = 0;
    std::string bytes;
  };

  // Starts sending one message to rank `to`.
  virtual absl::Status Send(int to, std::shared_ptr<const std::string> bytes) = 0;
  // Returns the next message that has arrived, or nullopt if there is none. Also makes progress on
  // earlier sends.
  virtual absl::StatusOr<std::optional<Message>> Poll() = 0;
  // Returns whether every message that was sent will arrive without further calls of Poll.
  virtual bool AllSent() const = 0;
  // Sleeps for at most `longest`, and less if a message may have come.
  virtual void Wait(std::chrono::microseconds longest) = 0;
  // Called when a rank is overdue. A communicator that carries nothing until every rank has joined,
  // as MPI's does in its first call, must then find another way to carry messages, so that the
  // error can name the late rank. Returns whether the communicator had to change its way.
  virtual bool Insist() { return false; }

  // Returns the transport for tensors in host memory, which the communicator owns. Null if the
  // communicator is only ever used for saving.
  virtual Transport* transport() = 0;
  // Returns a second such transport, for sends and receives only, which another thread may use
  // while the first is in use. The local tier's mirrors travel on it. Call only after a round.
  virtual absl::StatusOr<Transport*> background_transport() {
    return absl::UnimplementedError("this communicator cannot carry mirrors in the background");
  }

  // Returns what the engine keeps on this communicator from one call to the next.
  Session& session() { return *session_; }

 protected:
  Communicator(int rank, int size);

 private:
  int rank_;
  int size_;
  std::unique_ptr<Session> session_;
};

// Internal. Returns `comm`, or Communicator::Default() if `comm` is null.
absl::StatusOr<std::shared_ptr<Communicator>> OrDefault(std::shared_ptr<Communicator> comm);

// Internal. Returns the number of ranks that mpirun, srun or torchrun started, as their environment
// variables tell it, or 1 without a launcher.
int LaunchedRanks();

}  // namespace shardkeep
