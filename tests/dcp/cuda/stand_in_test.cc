// Tests what only the stand-in (stand_in.h) can show: which CUDA and NCCL calls are made, and what
// happens when they fail. A breach of the libraries' rules makes the call fail, so the cases of
// gpu_test.cc notice breaches too.
#include "dcp/cuda/stand_in.h"

#include <atomic>
#include <barrier>
#include <catch2/generators/catch_generators.hpp>
#include <thread>

#include "shardkeep/base/status.h"
#include "shardkeep/dcp/cuda/cuda_device.h"
#include "shardkeep/dcp/cuda/nccl.h"
#include "shardkeep/dcp/pipeline/buffer.h"
#include "shardkeep/storage/posix_store.h"
#include "support/gpu_memory.h"
#include "support/job.h"

namespace shardkeep::testing {
namespace {

using namespace std::chrono_literals;
using stand_in::Count;
using stand_in::Counts;
using stand_in::SetFaults;

constexpr int64_t kMiB = 1 << 20;
// The shape of a float32 tensor of 48 MiB.
const Dims kShape = {3072, 4096};

// Three ranks on GPUs 1 to 3, which have a tensor by rows and want it in another layout.
struct ThreeGpus {
  ThreeGpus() { stand_in::TakeViolations(); }
  ThreeGpus(const ThreeGpus&) = delete;
  ThreeGpus& operator=(const ThreeGpus&) = delete;
  ~ThreeGpus() {
    SetFaults({});
    CHECK(stand_in::TakeViolations().empty());
  }

  using Fill = std::function<absl::Status(int rank, State& state, const State& source)>;

  absl::Status Run(Placement wanted, const Fill& fill, const stand_in::Faults& faults = {}) {
    const Sharding sharding = Sharding::OnMesh(kShape, Mesh::Line(3), {wanted});
    std::barrier ready(3, [&]() noexcept {
      SetFaults(faults);
      before = Count();
    });
    std::barrier done(3, [&]() noexcept { after = Count(); });
    absl::Status outcome = job.Run([&](int rank) {
      GpuMemory gpu(rank + 1);
      const State source = Map{{"w", gpu.Upload(Counting(Rows(kShape, 3), rank))}};
      State state = Map{{"w", gpu.Upload(Blank(sharding, rank))}};
      ready.arrive_and_wait();
      absl::Status status = fill(rank, state, source);
      done.arrive_and_wait();
      if (status.ok() && gpu.Download(state["w"]) != NumbersOf(Counting(sharding, rank))) ++wrong;
      return status;
    });
    SetFaults({});
    return outcome;
  }

  absl::Status Reshard(Placement wanted, const stand_in::Faults& faults = {},
                       const RunOptions& run = {}) {
    const auto fill = [&](int rank, State& state, const State& source) {
      return shardkeep::Reshard(state, source, {.comm = job.comm(rank), .run = run}).status();
    };
    return Run(wanted, fill, faults);
  }

  absl::Status SaveAndLoad(const stand_in::Faults& faults = {}, const RunOptions& run = {}) {
    const auto fill = [&](int rank, State& state, const State& source) {
      SK_RETURN_IF_ERROR(job.SaveOn(rank, source, root / "c", {.overwrite = true, .run = run}));
      return job.LoadOn(rank, state, root / "c", {.mode = LoadMode::kDirect, .run = run});
    };
    return Run(Shard(1), fill, faults);
  }

  int64_t Grew(int64_t Counts::* count) const { return after.*count - before.*count; }

