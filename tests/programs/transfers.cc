#include "programs/transfers.h"

#include <atomic>
#include <csignal>
#include <cstring>
#include <fstream>
#include <iostream>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/storage/posix_store.h"
#include "support/random_state.h"
#include "support/tensors.h"

#ifdef SHARDKEEP_WITH_CUDA
#include "support/gpu_memory.h"
#endif

namespace shardkeep::testing {
namespace {

// Returns a rank's part of 24 tensors of 4 MiB each.
State Layers(Placement placement, int rank, int ranks, bool filled) {
  const Sharding sharding = Sharding::OnMesh({1024, 1024}, Mesh::Line(ranks), {placement});
  State state;
  for (int i = 0; i < 24; ++i)
    state[i] = filled ? Counting(sharding, rank, i) : Blank(sharding, rank);
  return state;
}

absl::Status CheckLayers(State& state, Placement placement, int rank, int ranks) {
  const Sharding sharding = Sharding::OnMesh({1024, 1024}, Mesh::Line(ranks), {placement});
  for (int i = 0; i < 24; ++i) {
    if (NumbersOf(state[i]) != NumbersOf(Counting(sharding, rank, i))) {
      return absl::InternalError("an element is wrong");
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status RandomMoves(const Arguments& arguments, [[maybe_unused]] int rank) {
  std::unique_ptr<Memory> gpu;
#ifdef SHARDKEEP_WITH_CUDA
  if (arguments.back() == "cuda") gpu = std::make_unique<GpuMemory>(rank % std::max(GpuCount(), 1));
#endif
  SK_ASSIGN_OR_RETURN(const auto comm, Communicator::Default());
  absl::Status checked;
  for (int seed = 0; seed < std::stoi(arguments.at(2)); ++seed) {
    checked.Update(MoveEveryWay(1000 * comm->size() + seed, absl::StrCat(arguments[1], "/", seed),
                                comm, gpu.get()));
  }
  return checked;
}

absl::Status CountReads(const Arguments& arguments, int rank, int ranks) {
  const std::string& how = arguments.at(2);
  if (how == "save") return Save(Layers(Shard(0), rank, ranks, true), arguments[1]).status();
  const Placement placement = how == "columns" ? Shard(1) : Replicate();
  State state = Layers(placement, rank, ranks, false);
  const int64_t before = ProcSelfNumber("io", "rchar:");
  SK_RETURN_IF_ERROR(Load(state, arguments[1], {.mode = LoadMode::kExchange}).status());
  Print("rchar", rank, ProcSelfNumber("io", "rchar:") - before);
  return CheckLayers(state, placement, rank, ranks);
}

absl::Status Huge(int rank) {
  constexpr int64_t kSize = (int64_t{1} << 32) + 1;
  const int64_t marks[] = {1, int64_t{1} << 31, kSize - 1};
  State state = Map{{"w", Zeros({kSize}, DType::kUInt8)}};
  std::byte* data = ViewOf(state["w"]).data;
  if (rank != 0) std::memset(data, 1, kSize);
  for (const int64_t at : marks) data[at] = rank == 0 ? std::byte{7} : std::byte{0};
  SK_RETURN_IF_ERROR(Scatter(state, state).status());

  if (rank == 0) state = Map();
  SK_ASSIGN_OR_RETURN(State full, Gather(state));
  if (rank == 0) data = ViewOf(full["w"]).data;
  bool right = true;
  for (const int64_t at : marks) right &= std::exchange(data[at], std::byte{0}) == std::byte{7};
  right &= data[0] == std::byte{0} && std::memcmp(data, data + 1, kSize - 1) == 0;
  return right ? absl::OkStatus() : absl::InternalError("a byte is wrong");
}

absl::Status Budget(const Arguments& arguments, int rank, int ranks) {
  const auto make = [&](Placement placement) {
    State state;
    for (int i = 0; i < 16; ++i) {
      state[i] = Blank(Sharding::OnMesh({4096, 4096}, Mesh::Line(ranks), {placement}), rank);
    }
    return state;
  };
  const State rows = make(Shard(0));
  State columns = make(Shard(1));
  // The save uses one thread, because its buffers stay in the pool, where they would hide those of
  // the calls that are measured.
  SK_RETURN_IF_ERROR(Save(rows, arguments.at(1), {.run = {.threads = 1}}).status());

  const RunOptions run{.memory = 32 << 20};
  const auto measure = [&](const std::string& label, const std::function<absl::Status()>& call) {
    std::ofstream("/proc/self/clear_refs") << "5";
    const int64_t before = ProcSelfNumber("status", "VmRSS:");
    SK_RETURN_IF_ERROR(call());
    Print(label, rank, (ProcSelfNumber("status", "VmHWM:") - before) << 10);
    return absl::OkStatus();
  };
  for (const LoadMode mode : {LoadMode::kRank0, LoadMode::kExchange}) {
    SK_RETURN_IF_ERROR(measure(ToString(mode), [&] {
      return Load(columns, arguments[1], {.mode = mode, .run = run}).status();
    }));
  }
  SK_RETURN_IF_ERROR(
      measure("reshard", [&] { return Reshard(columns, rows, {.run = run}).status(); }));
  absl::StatusOr<State> full;
  SK_RETURN_IF_ERROR(
      measure("gather", [&] { return (full = Gather(columns, {.run = run})).status(); }));
  return measure("scatter", [&] { return Scatter(columns, *full, {.run = run}).status(); });
}

absl::Status FailInStream(const Arguments& arguments, int rank, int ranks) {
  const std::string how = rank == ranks - 1 ? arguments.at(2) : "";
  // The eighth read is late enough for the footers to have been read, and the transfers to have
  // begun.
  std::atomic<int> reads_left = 8;
  const auto intercept = [&](std::string_view call, const std::string& path) {
    if (how.empty() || call != "pread" || !path.ends_with(".shard") || --reads_left > 0) return 0;
    return how == "frozen" ? std::raise(SIGSTOP) : EIO;
  };
  State state = Layers(Replicate(), rank, ranks, false);
  LoadOptions options{.mode = LoadMode::kExchange, .run = {.threads = 2}};
  if (arguments[2] == "frozen") options.run.timeouts.silent = std::chrono::seconds(3);
  absl::Status failure =
      Load(state, {MakePosixStore({.intercept = intercept}), arguments[1]}, options).status();
  if (absl::IsDeadlineExceeded(failure)) return failure;
  SK_RETURN_IF_ERROR(Load(state, arguments[1], options).status());
  SK_RETURN_IF_ERROR(CheckLayers(state, Replicate(), rank, ranks));
  return failure;
}

absl::Status PrintGpus() {
#ifdef SHARDKEEP_WITH_CUDA
  Print("gpus", 0, GpuCount());
#endif
  return absl::OkStatus();
}

}  // namespace shardkeep::testing
