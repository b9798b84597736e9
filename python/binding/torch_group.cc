#include "shardkeep/binding/torch_group.h"

#include <unistd.h>

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/dcp/comm/sockets/store_rendezvous.h"

namespace shardkeep::python {
namespace {

// Gloo closes a connection when a wait expires, so the deadlines are left to the engine.
constexpr std::chrono::hours kForever(24 * 365);

class TorchStore final : public RendezvousStore {
 public:
  explicit TorchStore(const py::object& store)
      : owner_(Hold(store)), store_(store.cast<c10d::Store*>()) {}

  void Set(const std::string& key, const std::string& value) override {
    store_->set(key, std::vector<uint8_t>(value.begin(), value.end()));
  }

  std::optional<std::string> Find(const std::string& key) override {
    if (!store_->check({key})) return std::nullopt;
    const std::vector<uint8_t> value = store_->get(key);
    return std::string(value.begin(), value.end());
  }

 private:
  Held owner_;
  c10d::Store* store_;
};

// Posts transfers and waits for them, on a thread of its own, because gloo reports that a transfer
// has finished only to a thread that waits for it.
class Waiter {
 public:
  Waiter(const py::object& store, py::object connect)
      : store_(store), connect_(Hold(std::move(connect))) {}

  void Run() {
    const absl::Status status = Guarded([&] { return Serve(); });
    const std::scoped_lock lock(mutex_);
    if (!status.ok())
      failure_ = absl::UnavailableError(absl::StrCat("gloo failed: ", status.message()));
  }

  void Add(std::vector<Transfer> group) {
    const std::scoped_lock lock(mutex_);
    queued_.push_back(std::move(group));
    news_.notify_one();
  }

  absl::StatusOr<int> TakeFinished() {
    const std::scoped_lock lock(mutex_);
    if (finished_ == 0 && !failure_.ok()) return failure_;
    return std::exchange(finished_, 0);
  }

  void Stop() {
    const std::scoped_lock lock(mutex_);
    stopped_ = true;
    news_.notify_one();
  }

 private:
  using Works = std::vector<c10::intrusive_ptr<c10d::Work>>;

  absl::Status Serve() {
    const std::string name = JobName(store_);
    SK_RETURN_IF_ERROR(InPython([&] {
      owner_ = Hold((*connect_)(name));
      backend_ = owner_->cast<c10d::Backend*>();
    }));
    while (true) {
      std::unique_lock lock(mutex_);
      news_.wait(lock, [&] { return stopped_ || !queued_.empty() || !posted_.empty(); });
      if (stopped_) return absl::OkStatus();
      const auto groups = std::exchange(queued_, {});
      lock.unlock();
      for (const std::vector<Transfer>& group : groups) {
        Works& works = posted_.emplace_back();
        for (const Transfer& transfer : group) works.push_back(Post(transfer));
      }
      for (const auto& work : posted_.front()) work->wait(kForever);
      posted_.pop_front();
      lock.lock();
      ++finished_;
    }
  }

  c10::intrusive_ptr<c10d::Work> Post(const Transfer& transfer) {
    const auto& [kind, peer, bytes] = transfer;
    std::vector<at::Tensor> tensors = {at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte)};
    if (kind == Transfer::Kind::kReceive) return backend_->recv(tensors, peer, 0);
    if (kind == Transfer::Kind::kSend) return backend_->send(tensors, peer, 0);
    c10d::BroadcastOptions options;
    options.rootRank = peer;
    options.timeout = kForever;
    return backend_->broadcast(tensors, options);
  }

  // Only the Waiter's thread uses the members in this group.
  TorchStore store_;
  Held connect_;
  Held owner_;
  c10d::Backend* backend_ = nullptr;
  std::deque<Works> posted_;

  std::mutex mutex_;
  std::condition_variable news_;
  std::deque<std::vector<Transfer>> queued_;
  int finished_ = 0;
  bool stopped_ = false;
  absl::Status failure_;
};

class GlooTransport final : public Transport {
 public:
  GlooTransport(const py::object& store, py::object connect)
      : waiter_(std::make_unique<Waiter>(store, std::move(connect))) {}
  GlooTransport(const GlooTransport&) = delete;
  GlooTransport& operator=(const GlooTransport&) = delete;

  ~GlooTransport() override {
    if (thread_ == nullptr) return;
    // A forked child does not have the thread.
    if (under_way_ > 0 || process_ != ::getpid()) {
      Abandon();
      return;
    }
    waiter_->Stop();
    thread_->join();
  }

  absl::Status Start(std::vector<Transfer> group) override {
    if (waiter_ == nullptr) {
      return absl::UnavailableError("gloo cannot move tensors any more, after an earlier failure");
    }
    if (thread_ == nullptr) thread_ = std::make_unique<std::thread>(&Waiter::Run, waiter_.get());
    ++under_way_;
    waiter_->Add(std::move(group));
    return absl::OkStatus();
  }

  absl::StatusOr<int> Poll() override {
    if (waiter_ == nullptr) return 0;
    SK_ASSIGN_OR_RETURN(const int finished, waiter_->TakeFinished());
    under_way_ -= finished;
    return finished;
  }

  bool Abort() override {
    if (waiter_ != nullptr) waiter_->Stop();
    if (thread_ != nullptr) thread_->detach();
    Abandon();
    return std::exchange(under_way_, 0) == 0;
  }

 private:
  // Leaks the Waiter and its thread. Gloo cannot withdraw a transfer, so the thread may still be
  // waiting for one.
  void Abandon() {
    std::ignore = waiter_.release();
    std::ignore = thread_.release();
  }

  std::unique_ptr<Waiter> waiter_;
  std::unique_ptr<std::thread> thread_;
  int under_way_ = 0;
  pid_t process_ = ::getpid();
};

}  // namespace

std::shared_ptr<Communicator> TorchCommunicator(const py::object& store, int rank, int size,
                                                py::object connect) {
  return Check(RendezvousCommunicator(rank, size, std::make_unique<TorchStore>(store),
                                      std::make_unique<GlooTransport>(store, std::move(connect))));
}

}  // namespace shardkeep::python
