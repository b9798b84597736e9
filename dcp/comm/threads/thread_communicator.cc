// Implements Communicator::Threads, whose ranks are threads of one process and exchange messages
// through mailboxes in memory. Communicator::Single and the tests use it.
#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>

#include "shardkeep/dcp/comm/threads/thread_transport.h"
#include "shardkeep/dcp/communicator.h"

namespace shardkeep {
namespace {

struct Mailbox {
  std::mutex mutex;
  std::condition_variable filled;
  std::deque<Communicator::Message> messages;
};

class ThreadCommunicator final : public Communicator {
 public:
  ThreadCommunicator(int rank, std::shared_ptr<std::vector<Mailbox>> mailboxes,
                     std::unique_ptr<Transport> transport, std::unique_ptr<Transport> background)
      : Communicator(rank, static_cast<int>(mailboxes->size())),
        mailboxes_(std::move(mailboxes)),
        transport_(std::move(transport)),
        background_(std::move(background)) {}

  absl::Status Send(int to, std::shared_ptr<const std::string> bytes) override {
    Mailbox& box = (*mailboxes_)[to];
    const std::scoped_lock lock(box.mutex);
    box.messages.push_back({rank(), *bytes});
    box.filled.notify_one();
    return absl::OkStatus();
  }

  absl::StatusOr<std::optional<Message>> Poll() override {
    Mailbox& box = (*mailboxes_)[rank()];
    const std::scoped_lock lock(box.mutex);
    if (box.messages.empty()) return std::nullopt;
    Message message = std::move(box.messages.front());
    box.messages.pop_front();
    return message;
  }

  bool AllSent() const override { return true; }

  void Wait(std::chrono::microseconds longest) override {
    Mailbox& box = (*mailboxes_)[rank()];
    std::unique_lock lock(box.mutex);
    box.filled.wait_for(lock, longest, [&] { return !box.messages.empty(); });
  }

  Transport* transport() override { return transport_.get(); }
  absl::StatusOr<Transport*> background_transport() override { return background_.get(); }

 private:
  std::shared_ptr<std::vector<Mailbox>> mailboxes_;
  std::unique_ptr<Transport> transport_;
  std::unique_ptr<Transport> background_;
};

}  // namespace

std::vector<std::shared_ptr<Communicator>> Communicator::Threads(int size) {
  const auto mailboxes = std::make_shared<std::vector<Mailbox>>(std::max(size, 0));
  std::vector<std::unique_ptr<Transport>> transports = MakeThreadTransports(size);
  std::vector<std::unique_ptr<Transport>> backgrounds = MakeThreadTransports(size);
  std::vector<std::shared_ptr<Communicator>> ranks;
  ranks.reserve(mailboxes->size());
  for (int rank = 0; rank < size; ++rank) {
    ranks.push_back(std::make_shared<ThreadCommunicator>(
        rank, mailboxes, std::move(transports[rank]), std::move(backgrounds[rank])));
  }
  return ranks;
}

}  // namespace shardkeep
