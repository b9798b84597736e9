// NCCL's functions, as the stand-in defines them. Ranks are threads of one process. stand_in.h
// describes the stand-in.
#include <nccl.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>

#include "dcp/cuda/stand_in.h"

namespace shardkeep::stand_in {
namespace {

// A kernel that makes no progress for this long has no partner, or one in the wrong order.
constexpr std::chrono::seconds kPatience(10);

enum class Kind : uint8_t { kSend, kReceive, kBroadcast };

struct Operation {
  Kind kind = Kind::kSend;
  int peer = 0;
  std::byte* data = nullptr;
  size_t size = 0;
  cudaStream_t stream = nullptr;
  bool done = false;
};

// The ranks that share one ncclUniqueId, and the operations of their running kernels. Each queue is
// in the order of issue.
struct Clique {
  std::map<int, int> gpu_of_rank;
  ncclResult_t error = ncclSuccess;
  // The pending sends and receives, by (sender, receiver).
  std::map<std::pair<int, int>, std::deque<Operation*>> sends;
  std::map<std::pair<int, int>, std::deque<Operation*>> receives;
  // The pending broadcasts, by rank.
  std::map<int, std::deque<Operation*>> broadcasts;
};

struct Comm {
  Clique* clique = nullptr;
  int rank = 0;
  int size = 0;
  int gpu = 0;
  bool blocking = true;
  bool joined = false;
  bool aborted = false;
  ncclResult_t error = ncclSuccess;
  // The operations of a group whose kernel is not on its stream yet, and how many more polls the
  // launch takes.
  std::vector<Operation> launching;
  int polls_left = 0;
};

// Cliques and communicators are never freed, so that a use after an abort can be reported.
std::map<std::string, Clique>& cliques = *new std::map<std::string, Clique>;
std::deque<Comm>& comms = *new std::deque<Comm>;

struct Group {
  bool open = false;
  Comm* comm = nullptr;
  std::vector<Operation> operations;
};
thread_local Group group;

Lock Enter() { return Lock(World::Get().mutex); }
Comm& Of(ncclComm_t handle) { return *reinterpret_cast<Comm*>(handle); }

ncclResult_t Violate(const char* rule) {
  World::Get().violations.emplace_back(rule);
  return ncclInvalidUsage;
}

void Deliver(Clique& clique, Operation& from, Operation& to) {
  if (from.size != to.size) clique.error = Violate("the two ends of a transfer differ in size");
  std::memmove(to.data, from.data, std::min(from.size, to.size));
  from.done = to.done = true;
}

void Match(Clique& clique, int ranks) {
  for (auto& [pair, sends] : clique.sends) {
    auto& receives = clique.receives[pair];
    for (; !sends.empty() && !receives.empty(); sends.pop_front(), receives.pop_front()) {
      Deliver(clique, *sends.front(), *receives.front());
    }
  }
  const auto has_one = [](const auto& queue) { return !queue.second.empty(); };
  while (std::ranges::count_if(clique.broadcasts, has_one) == ranks) {
    const int root = clique.broadcasts[0].front()->peer;
    Operation& from = *clique.broadcasts[root].front();
    for (auto& [rank, queue] : clique.broadcasts) {
      if (queue.front()->peer != root)
        clique.error = Violate("ranks issue broadcasts in different orders");
      Deliver(clique, from, *queue.front());
      queue.pop_front();
    }
  }
  World::Get().changed.notify_all();
}

void RunKernel(Comm& comm, std::vector<Operation> operations, Lock& lock) {
  World& world = World::Get();
  Clique& clique = *comm.clique;
  if (comm.rank == world.faults.failing_rank) comm.error = ncclRemoteError;
  if (comm.error != ncclSuccess || comm.rank == world.faults.wedged_rank || comm.aborted) {
    return world.changed.wait(lock, [&] { return comm.aborted; });
  }
  const auto queue_of = [&](const Operation& operation) -> std::deque<Operation*>& {
    if (operation.kind == Kind::kSend) return clique.sends[{comm.rank, operation.peer}];
    if (operation.kind == Kind::kReceive) return clique.receives[{operation.peer, comm.rank}];
    return clique.broadcasts[comm.rank];
  };
  for (Operation& operation : operations) queue_of(operation).push_back(&operation);
  Match(clique, comm.size);
  const auto ended = [&] {
    return comm.aborted || std::ranges::all_of(operations, &Operation::done);
  };
  const bool on_purpose = world.faults.wedged_rank >= 0;
  if (on_purpose) world.changed.wait(lock, ended);
  if (!world.changed.wait_for(lock, kPatience, ended)) comm.error = Violate("a call is unmatched");
  for (Operation& operation : operations) std::erase(queue_of(operation), &operation);
}

void Launch(Comm& comm) {
  cudaStream_t stream = comm.launching[0].stream;
  Enqueue(stream, [&comm, operations = std::exchange(comm.launching, {})](Lock& lock) {
    ++World::Get().running_nccl_kernels;
    RunKernel(comm, operations, lock);
    --World::Get().running_nccl_kernels;
  });
}

ncclResult_t Add(Kind kind, const void* data, size_t size, ncclDataType_t type, int peer,
                 ncclComm_t handle, cudaStream_t stream) {
  const Lock lock = Enter();
  Comm& comm = Of(handle);
  if (comm.aborted) return Violate("a communicator is used after its abort");
  if (!comm.joined || !comm.launching.empty()) return Violate("the last call is still in progress");
  if (!group.open) return Violate("a transfer is outside a group");
  if (type != ncclUint8 || peer < 0 || peer >= comm.size) return Violate("a wrong type or peer");
  std::byte* backing = Backing(data, size, comm.gpu);
  if (backing == nullptr) return Violate("a buffer is not in the memory of the rank's GPU");
  Counts& counts = World::Get().counts;
  if (kind == Kind::kSend) counts.sent_bytes += static_cast<int64_t>(size);
  if (kind == Kind::kBroadcast && peer == comm.rank)
    counts.broadcast_bytes += static_cast<int64_t>(size);
  group.comm = &comm;
  group.operations.push_back({kind, peer, backing, size, stream});
  return ncclSuccess;
}

ncclResult_t StateOf(Comm& comm) {
  if (comm.error != ncclSuccess) return comm.error;
  if (comm.clique->error != ncclSuccess) return comm.clique->error;
  comm.joined = std::ssize(comm.clique->gpu_of_rank) == comm.size;
  if (!comm.launching.empty() && comm.polls_left-- == 0) Launch(comm);
  return comm.joined && comm.launching.empty() ? ncclSuccess : ncclInProgress;
}

}  // namespace
}  // namespace shardkeep::stand_in

