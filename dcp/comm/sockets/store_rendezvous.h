// A communicator for ranks that have nothing in common but a key-value store, as under torchrun.
// The store carries only invitations, and the messages go by sockets.
// python/binding/torch_group.cc makes one for a torch process group.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/communicator.h"

namespace shardkeep {

// A key-value store that all ranks share, such as torch's TCPStore. Its functions may throw.
class RendezvousStore {
 public:
  virtual ~RendezvousStore() = default;

  virtual void Set(const std::string& key, const std::string& value) = 0;
  // Returns the value of `key`, or nullopt if it is not set. Must not wait for the key.
  virtual std::optional<std::string> Find(const std::string& key) = 0;
};

// Returns a name that is equal on all ranks and unique to this job. Call only after the ranks are
// connected, since the name is a hash of rank 0's invitation in `store`.
std::string JobName(RendezvousStore& store);

// Returns the communicator of rank `rank` of `size`. Not collective: the first collective call
// connects the ranks as ConnectSockets does, and the communicator does not use `store` after that.
// The store may still hold what an earlier job left, but must not serve two communicators at once.
// `transport` moves the tensors, and `background` is the communicator's background_transport.
absl::StatusOr<std::shared_ptr<Communicator>> RendezvousCommunicator(
    int rank, int size, std::unique_ptr<RendezvousStore> store,
    std::unique_ptr<Transport> transport, std::unique_ptr<Transport> background = nullptr);

}  // namespace shardkeep
