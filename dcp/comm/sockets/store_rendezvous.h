// Ranks that have nothing in common but a key-value store, as under torchrun.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/communicator.h"

namespace shardkeep {

// Its functions may throw.
class RendezvousStore {
 public:
  virtual ~RendezvousStore() = default;

  virtual void Set(const std::string& key, const std::string& value) = 0;
  virtual std::optional<std::string> Find(const std::string& key) = 0;
};

// A name that is this job's alone, once its ranks are connected.
std::string JobName(RendezvousStore& store);

// Not collective. The first collective call connects the ranks as ConnectSockets does, and the
// store is not used after that. It may still hold what an earlier job left, but must not serve two
// communicators at once.
absl::StatusOr<std::shared_ptr<Communicator>> RendezvousCommunicator(
    int rank, int size, std::unique_ptr<RendezvousStore> store,
    std::unique_ptr<Transport> transport);

}  // namespace shardkeep