using namespace shardkeep::stand_in;

// NOLINTBEGIN(readability-identifier-naming): the names are NCCL's.

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclInvalidUsage ? "invalid usage" : "network error";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId) {
  const Lock lock = Enter();
  // The id starts with zeros, and only its last bytes tell it from other ids.
  *uniqueId = {};
  const size_t number = cliques.size() + 1;
  std::memcpy(std::end(uniqueId->internal) - sizeof number, &number, sizeof number);
  cliques[std::string(uniqueId->internal, sizeof uniqueId->internal)];
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t* config) {
  Lock lock = Enter();
  World& world = World::Get();
  const auto clique = cliques.find(std::string(commId.internal, sizeof commId.internal));
  if (clique == cliques.end()) return Violate("an id was not made by ncclGetUniqueId");
  for (const auto& [other, gpu] : clique->second.gpu_of_rank) {
    if (other == rank || gpu == CurrentGpu()) return Violate("two ranks have one number or GPU");
  }
  Comm& made =
      comms.emplace_back(Comm{&clique->second, rank, nranks, CurrentGpu(), config->blocking != 0});
  *comm = reinterpret_cast<ncclComm_t>(&made);
  ++world.counts.communicators;
  if (rank == world.faults.unwelcome_rank) {
    made.error = ncclSystemError;
  } else {
    clique->second.gpu_of_rank[rank] = made.gpu;
  }
  world.changed.notify_all();
  if (!made.blocking) return ncclInProgress;
  world.changed.wait(lock, [&] { return StateOf(made) != ncclInProgress; });
  return made.error;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* asyncError) {
  const Lock lock = Enter();
  if (Of(comm).aborted) return Violate("a communicator is used after its abort");
  *asyncError = StateOf(Of(comm));
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  const Lock lock = Enter();
  if (std::exchange(Of(comm).aborted, true)) return Violate("a communicator is aborted twice");
  ++World::Get().counts.aborts;
  World::Get().changed.notify_all();
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  *rank = Of(comm).rank;
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* count) {
  *count = Of(comm).size;
  return ncclSuccess;
}

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* device) {
  *device = Of(comm).gpu;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  group = {.open = true};
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  const Lock lock = Enter();
  Group ended = std::exchange(group, {});
  if (ended.comm == nullptr) return ncclSuccess;
  ended.comm->launching = std::move(ended.operations);
  ended.comm->polls_left = 1;
  if (!ended.comm->blocking) return ncclInProgress;
  Launch(*ended.comm);
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* sendbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return Add(Kind::kSend, sendbuff, count, datatype, peer, comm, stream);
}

ncclResult_t ncclRecv(void* recvbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return Add(Kind::kReceive, recvbuff, count, datatype, peer, comm, stream);
}

ncclResult_t ncclBroadcast(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm,
                           cudaStream_t stream) {
  if (sendbuff != recvbuff) return ncclInvalidArgument;
  return Add(Kind::kBroadcast, recvbuff, count, datatype, root, comm, stream);
}

// NOLINTEND(readability-identifier-naming)
