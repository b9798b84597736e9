// Implements MpiCommunicator of dcp/comm/mpi.h, for Communicator::Default and the Python binding.
// Messages travel by non-blocking MPI calls on a duplicate of the caller's communicator.
#include "shardkeep/dcp/comm/mpi.h"

#include <algorithm>
#include <limits>
#include <list>
#include <mutex>
#include <thread>

#include "absl/container/flat_hash_set.h"
#include "shardkeep/base/status.h"
#include "shardkeep/dcp/comm/mpi/mpi_transport.h"
#include "shardkeep/dcp/comm/session.h"

namespace shardkeep {
namespace {

using std::chrono::microseconds;

// MPI has no wait that sleeps, so it is polled: often after a message, and seldom when it is quiet.
constexpr microseconds kShortestNap(20);
constexpr microseconds kLongestNap(1000);

constexpr int kMessageTag = 0;
constexpr int kTensorTag = 1;
constexpr int kMirrorTag = 2;
// The tag of messages on the caller's own communicator, which is used after Insist. No greater tag
// is sure to exist in every MPI.
constexpr int kDetourTag = 32767;

absl::StatusOr<bool> IsDone(MPI_Request& request) {
  int done = 0;
  SK_RETURN_IF_ERROR(CheckMpi(SK_MPI(MPI_Test)(&request, &done, MPI_STATUS_IGNORE)));
  return done != 0;
}

class MpiRanks final : public Communicator {
 public:
  MpiRanks(MPI_Comm parent, int rank, int size) : Communicator(rank, size), parent_(parent) {}

  absl::Status Send(int to, std::shared_ptr<const std::string> bytes) override {
    if (std::cmp_greater(bytes->size(), std::numeric_limits<int>::max())) {
      return absl::ResourceExhaustedError("a message between ranks is larger than 2 GiB");
    }
    waiting_.push_back({to, std::move(bytes)});
    nap_ = kShortestNap;
    return StartSends().status();
  }

  absl::StatusOr<std::optional<Message>> Poll() override {
    SK_ASSIGN_OR_RETURN(const bool connected, StartSends());
    if (!connected) return std::nullopt;
    for (auto send = sending_.begin(); send != sending_.end();) {
      SK_ASSIGN_OR_RETURN(const bool done, IsDone(send->request));
      send = done ? sending_.erase(send) : std::next(send);
    }
    SK_RETURN_IF_ERROR(StartReceives());
    // A large message that is still arriving holds back later ones of its sender only.
    absl::flat_hash_set<int> held;
    for (auto receive = receiving_.begin(); receive != receiving_.end(); ++receive) {
      if (!held.insert(receive->message.from).second) continue;
      SK_ASSIGN_OR_RETURN(const bool done, IsDone(receive->request));
      if (!done) continue;
      Message message = std::move(receive->message);
      receiving_.erase(receive);
      nap_ = kShortestNap;
      return message;
    }
    return std::nullopt;
  }

  bool AllSent() const override { return waiting_.empty() && sending_.empty(); }

  void Wait(microseconds longest) override {
    std::this_thread::sleep_for(std::min(nap_, longest));
    nap_ = std::min(nap_ * 5 / 4, kLongestNap);
  }

  bool Insist() override {
    if (connected_) return false;
    detour_ = true;
    return !std::exchange(insisted_, true);
  }

  Transport* transport() override { return &transport_; }

  absl::StatusOr<Transport*> background_transport() override {
    if (background_) return &*background_;
    int level = 0;
    SK_RETURN_IF_ERROR(CheckMpi(SK_MPI(MPI_Query_thread)(&level)));
    if (level < MPI_THREAD_MULTIPLE) {
      return absl::InvalidArgumentError(
          "mirrors in the background need MPI_Init_thread with MPI_THREAD_MULTIPLE. Ask for that, "
          "or turn off `background` or `mirrors`");
    }
    // MPI_Finalize begins by deleting the attributes of MPI_COMM_SELF.
    const auto before_end = [](MPI_Comm /*self*/, int /*key*/, void* session, void* /*extra*/) {
      if (const auto& await = static_cast<Session*>(session)->await_saves) await();
      return int{MPI_SUCCESS};
    };
    int key = MPI_KEYVAL_INVALID;
    SK_RETURN_IF_ERROR(CheckMpi(
        SK_MPI(MPI_Comm_create_keyval)(SK_MPI(MPI_COMM_NULL_COPY_FN), before_end, &key, nullptr)));
    SK_RETURN_IF_ERROR(CheckMpi(SK_MPI(MPI_Comm_set_attr)(MPI_COMM_SELF, key, &session())));
    background_.emplace(kMirrorTag).Attach(connected_ ? comm_ : MPI_COMM_NULL);
    return &*background_;
  }

