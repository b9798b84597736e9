#include "shardkeep/binding/torch_group.h"

#include <pybind11/stl.h>
#include <unistd.h>

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/dcp/comm/sockets/store_rendezvous.h"

namespace shardkeep::python {
namespace {

class TorchStore final : public RendezvousStore {
 public:
  explicit TorchStore(const py::object& store) : store_(Hold(store)) {}

  void Set(const std::string& key, const std::string& value) override {
    Notify([&] { store_->attr("set")(key, py::bytes(value)); });
  }

  std::optional<std::string> Find(const std::string& key) override {
    std::optional<std::string> value;
    Notify([&] {
      if (!store_->attr("check")(std::vector{key}).cast<bool>()) return;
      value = store_->attr("get")(key).cast<std::string>();
    });
    return value;
  }

 private:
  Held store_;
};

// Posts transfers and waits for them, on a thread of its own, because gloo reports that a transfer
// has finished only to a thread that waits for it.
class Waiter {
 public:
  Waiter(const py::object& store, py::object connect, std::string purpose)
      : store_(store), connect_(Hold(std::move(connect))), purpose_(std::move(purpose)) {}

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
  absl::Status Serve() {
    const std::string name = JobName(store_) + purpose_;
    SK_RETURN_IF_ERROR(InPython([&] { link_ = Hold((*connect_)(name)); }));
    for (size_t posted = 0;; --posted) {
      std::unique_lock lock(mutex_);
      news_.wait(lock, [&] { return stopped_ || !queued_.empty() || posted > 0; });
      if (stopped_) return absl::OkStatus();
      const auto groups = std::exchange(queued_, {});
      lock.unlock();
      posted += groups.size();
      SK_RETURN_IF_ERROR(InPython([&] {
        for (const std::vector<Transfer>& group : groups) link_->attr("post")(ForPython(group));
        link_->attr("await_oldest")();
      }));
      lock.lock();
      ++finished_;
    }
  }

  static py::list ForPython(const std::vector<Transfer>& group) {
    py::list transfers;
    for (const auto& [kind, peer, bytes] : group) {
      const char* verb = kind == Transfer::Kind::kSend      ? "send"
                         : kind == Transfer::Kind::kReceive ? "receive"
                                                            : "broadcast";
      transfers.append(py::make_tuple(
          verb, peer,
          py::memoryview::from_memory(bytes.data(), std::ssize(bytes), /*readonly=*/false)));
    }
    return transfers;
  }

  // Only the Waiter's thread uses the members in this group.
  TorchStore store_;
  Held connect_;
  // Keeps the keys of a communicator's two transports apart in the store.
  std::string purpose_;
  // A shardkeep._gloo.GlooLink.
  Held link_;

  std::mutex mutex_;
  std::condition_variable news_;
  std::deque<std::vector<Transfer>> queued_;
  int finished_ = 0;
  bool stopped_ = false;
  absl::Status failure_;
};

class GlooTransport final : public Transport {
 public:
  GlooTransport(const py::object& store, py::object connect, std::string purpose)
      : waiter_(std::make_unique<Waiter>(store, std::move(connect), std::move(purpose))) {}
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
  auto tensors = std::make_unique<GlooTransport>(store, connect, "");
  auto mirrors = std::make_unique<GlooTransport>(store, std::move(connect), "-mirrors");
  return Check(RendezvousCommunicator(rank, size, std::make_unique<TorchStore>(store),
                                      std::move(tensors), std::move(mirrors)));
}

}  // namespace shardkeep::python
