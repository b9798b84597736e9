#include "shardkeep/dcp/cuda/nccl_transport.h"

#include <atomic>
#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>
#include <optional>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/dcp/comm/session.h"
#include "shardkeep/dcp/cuda/cuda_device.h"
#include "shardkeep/dcp/cuda/libraries.h"
#include "shardkeep/dcp/cuda/nccl.h"

namespace shardkeep {
namespace {

using namespace std::chrono_literals;

constexpr auto kPollInterval = 50us;
// How long Stop waits for the Driver's thread to come out of NCCL, and then how long it waits for
// an abort to take effect.
constexpr auto kLeavingTime = 1s;
constexpr auto kAbortTime = 30s;

absl::Status OpenNccl() {
  return Within("NCCL is needed unless `use_nccl` is off", NcclLibrary().Open());
}

absl::Status CheckNccl(ncclResult_t result) {
  if (result == ncclSuccess || result == ncclInProgress) return absl::OkStatus();
  const std::string detail = SK_NCCL(ncclGetLastError)(nullptr);
  return absl::UnavailableError(absl::StrCat("NCCL failed: ", SK_NCCL(ncclGetErrorString)(result),
                                             detail.empty() ? "" : ": ", detail,
                                             ". Turning `use_nccl` off avoids it"));
}

// Makes all calls to NCCL, on a thread of its own. A call that blocks, as those on a borrowed
// communicator may, then cannot stop the heartbeats or outlast a deadline. The thread sleeps while
// no group is under way.
class Driver {
 public:
  struct Invitation {
    ncclUniqueId id;
    int rank = 0;
    int size = 0;
  };

  Driver(int gpu, const Invitation& invitation) : gpu_(gpu), invitation_(invitation) {}
  Driver(int gpu, ncclComm_t borrowed, std::function<void()> abort)
      : gpu_(gpu), comm_(borrowed), abort_(std::move(abort)) {}

  // The thread's body. Returns whether the GPU is done with every transfer.
  bool Run() {
    const absl::Status status = Guarded([&] { return Serve(); });
    std::unique_lock lock(mutex_);
    failure_ = status;
    changed_.wait(lock, [&] { return stopping_.load(); });
    lock.unlock();
    if (aborting_ || invitation_) Abort();
    if (stream_ == nullptr) return true;
    const bool idle = SK_CUDA(cudaStreamSynchronize)(stream_) == cudaSuccess;
    for (cudaEvent_t event : events_) SK_CUDA(cudaEventDestroy)(event);
    SK_CUDA(cudaStreamDestroy)(stream_);
    return idle;
  }

  void Add(std::vector<Transfer> group) {
    const std::scoped_lock lock(mutex_);
    waiting_.push_back(std::move(group));
    changed_.notify_one();
  }

  absl::StatusOr<int> TakeFinished() {
    const std::scoped_lock lock(mutex_);
    SK_RETURN_IF_ERROR(failure_);
    return std::exchange(finished_, 0);
  }

  void Stop(bool abort) {
    const std::scoped_lock lock(mutex_);
    aborting_ = abort;
    stopping_ = true;
    changed_.notify_one();
  }

  // Aborts the NCCL communicator. May be called from any thread, and only the first call does
  // anything.
  void Abort() {
    ncclComm_t comm = comm_.exchange(nullptr);
    if (comm == nullptr) return;
    // An error of the abort is ignored: the failure that led to the abort is the one to report.
    Guarded([&] {
      if (!abort_) return CheckNccl(SK_NCCL(ncclCommAbort)(comm));
      abort_();
      return absl::OkStatus();
    }).IgnoreError();
  }

 private:
  absl::Status Serve() {
    SK_RETURN_IF_ERROR(OpenNccl());
    SK_RETURN_IF_ERROR(SelectGpu(gpu_));
    SK_RETURN_IF_ERROR(CheckCuda(
        SK_CUDA(cudaStreamCreateWithFlags)(&stream_, cudaStreamNonBlocking), "make a stream"));
    if (invitation_) SK_RETURN_IF_ERROR(Join(*invitation_));
    ncclComm_t comm = comm_;
    while (true) {
      std::unique_lock lock(mutex_);
      const auto has_news = [&] { return stopping_ || !waiting_.empty(); };
      if (events_.empty()) changed_.wait(lock, has_news);
      changed_.wait_for(lock, kPollInterval, has_news);
      if (stopping_) return absl::OkStatus();
      const std::deque<std::vector<Transfer>> groups = std::exchange(waiting_, {});
      lock.unlock();
      for (const std::vector<Transfer>& group : groups) SK_RETURN_IF_ERROR(Launch(comm, group));
      SK_RETURN_IF_ERROR(Collect(comm));
    }
  }