  TempFolder root;
  Job job{3};
  Counts before;
  Counts after;
  // How many ranks were told of success and have wrong elements.
  std::atomic<int> wrong = 0;
};

TEST_CASE_METHOD(ThreeGpus, "a save and a load use pinned buffers, which are pinned once") {
  const RunOptions run{.threads = 1};
  int64_t pinned = 0;
  for (int i = 0; i < 4; ++i) {
    RequireOk(SaveAndLoad({}, run));
    pinned += Grew(&Counts::pinned_bytes);
    CHECK(Grew(&Counts::pageable_bytes) == 0);
    // The first call allocates each GPU's scratch memory.
    CHECK(Grew(&Counts::allocated_bytes) <= (i == 0 ? 3 * 5 * kMiB : 0));
    CHECK(after.selections[0] == before.selections[0]);
  }
  CHECK(pinned <= 3 * 3 * 4 * kMiB);
  CHECK(wrong == 0);
}

TEST_CASE_METHOD(ThreeGpus, "without the wait for the caller's stream, the data would be wrong") {
  RequireOk(GENERATE(true, false) ? SaveAndLoad({.skip_stream_waits = true})
                                  : Reshard(Replicate(), {.skip_stream_waits = true}));
  CHECK(wrong == 3);
}

TEST_CASE_METHOD(ThreeGpus, "without the wait for a copy to end, the data would be wrong") {
  RequireOk(SaveAndLoad({.skip_event_waits = true}));
  CHECK(wrong == 3);
}

TEST_CASE_METHOD(ThreeGpus, "dense tensors are broadcast and shards are sent, in bounded scratch") {
  const RunOptions run{.memory = 16 * kMiB};
  RequireOk(Reshard(Replicate(), {}, run));
  CHECK(Grew(&Counts::broadcast_bytes) == 48 * kMiB);
  CHECK(Grew(&Counts::sent_bytes) == 0);
  CHECK(Grew(&Counts::communicators) == 3);

  RequireOk(Reshard(Shard(1), {}, run));
  CHECK(Grew(&Counts::broadcast_bytes) == 0);
  CHECK(Grew(&Counts::sent_bytes) == 32 * kMiB);
  CHECK(Grew(&Counts::allocated_bytes) <= 3 * run.memory);
  CHECK(Grew(&Counts::pageable_bytes) == 0);
  CHECK(after.selections[0] == before.selections[0]);
  CHECK(wrong == 0);
}

TEST_CASE_METHOD(ThreeGpus, "a gather and a scatter use pinned buffers, with NCCL or without") {
  const RunOptions run{.use_nccl = GENERATE(true, false)};
  RequireOk(Run(Shard(1), [&](int rank, State& state, const State& source) -> absl::Status {
    SK_ASSIGN_OR_RETURN(const State full, Gather(source, {.comm = job.comm(rank), .run = run}));
    return Scatter(state, full, {.comm = job.comm(rank), .run = run}).status();
  }));
  CHECK(Grew(&Counts::pageable_bytes) == 0);
  // Two thirds of the tensor go to rank 0 and back.
  CHECK((Grew(&Counts::sent_bytes) + kMiB / 2) / kMiB == (run.use_nccl ? 64 : 0));
  CHECK(wrong == 0);
}

TEST_CASE_METHOD(ThreeGpus, "a GPU that fails before NCCL has connected holds nobody up") {
  RequireOk(SaveAndLoad());
  CheckError(Reshard(Shard(1), {.broken_gpu = 2}), Code::kUnavailable,
             {"rank 1", "CUDA cannot wait"});
  RequireOk(Reshard(Shard(1)));
  CHECK(wrong == 0);
}

TEST_CASE_METHOD(ThreeGpus, "Shardkeep's threads do not break the capture of a graph") {
  GpuMemory trainer(0);
  const stand_in::Faults faults{
      .capturing = static_cast<cudaStream_t>(ViewOf(trainer.Zeros(1, DType::kUInt8)).stream)};
  RequireOk(SaveAndLoad(faults));
  RequireOk(Reshard(Shard(1), faults));
  CHECK(wrong == 0);
}

TEST_CASE_METHOD(ThreeGpus, "NCCL's communicator is released, unless transfers keep coming") {
  RequireOk(SaveAndLoad());
  const auto load = [&](int rank, State& state, const State& /*source*/) {
    return job.LoadOn(rank, state, root / "c", {.mode = LoadMode::kExchange});
  };
  const auto made_and_ended = [&] {
    return std::pair(Grew(&Counts::communicators), Grew(&Counts::aborts));
  };
  for (int i = 0; i < 2; ++i) {
    RequireOk(Run(Replicate(), load));
    CHECK(made_and_ended() == std::pair(3L, 3L));
  }
  for (const auto& expected : {std::pair(3L, 3L), std::pair(3L, 0L), std::pair(0L, 0L)}) {
    RequireOk(Reshard(Shard(1)));
    CHECK(made_and_ended() == expected);
  }
  RequireOk(job.Run([&](int rank) { return FinishSaves(job.comm(rank)); }));
  CHECK((Count().aborts - after.aborts == 3 && wrong == 0));
}

TEST_CASE("a call on a stream that is capturing a graph is refused") {
  const TempFolder root;
  GpuMemory gpu(0);
  const State tensor = gpu.Upload(Of({1}));
  SetFaults({.capturing = static_cast<cudaStream_t>(ViewOf(tensor).stream)});
  const absl::Status saved = Save(Map{{"w", tensor}}, root / "c").status();
  SetFaults({});
  CheckError(saved, Code::kInvalidArgument, {"capturing a CUDA graph"});
}

TEST_CASE("a thread's current GPU is left alone, and gets no context") {
  const TempFolder root;
  const State state = Map{{"w", GpuMemory(2).Upload(Of({1}))}};
  const int64_t before = Count().selections[0];
  int current = -1;
  absl::Status saved;
  std::jthread([&] {
    saved = Save(state, root / "c").status();
    cudaGetDevice(&current);
  }).join();
  RequireOk(saved);
  CHECK((current == 0 && Count().selections[0] == before));
}

TEST_CASE_METHOD(ThreeGpus,
                 "a failure of NCCL aborts it everywhere, and the next call starts anew") {
  const stand_in::Faults faults =
      GENERATE(stand_in::Faults{.failing_rank = 1}, stand_in::Faults{.unwelcome_rank = 1});
  CheckError(Reshard(Shard(1), faults), Code::kUnavailable, {"rank 1", "NCCL", "network error"});
  CHECK(Grew(&Counts::aborts) == 3);
  RequireOk(Reshard(Shard(1)));
  CHECK(wrong == 0);
}

TEST_CASE_METHOD(ThreeGpus, "a transfer that never ends meets the deadline") {
  RunOptions run;
  run.timeouts.stalled = 3s;
  const auto fill = [&](int rank, State& state, const State& source) {
    return shardkeep::Reshard(state, source,
                              {.comm = job.comm(rank), .run = rank == 0 ? run : RunOptions()})
        .status();
  };
  const auto [wanted, step] = GENERATE(std::pair(Shard(1), "in a transfer with ranks 1-2"),
                                       std::pair(Replicate(), "in a broadcast from rank 0"));
  CheckError(Run(wanted, fill, {.wedged_rank = 2}), Code::kDeadlineExceeded,
             {step, "no rank has made progress"});
  CHECK(Grew(&Counts::aborts) == 3);
}

TEST_CASE_METHOD(ThreeGpus, "a failing disk leaves NCCL with nothing unmatched") {
  RequireOk(SaveAndLoad());
  const Placement wanted = GENERATE(Replicate(), Shard(1));
  // After two transfers, only a failure would end NCCL's communicator.
  for (int i = 0; i < 2; ++i) RequireOk(Reshard(wanted));
  // The failing rank reads the index, three footers, and at least four batches of data.
  for (const int calls : {5, 7}) {
    std::atomic<int> left = calls;
    const auto intercept = [&](std::string_view call, const std::string& /*path*/) {
      return call == "pread" && --left < 0 ? EIO : 0;
    };
    const Location failing(MakePosixStore({.intercept = intercept}), root / "c");
    const auto fill = [&](int rank, State& state, const State& /*source*/) {
      return job.LoadOn(rank, state, rank == 1 ? failing : root / "c",
                        {.mode = LoadMode::kExchange});
    };
    CheckError(Run(wanted, fill), Code::kUnavailable, {"rank 1", "Input/output", "overwritten"});
    CHECK(Grew(&Counts::aborts) == 0);
  }
  RequireOk(Reshard(wanted));
  CHECK(wrong == 0);
}

TEST_CASE_METHOD(ThreeGpus, "a full GPU is an error on every rank") {
  // First take the GPU buffers that other tests have left in the pool.
  std::vector<Buffer> taken;
  SetFaults({.out_of_memory = true});
  for (auto buffer = Buffer::On(Ok(CudaDevice(1))); buffer.ok();
       buffer = Buffer::On(*CudaDevice(1))) {
    taken.push_back(*std::move(buffer));
  }
  SetFaults({});
  CheckError(Reshard(Shard(1), {.out_of_memory = true}), Code::kResourceExhausted,
             {"rank", "out of memory"});
  RequireOk(Reshard(Shard(1)));
  CHECK(wrong == 0);
}

TEST_CASE_METHOD(ThreeGpus,
                 "a borrowed communicator is used, and is aborted by its owner's means") {
  ncclUniqueId id{};
  ncclGetUniqueId(&id);
  std::vector<ncclComm_t> lent(3);
  std::atomic<int> aborted = 0;
  const auto lend = [&](int rank) {
    return BorrowNccl(*job.comm(rank), lent[rank], [&, rank] {
      ++aborted;
      ncclCommAbort(lent[rank]);
    });
  };
  RequireOk(job.Run([&](int rank) {
    cudaSetDevice(rank + 1);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclCommInitRankConfig(&lent[rank], 3, id, rank, &config);
    return rank == 2 ? absl::OkStatus() : lend(rank);
  }));
  CheckError(Reshard(Shard(1)), Code::kInvalidArgument, {"only ranks 0-1 called BorrowNccl"});
  RequireOk(lend(2));
  RequireOk(Reshard(Shard(1)));
  CHECK((Grew(&Counts::communicators) == 0 && Grew(&Counts::sent_bytes) > 0 && wrong == 0));
  CheckError(Reshard(Shard(1), {.failing_rank = 0}), Code::kUnavailable, {"NCCL"});
  CHECK(aborted == 3);
}

TEST_CASE("the stand-in objects to misordered calls") {
  GpuMemory gpu(0);
  const State tensor = gpu.Zeros(8, DType::kUInt8);
  std::byte* data = ViewOf(tensor).data;
  Device& device = *Ok(CudaDevice(0));
  const std::unique_ptr<Transport> transport = device.Connect(Ok(device.Invite()), 0, 1);
  RequireOk(transport->Start({{Transfer::Kind::kSend, 0, {data, 1}},
                              {Transfer::Kind::kSend, 0, {data + 1, 2}},
                              {Transfer::Kind::kReceive, 0, {data + 3, 2}},
                              {Transfer::Kind::kReceive, 0, {data + 5, 1}}}));
  absl::StatusOr<int> finished = 0;
  while (finished.value_or(1) == 0) finished = transport->Poll();
  CheckError(finished.status(), Code::kUnavailable, {"invalid usage"});
  CHECK(stand_in::TakeViolations().at(0) == "the two ends of a transfer differ in size");
}

}  // namespace
}  // namespace shardkeep::testing
