// Tests saves, loads and transfers of CUDA tensors, with threads as ranks. The same cases run on
// real GPUs and on the stand-in (stand_in.h).
#include <catch2/generators/catch_generators.hpp>
#include <latch>

#include "shardkeep/base/status.h"
#include "shardkeep/dcp/cuda/cuda_device.h"
#include "shardkeep/dcp/cuda/nccl.h"
#include "shardkeep/storage/memory_store.h"
#include "support/gpu_memory.h"
#include "support/job.h"
#include "support/random_state.h"
#include "support/stepped.h"

namespace shardkeep::testing {
namespace {

struct Gpus {
  Gpus() {
    if (count == 0) SKIP("there is no GPU");
  }

  // Runs `body` on every rank, with the rank's GPU. If there are too few GPUs, ranks share them,
  // and then do without NCCL.
  absl::Status Run(Job& job, const std::function<absl::Status(int, GpuMemory&)>& body) const {
    return job.Run([&](int rank) {
      GpuMemory gpu(rank % count);
      return body(rank, gpu);
    });
  }

  int count = GpuCount();
  TempFolder root;
};

absl::Status Expect(bool condition, const std::string& what) {
  return condition ? absl::OkStatus() : absl::InternalError(what + " is wrong");
}

TEST_CASE_METHOD(Gpus, "random states, partly on GPUs, move every way") {
  for (const int ranks : {1, std::min(count, 2), std::min(count, 4), std::min(count, 4) + 1}) {
    Job job(ranks);
    for (int seed = 100 * ranks; seed < 100 * ranks + 16; ++seed) {
      CAPTURE(ranks, seed);
      const Location path(MakeMemoryStore(), "c");
      RequireOk(Run(job, [&](int rank, GpuMemory& gpu) {
        return MoveEveryWay(seed, path, job.comm(rank), &gpu);
      }));
    }
  }
}

TEST_CASE_METHOD(Gpus, "large tensors go through the disk and between GPUs, and are cast") {
  const int ranks = std::clamp(count, 2, 3);
  const Dims shape = {2100, 1500};
  const Sharding columns = Sharding::OnMesh(shape, Mesh::Line(ranks), {Shard(1)});
  const Sharding everywhere = Sharding::OnMesh(shape, Mesh::Line(ranks), {Replicate()});
  Job job(ranks);
  RequireOk(Run(job, [&](int rank, GpuMemory& gpu) {
    const LoadOptions options{.comm = job.comm(rank)};
    const State source = Map{{"w", gpu.Upload(Counting(Rows(shape, ranks), rank))}};
    absl::Status checked = job.SaveOn(rank, source, root / "c");
    const auto check = [&](const std::function<absl::StatusOr<LoadReport>(State&)>& fill) {
      for (const auto& [sharding, dtype] :
           {std::pair(columns, DType::kFloat64), std::pair(everywhere, DType::kFloat32)}) {
        State state = Map{{"w", gpu.Upload(DTensor::Zeros(dtype, sharding, rank).value())}};
        checked.Update(fill(state).status());
        checked.Update(
            Expect(gpu.Download(state["w"]) == NumbersOf(Counting(sharding, rank)), "w"));
      }
    };
    for (const LoadMode mode : {LoadMode::kDirect, LoadMode::kExchange, LoadMode::kRank0}) {
      check([&](State& state) {
        return Load(state, root / "c", {.mode = mode, .comm = options.comm});
      });
    }
    check([&](State& state) { return Reshard(state, source, options); });
    const State full = Gather(source, {.comm = options.comm}).value();
    check([&](State& state) { return Scatter(state, full, options); });
    return checked;
  }));
}

TEST_CASE_METHOD(Gpus,
                 "a copy on a GPU and one on the CPU count as replicas only if they are equal") {
  const ReplicaCheck check = GENERATE(ReplicaCheck::kSampled, ReplicaCheck::kWhole);
  Job job(2);
  RequireOk(Run(job, [&](int rank, GpuMemory& gpu) {
    const auto tensor = [&](double base) {
      const State whole = Counting(Rows({300'000}, 1), 0, base).array();
      return rank == 0 ? whole : gpu.Upload(whole);
    };
    return job.SaveOn(rank, Map{{"same", tensor(0)}, {"other", tensor(rank)}}, root / "c",
                      {.replica_check = check});
  }));
  CHECK(job.saves[0].differing == std::vector<std::string>{"other"});
}

TEST_CASE_METHOD(Gpus, "a background save has what the stream had made at the call") {
  const bool deferred = GENERATE(false, true);
  const Sharding rows = Rows({3 << 20}, 2);
  Job job(2);
  RequireOk(Run(job, [&](int rank, GpuMemory& gpu) -> absl::Status {
    const State weight = gpu.Upload(Counting(rows, rank));
    const State buffer = gpu.Upload(Of({5, 6}));
    const State state =
        Map{{"w", weight},
            {"buffer", buffer},
            {"optimizer", std::make_shared<Stepped>(weight.As<DTensor>()->array(), Map())}};
    SK_ASSIGN_OR_RETURN(
        const SaveHandle handle,
        SaveAsync(state, root / "c", {.deferred = deferred, .comm = job.comm(rank)}));
    const std::vector<std::byte> junk(8, std::byte{0x55});
    gpu.Write(ViewOf(buffer).data, junk);
    if (deferred) handle.WaitStaged();
    gpu.Write(ViewOf(weight).data, junk);
    return handle.Result().status();
  }));
  CHECK((Saved(root / "c", {"w"}) == NumbersOf(Counting(Rows({3 << 20}, 1), 0))));
  CHECK(Saved(root / "c", {"buffer"}) == Numbers{5, 6});
}

TEST_CASE_METHOD(Gpus, "a snapshot on the GPU has what the stream had made at the call") {
  const int64_t room = GENERATE(0, 1 << 10, 8 << 20, 64 << 20);
  const bool deferred = GENERATE(false, true);
  const Sharding rows = Rows({3 << 20}, 2);
  Job job(2);
  RequireOk(Run(job, [&](int rank, GpuMemory& gpu) -> absl::Status {
    const State weight = gpu.Upload(Counting(rows, rank));
    const State small = gpu.Upload(Of({1, 2, 3, 4, 5, 6}));
    const State state = Map{{"w", weight},
                            {"tied", weight},
                            {"turned", Strided(*small.As<State::Tensor>(), {3, 2}, {1, 3})},
                            {"own", PerRank(gpu.Upload(Of({1.0 + rank})))}};
    SK_ASSIGN_OR_RETURN(
        const SaveHandle handle,
        SaveAsync(state, root / "c",
                  {.deferred = deferred, .device_memory = room, .comm = job.comm(rank)}));
    const std::vector<std::byte> junk(8, std::byte{0x55});
    for (const State& tensor : {weight, small}) gpu.Write(ViewOf(tensor).data, junk);
    gpu.Read(ViewOf(weight).data, 1);
    return handle.Result().status();
  }));
  for (const char* name : {"w", "tied"}) {
    CHECK((Saved(root / "c", {name}) == NumbersOf(Counting(Rows({3 << 20}, 1), 0))));
  }
  CHECK(Saved(root / "c", {"turned"}) == Numbers{1, 4, 2, 5, 3, 6});
}

// GpuMemory::Write raises no version counter, and neither does the replay of a graph.
TEST_CASE_METHOD(Gpus, "a step that nothing announces fails a deferred save, and tears none") {
  Job job(2);
  std::latch stepped(1);
  CheckError(
      Run(job,
          [&](int rank, GpuMemory& gpu) -> absl::Status {
            const State weight = gpu.Upload(Counting(Rows({3 << 20}, 2), rank));
            const State state =
                Map{{"w", weight},
                    {"optimizer", std::make_shared<Stepped>(weight.As<DTensor>()->array(), Map())}};
            // The first save connects the ranks. In the second, rank 0 cannot copy anything before
            // rank 1 has joined.
            SK_ASSIGN_OR_RETURN(const SaveHandle first,
                                SaveAsync(Map{{"n", 1}}, root / "first", {.comm = job.comm(rank)}));
            if (rank == 1) stepped.wait();
            SK_ASSIGN_OR_RETURN(
                const SaveHandle handle,
                SaveAsync(state, root / "c", {.deferred = true, .comm = job.comm(rank)}));
            if (rank == 0) {
              gpu.Write(ViewOf(weight).data + 5'000'001,
                        std::vector<std::byte>(1, std::byte{0x55}));
              gpu.Read(ViewOf(weight).data, 1);
              stepped.count_down();
            }
            return handle.Result().status();
          }),
      Code::kFailedPrecondition, {"'w' changed during a deferred save"});
  CHECK(absl::IsNotFound(Read(root / "c").status()));
}

TEST_CASE_METHOD(Gpus, "a cast on the GPU that overflows names its tensor") {
  RequireOk(
      Save(Map{{"fine", Of({1, 2})}, {"huge", Of({1, 70'000})}, {"last", Of({3, 4})}}, root / "c")
          .status());
  GpuMemory gpu(0);
  State state;
  for (const char* name : {"fine", "huge", "last"}) state[name] = gpu.Zeros(2, DType::kFloat16);
  CheckError(Load(state, root / "c").status(), Code::kFailedPrecondition, {"'huge'", "float16"});
  RequireOk(Load(state, root / "c", {.drop = {"huge"}}).status());
  CHECK(gpu.Download(state["last"]) == Numbers{3, 4});
}

TEST_CASE_METHOD(Gpus, "overrides and padding reach a GPU") {
  RequireOk(Save(Map{{"grown", Of({1, 2})}}, root / "c").status());
  GpuMemory gpu(0);
  State state = Map{{"grown", gpu.Upload(Of({9, 9, 9}))}, {"given", gpu.Upload(Of({9}))}};
  RequireOk(Load(state, root / "c",
                 {.overrides = {{"given", gpu.Upload(Of({4}))}},
                  .resize = {"grown"},
                  .padding = Padding::kZeros})
                .status());
  CHECK(gpu.Download(state["grown"]) == Numbers{1, 2, 0});
  CHECK(gpu.Download(state["given"]) == Numbers{4});
}

TEST_CASE_METHOD(Gpus, "one rank may have tensors on several GPUs, and in a PerRank") {
  const auto make = [&](double base) {
    State state;
    for (int i = 0; i < std::min(count, 2); ++i)
      state[i] = GpuMemory(i).Upload(Of({base + i, base}));
    state["own"] = PerRank(GpuMemory(count - 1).Upload(Of({base})));
    return state;
  };
  RequireOk(Save(make(5), root / "c").status());
  State loaded = make(0);
  RequireOk(Load(loaded, root / "c").status());
  State resharded = make(0);
  std::swap(resharded[0], resharded[std::min(count, 2) - 1]);
  RequireOk(Reshard(resharded, loaded).status());
  State full = Ok(Gather(resharded));
  for (int i = 0; i < std::min(count, 2); ++i) CHECK(NumbersOf(full[i]) == Numbers{5.0 + i, 5});
  CHECK(NumbersOf(full["own"].As<PerRank>()->all()[0]) == Numbers{5});
}

// A transfer to the rank itself is the only use of NCCL that can run with one GPU.
TEST_CASE_METHOD(Gpus, "NCCL connects a rank to itself") {
  GpuMemory gpu(0);
  const State from = gpu.Upload(Of({1, 2}));
  const State to = gpu.Upload(Of({0, 0}));
  REQUIRE(gpu.Download(to) == Numbers{0, 0});
  Device& device = *Ok(CudaDevice(0));
  const std::unique_ptr<Transport> transport = device.Connect(Ok(device.Invite()), 0, 1);
  const std::span<std::byte> in(ViewOf(to).data, 8);
  RequireOk(transport->Start(
      {{Transfer::Kind::kSend, 0, {ViewOf(from).data, 8}}, {Transfer::Kind::kReceive, 0, in}}));
  RequireOk(transport->Start({{Transfer::Kind::kBroadcast, 0, in}}));
  for (int finished = 0; finished < 2;) {
    const absl::StatusOr<int> more = transport->Poll();
    if (!more.ok()) RequireOk(more.status());
    finished += *more;
  }
  CHECK(gpu.Download(to) == Numbers{1, 2});
}

TEST_CASE_METHOD(Gpus, "a borrowed NCCL communicator carries tensors, and is left usable") {
  const int blocking = GENERATE(0, 1);
  Job job(std::min(count, 3));
  ncclUniqueId id{};
  REQUIRE(ncclGetUniqueId(&id) == ncclSuccess);
  const Location path(MakeMemoryStore(), "c");
  RequireOk(Run(job, [&](int rank, GpuMemory& gpu) {
    ncclComm_t nccl = nullptr;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = blocking;
    ncclResult_t state = ncclCommInitRankConfig(&nccl, job.size(), id, rank, &config);
    while (state == ncclInProgress) ncclCommGetAsyncError(nccl, &state);
    SK_RETURN_IF_ERROR(BorrowNccl(*job.comm(rank), nccl));
    absl::Status checked = MoveEveryWay(7, path, job.comm(rank), &gpu);
    checked.Update(BorrowNccl(*job.comm(rank), nullptr));
    checked.Update(Expect(!BorrowNccl(*Communicator::Threads(5)[4], nccl).ok(), "another rank"));
    checked.Update(
        Expect(ncclCommGetAsyncError(nccl, &state) == ncclSuccess && state == ncclSuccess,
               "the communicator"));
    ncclCommAbort(nccl);
    return checked;
  }));
}

}  // namespace
}  // namespace shardkeep::testing