  absl::Status Join(const Invitation& invitation) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclComm_t comm = nullptr;
    const ncclResult_t result = SK_NCCL(ncclCommInitRankConfig)(
        &comm, invitation.size, invitation.id, invitation.rank, &config);
    comm_ = comm;
    SK_RETURN_IF_ERROR(CheckNccl(result));
    return Settle(comm);
  }

  // Waits until NCCL has done its part of the last call, and has put its kernels on the stream.
  absl::Status Settle(ncclComm_t comm) {
    while (!stopping_) {
      ncclResult_t state = ncclSuccess;
      SK_RETURN_IF_ERROR(CheckNccl(SK_NCCL(ncclCommGetAsyncError)(comm, &state)));
      if (state != ncclInProgress) return CheckNccl(state);
      std::this_thread::sleep_for(kPollInterval);
    }
    return absl::CancelledError("NCCL was aborted");
  }

  ncclResult_t Post(ncclComm_t comm, const Transfer& transfer) const {
    const auto& [kind, peer, bytes] = transfer;
    if (kind == Transfer::Kind::kReceive) {
      return SK_NCCL(ncclRecv)(bytes.data(), bytes.size(), ncclUint8, peer, comm, stream_);
    }
    if (kind == Transfer::Kind::kSend) {
      return SK_NCCL(ncclSend)(bytes.data(), bytes.size(), ncclUint8, peer, comm, stream_);
    }
    return SK_NCCL(ncclBroadcast)(bytes.data(), bytes.data(), bytes.size(), ncclUint8, peer, comm,
                                  stream_);
  }

  absl::Status Launch(ncclComm_t comm, const std::vector<Transfer>& group) {
    if (!group.empty()) {
      SK_RETURN_IF_ERROR(CheckNccl(SK_NCCL(ncclGroupStart)()));
      absl::Status posted;
      for (const Transfer& transfer : group) {
        if (posted.ok()) posted = CheckNccl(Post(comm, transfer));
      }
      posted.Update(CheckNccl(SK_NCCL(ncclGroupEnd)()));
      SK_RETURN_IF_ERROR(posted);
      SK_RETURN_IF_ERROR(Settle(comm));
    }
    cudaEvent_t event = nullptr;
    SK_RETURN_IF_ERROR(CheckCuda(SK_CUDA(cudaEventCreateWithFlags)(&event, cudaEventDisableTiming),
                                 "make an event"));
    events_.push_back(event);
    return CheckCuda(SK_CUDA(cudaEventRecord)(event, stream_), "record an event");
  }

  // Counts the groups that have finished. Also asks NCCL for errors, because after a network error
  // a kernel may never end, or may end without its data.
  absl::Status Collect(ncclComm_t comm) {
    int count = 0;
    for (; !events_.empty(); events_.pop_front(), ++count) {
      const cudaError_t state = SK_CUDA(cudaEventQuery)(events_.front());
      if (state == cudaErrorNotReady) break;
      SK_RETURN_IF_ERROR(CheckCuda(state, "finish a transfer"));
      SK_CUDA(cudaEventDestroy)(events_.front());
    }
    SK_RETURN_IF_ERROR(Settle(comm));
    const std::scoped_lock lock(mutex_);
    finished_ += count;
    return absl::OkStatus();
  }

  int gpu_;
  // How to join the other ranks. Empty for a borrowed communicator, which is already connected.
  std::optional<Invitation> invitation_;
  std::atomic<ncclComm_t> comm_ = nullptr;
  std::function<void()> abort_;

