// Ranks that are threads, and that find each other through a key-value store and talk over real
// sockets, as the ranks of torchrun do. The tests in tests/dcp/comm use them.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "shardkeep/dcp/comm/sockets/store_rendezvous.h"
#include "shardkeep/dcp/comm/threads/thread_transport.h"

namespace shardkeep::testing {

class SocketJob {
 public:
  explicit SocketJob(int size) : transports_(MakeThreadTransports(size)) {}

  // Returns the communicator of `rank`. Call once for each rank, on any thread.
  absl::StatusOr<std::shared_ptr<Communicator>> Join(int rank) {
    return RendezvousCommunicator(rank, static_cast<int>(transports_.size()),
                                  std::make_unique<Client>(*this), std::move(transports_[rank]));
  }

 private:
  struct Client final : RendezvousStore {
    explicit Client(SocketJob& of) : job(of) {}

    void Set(const std::string& key, const std::string& value) override {
      const std::scoped_lock lock(job.mutex_);
      job.values_[key] = value;
    }
    std::optional<std::string> Find(const std::string& key) override {
      const std::scoped_lock lock(job.mutex_);
      const auto found = job.values_.find(key);
      return found == job.values_.end() ? std::nullopt : std::optional(found->second);
    }

    SocketJob& job;
  };

  std::vector<std::unique_ptr<Transport>> transports_;
  std::mutex mutex_;
  std::map<std::string, std::string> values_;
};

}  // namespace shardkeep::testing
