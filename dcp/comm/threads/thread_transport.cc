#include "shardkeep/dcp/comm/threads/thread_transport.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <shared_mutex>

namespace shardkeep {
namespace {

// Bytes that a sender has made available to one rank. `left` is shared by the offers of one call of
// Start, and counts those that have not been copied yet.
struct Offer {
  std::span<const std::byte> bytes;
  std::shared_ptr<std::atomic<int>> left;
};

// What the transports of all ranks share.
struct Hub {
  // Each copy holds this lock shared, so that Abort can wait for all copies before it withdraws the
  // rank's offers.
  std::shared_mutex copying;
  std::mutex mutex;
  // The offers that have not been taken, oldest first, by sender and receiver. Guarded by `mutex`.
  std::map<std::pair<int, int>, std::deque<Offer>> offers;
};

class ThreadTransport final : public Transport {
 public:
  ThreadTransport(std::shared_ptr<Hub> hub, int rank, int size)
      : hub_(std::move(hub)), rank_(rank), size_(size) {}

  absl::Status Start(std::vector<Transfer> group) override {
    if (aborted_)
      return absl::UnavailableError("no more tensors can move, after an earlier failure");
    Group& started = groups_.emplace_back();
    const std::scoped_lock lock(hub_->mutex);
    for (const Transfer& transfer : group) {
      const auto offer = [&](int to) {
        ++*started.left;
        hub_->offers[{rank_, to}].push_back({transfer.bytes, started.left});
      };
      if (transfer.kind == Transfer::Kind::kSend) {
        offer(transfer.peer);
      } else if (transfer.peer != rank_) {
        started.receives.push_back(transfer);
      } else {
        for (int to = 1; to < size_; ++to) offer((rank_ + to) % size_);
      }
    }
    return absl::OkStatus();
  }

  absl::StatusOr<int> Poll() override {
    int finished = 0;
    for (; !groups_.empty(); groups_.pop_front(), ++finished) {
      Group& group = groups_.front();
      for (; !group.receives.empty(); group.receives.pop_front()) {
        const Transfer& receive = group.receives.front();
        const std::shared_lock copying(hub_->copying);
        const Offer offer = Take(receive.peer);
        if (offer.left == nullptr) return finished;
        if (offer.bytes.size() != receive.bytes.size()) {
          return absl::InternalError("a receive has another size than its send");
        }
        std::memcpy(receive.bytes.data(), offer.bytes.data(), offer.bytes.size());
        --*offer.left;
      }
      if (*group.left > 0) break;
    }
    return finished;
  }

  bool Abort() override {
    aborted_ = true;
    groups_.clear();
    const std::scoped_lock lock(hub_->copying, hub_->mutex);
    std::erase_if(hub_->offers, [&](const auto& queue) { return queue.first.first == rank_; });
    return true;
  }

 private:
  struct Group {
    std::deque<Transfer> receives;
    std::shared_ptr<std::atomic<int>> left = std::make_shared<std::atomic<int>>(0);
  };

  // Removes and returns the oldest offer from rank `from`. Its `left` is null if there is none.
  Offer Take(int from) {
    const std::scoped_lock lock(hub_->mutex);
    std::deque<Offer>& queue = hub_->offers[{from, rank_}];
    if (queue.empty()) return {};
    Offer offer = std::move(queue.front());
    queue.pop_front();
    return offer;
  }

  std::shared_ptr<Hub> hub_;
  int rank_;
  int size_;
  bool aborted_ = false;
  std::deque<Group> groups_;
};

}  // namespace

std::vector<std::unique_ptr<Transport>> MakeThreadTransports(int size) {
  const auto hub = std::make_shared<Hub>();
  std::vector<std::unique_ptr<Transport>> transports(std::max(size, 0));
  for (int rank = 0; rank < size; ++rank) {
    transports[rank] = std::make_unique<ThreadTransport>(hub, rank, size);
  }
  return transports;
}

}  // namespace shardkeep