 private:
  struct Outgoing {
    int to;
    std::shared_ptr<const std::string> bytes;
    MPI_Request request = MPI_REQUEST_NULL;
  };
  struct Incoming {
    Message message;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  // Advances the duplication of the caller's communicator, and returns whether messages can travel.
  // Duplicating needs every rank, but does not block. If a rank is overdue, the others take a
  // detour: they talk on the caller's communicator, so that the error can name that rank. They keep
  // to the detour even if the rank comes after all, since messages on two communicators would lose
  // their order.
  absl::StatusOr<bool> Connect() {
    if (connected_) return true;
    if (!duplicating_) {
      SK_RETURN_IF_ERROR(CheckMpi(SK_MPI(MPI_Comm_idup)(parent_, &comm_, &duplicating_.emplace())));
    }
    int found = 0;
    SK_RETURN_IF_ERROR(CheckMpi(
        SK_MPI(MPI_Iprobe)(MPI_ANY_SOURCE, kDetourTag, parent_, &found, MPI_STATUS_IGNORE)));
    detour_ |= found != 0;
    SK_ASSIGN_OR_RETURN(const bool duplicated, IsDone(*duplicating_));
    if (!duplicated) return detour_;
    SK_RETURN_IF_ERROR(CheckMpi(SK_MPI(MPI_Comm_set_errhandler)(comm_, MPI_ERRORS_RETURN)));
    transport_.Attach(comm_);
    return connected_ = true;
  }

  MPI_Comm route() const { return detour_ ? parent_ : comm_; }
  int tag() const { return detour_ ? kDetourTag : kMessageTag; }

  absl::StatusOr<bool> StartSends() {
    SK_ASSIGN_OR_RETURN(const bool connected, Connect());
    while (connected && !waiting_.empty()) {
      sending_.splice(sending_.end(), waiting_, waiting_.begin());
      Outgoing& send = sending_.back();
      SK_RETURN_IF_ERROR(
          CheckMpi(SK_MPI(MPI_Isend)(send.bytes->data(), static_cast<int>(send.bytes->size()),
                                     MPI_BYTE, send.to, tag(), route(), &send.request)));
    }
    return connected;
  }

  absl::Status StartReceives() {
    while (true) {
      int found = 0;
      MPI_Message handle = MPI_MESSAGE_NULL;
      MPI_Status status{};
      SK_RETURN_IF_ERROR(
          CheckMpi(SK_MPI(MPI_Improbe)(MPI_ANY_SOURCE, tag(), route(), &found, &handle, &status)));
      if (found == 0) return absl::OkStatus();
      int size = 0;
      SK_RETURN_IF_ERROR(CheckMpi(SK_MPI(MPI_Get_count)(&status, MPI_BYTE, &size)));
      Incoming& receive =
          receiving_.emplace_back(Incoming{{status.MPI_SOURCE, std::string(size, 0)}});
      SK_RETURN_IF_ERROR(CheckMpi(SK_MPI(MPI_Imrecv)(receive.message.bytes.data(), size, MPI_BYTE,
                                                     &handle, &receive.request)));
    }
  }

  // The caller's communicator, and Shardkeep's duplicate of it.
  MPI_Comm parent_;
  MPI_Comm comm_ = MPI_COMM_NULL;
  std::optional<MPI_Request> duplicating_;
  bool connected_ = false;
  // Whether messages travel on `parent_` instead of `comm_` (see Connect).
  bool detour_ = false;
  bool insisted_ = false;
  MpiTransport transport_{kTensorTag};
  std::optional<MpiTransport> background_;
  // The messages that MPI has not been given yet, and those that it is sending or receiving.
  std::list<Outgoing> waiting_;
  std::list<Outgoing> sending_;
  std::list<Incoming> receiving_;
  microseconds nap_ = kShortestNap;
};

// Owns every Communicator that MpiCommunicator has made. Each is found through an attribute of its
// MPI communicator. None is ever destroyed: freeing the duplicate is collective, and MPI may still
// be using its buffers.
struct Registry {
  std::mutex mutex;
  int attribute = MPI_KEYVAL_INVALID;
  std::list<std::shared_ptr<Communicator>> known;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Communicator>> MpiCommunicator(MPI_Comm comm) {
  int finalised = 1;
  if (MpiIsInitialised()) SK_MPI(MPI_Finalized)(&finalised);
  if (finalised != 0) {
    return absl::InvalidArgumentError("MPI is not initialised, or is already finalised");
  }
  if (comm == MPI_COMM_NULL) return absl::InvalidArgumentError("the MPI communicator is null");

  static Registry& registry = *new Registry;
  const std::scoped_lock lock(registry.mutex);
  if (registry.attribute == MPI_KEYVAL_INVALID) {
    SK_RETURN_IF_ERROR(CheckMpi(SK_MPI(MPI_Comm_create_keyval)(SK_MPI(MPI_COMM_NULL_COPY_FN),
                                                               SK_MPI(MPI_COMM_NULL_DELETE_FN),
                                                               &registry.attribute, nullptr)));
  }
  void* slot = nullptr;
  int found = 0;
  SK_RETURN_IF_ERROR(CheckMpi(
      SK_MPI(MPI_Comm_get_attr)(comm, registry.attribute, static_cast<void*>(&slot), &found)));
  if (found != 0) return *static_cast<std::shared_ptr<Communicator>*>(slot);

  int rank = 0;
  int size = 0;
  SK_RETURN_IF_ERROR(CheckMpi(SK_MPI(MPI_Comm_rank)(comm, &rank)));
  SK_RETURN_IF_ERROR(CheckMpi(SK_MPI(MPI_Comm_size)(comm, &size)));
  auto& ranks = registry.known.emplace_back(
      size == 1 ? Communicator::Single() : std::make_shared<MpiRanks>(comm, rank, size));
  SK_RETURN_IF_ERROR(CheckMpi(SK_MPI(MPI_Comm_set_attr)(comm, registry.attribute, &ranks)));
  return ranks;
}

}  // namespace shardkeep