  // Only the Driver's thread uses the stream and the events. There is an event after each
  // unfinished group.
  cudaStream_t stream_ = nullptr;
  std::deque<cudaEvent_t> events_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::vector<Transfer>> waiting_;
  int finished_ = 0;
  absl::Status failure_;
  std::atomic<bool> stopping_ = false;
  bool aborting_ = false;
};

class NcclTransport final : public Transport {
 public:
  NcclTransport(Device& device, std::shared_ptr<Driver> driver)
      : device_(device), driver_(std::move(driver)) {}
  ~NcclTransport() override { Stop(false); }

  Device* device() const override { return &device_; }

  absl::Status Start(std::vector<Transfer> group) override {
    if (!thread_.joinable()) {
      std::packaged_task<bool()> run([driver = driver_] { return driver->Run(); });
      ended_ = run.get_future();
      thread_ = std::thread(std::move(run));
    }
    driver_->Add(std::move(group));
    return absl::OkStatus();
  }

  absl::StatusOr<int> Poll() override { return driver_->TakeFinished(); }
  bool Abort() override { return Stop(true); }

 private:
  // Ends the Driver's thread. Returns whether the GPU is sure to be done with every transfer.
  bool Stop(bool abort) {
    if (!thread_.joinable()) return true;
    driver_->Stop(abort);
    if (ended_.wait_for(kLeavingTime) != std::future_status::ready && abort) driver_->Abort();
    if (ended_.wait_for(kAbortTime) != std::future_status::ready) {
      thread_.detach();
      return false;
    }
    thread_.join();
    return ended_.get();
  }

  Device& device_;
  std::shared_ptr<Driver> driver_;
  std::thread thread_;
  std::future<bool> ended_;
};

absl::StatusOr<std::unique_ptr<Transport>> Borrow(const Communicator& comm, ncclComm_t nccl,
                                                  std::function<void()> abort) {
  int rank = 0;
  int size = 0;
  int gpu = 0;
  SK_RETURN_IF_ERROR(CheckNccl(SK_NCCL(ncclCommUserRank)(nccl, &rank)));
  SK_RETURN_IF_ERROR(CheckNccl(SK_NCCL(ncclCommCount)(nccl, &size)));
  SK_RETURN_IF_ERROR(CheckNccl(SK_NCCL(ncclCommCuDevice)(nccl, &gpu)));
  if (rank != comm.rank() || size != comm.size()) {
    return absl::InvalidArgumentError(
        absl::StrCat("this is rank ", comm.rank(), " of ", comm.size(),
                     ", but in the NCCL communicator it is rank ", rank, " of ", size));
  }
  SK_ASSIGN_OR_RETURN(Device* const device, CudaDevice(gpu));
  return std::make_unique<NcclTransport>(*device,
                                         std::make_shared<Driver>(gpu, nccl, std::move(abort)));
}

}  // namespace

absl::StatusOr<std::string> NcclInvitation() {
  SK_RETURN_IF_ERROR(OpenNccl());
  ncclUniqueId id{};
  SK_RETURN_IF_ERROR(CheckNccl(SK_NCCL(ncclGetUniqueId)(&id)));
  return std::string(id.internal, sizeof id.internal);
}

std::unique_ptr<Transport> ConnectNccl(Device& device, int index, const std::string& invitation,
                                       int rank, int size) {
  Driver::Invitation terms{.id = {}, .rank = rank, .size = size};
  invitation.copy(terms.id.internal, sizeof terms.id.internal);
  return std::make_unique<NcclTransport>(device, std::make_shared<Driver>(index, terms));
}

absl::Status BorrowNccl(Communicator& comm, ncclComm_t nccl, std::function<void()> abort) {
  Session& session = comm.session();
  if (session.busy.exchange(true)) {
    return absl::InvalidArgumentError("the communicator is in use by another call");
  }
  const absl::Cleanup release = [&] { session.busy = false; };
  return Guarded([&]() -> absl::Status {
    if (nccl != nullptr) {
      SK_ASSIGN_OR_RETURN(session.device_transport, Borrow(comm, nccl, std::move(abort)));
    } else if (session.borrowed_transport) {
      session.device_transport = nullptr;
    }
    session.borrowed_transport = nccl != nullptr;
    return absl::OkStatus();
  });
}

}  // namespace shardkeep
