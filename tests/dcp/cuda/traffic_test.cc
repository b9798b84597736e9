// Tests, with the counts of the stand-in (stand_in.h), that the work is done on the GPU: how much
// crosses PCIe, how often the host waits, and what memory is held. Also tests the ways without
// kernels or room.

#include <catch2/generators/catch_generators.hpp>
#include <future>

#include <catch2/matchers/catch_matchers_container_properties.hpp>
#include "dcp/cuda/stand_in.h"
#include "shardkeep/base/status.h"
#include "shardkeep/dcp/pipeline/buffer.h"
#include "shardkeep/dcp/pipeline/device.h"
#include "shardkeep/dcp/save/pending_save.h"
#include "shardkeep/storage/memory_store.h"
#include "support/gpu_memory.h"
#include "support/job.h"
#include "support/random_state.h"
#include "support/stepped.h"

namespace shardkeep::testing {
namespace {

using stand_in::Count;
using stand_in::Counts;
using stand_in::Faults;
using stand_in::SetFaults;

constexpr int64_t kMiB = 1 << 20;

struct OneGpu {
  OneGpu() {
    RequireOk(FinishSaves());
    stand_in::TakeViolations();
  }
  OneGpu(const OneGpu&) = delete;
  OneGpu& operator=(const OneGpu&) = delete;
  ~OneGpu() {
    SetFaults({});
    CHECK(FinishSaves().ok());
    CHECK_THAT(stand_in::TakeViolations(), Catch::Matchers::IsEmpty());
  }

  // Makes the first call on the GPU, which tries the kernels out.
  void WarmUp() { RequireOk(Save(Map{{"w", gpu.Upload(Of({1}))}}, root / "first").status()); }

  // Runs `call`, after which Grew says what it has added to a count.
  void Measure(const std::function<absl::Status()>& call) {
    before = Count();
    const absl::Status status = call();
    after = Count();
    RequireOk(status);
  }
  int64_t Grew(int64_t Counts::* count) const { return after.*count - before.*count; }

  State Numbered(const Dims& shape, double base = 0) {
    return gpu.Upload(Counting(Rows(shape, 1), 0, base).array());
  }

  TempFolder root;
  GpuMemory gpu{0};
  Counts before;
  Counts after;
};

TEST_CASE_METHOD(OneGpu, "the workload `many` crosses PCIe in under 100 copies and 10 waits") {
  constexpr int kTensors = 12'288;
  WarmUp();
  // Among the tensors are step counts in host memory, as in the state of AdamW.
  State state;
  for (int i = 0; i < kTensors; ++i) {
    state[2 * i] = gpu.Zeros(64 * 64, DType::kFloat32);
    if (i % 3 == 0) state[2 * i + 1] = Of({1.0 * i});
  }
  state[0] = Numbered({64, 64});
  const std::string way = GENERATE("blocking", "background", "snapshot");
  Measure([&]() -> absl::Status {
    if (way == "blocking") return Save(state, root / "c").status();
    SaveOptions options;
    if (way == "snapshot") options.device_memory = 200 * kMiB;
    SK_ASSIGN_OR_RETURN(const SaveHandle saving, SaveAsync(state, root / "c", options));
    return saving.Result().status();
  });
  CHECK((Grew(&Counts::pcie_copies) < 100 && Grew(&Counts::waits) < 10));
  CHECK(Grew(&Counts::pcie_bytes) < 194 * kMiB);

  state[0] = Numbered({64, 64}, 5);
  state[7] = Of({0});
  Measure([&] { return Load(state, root / "c").status(); });
  CHECK((Grew(&Counts::pcie_copies) < 100 && Grew(&Counts::waits) < 10));
  CHECK(gpu.Download(state[0]) == gpu.Download(Numbered({64, 64})));
  CHECK(NumbersOf(state[7]) == Numbers{3});
}

TEST_CASE_METHOD(OneGpu, "transposes and casts are done on the GPU") {
  WarmUp();
  const State rows = Numbered({1000, 3000});
  const State turned = Strided(*rows.As<State::Tensor>(), {3000, 1000}, {1, 3000});
  Measure([&] { return Save(Map{{"w", turned}}, root / "c").status(); });
  CHECK((Grew(&Counts::pcie_copies) == 3 && Grew(&Counts::waits) == 1));

  const State::Tensor wide = gpu.Zeros(3'000'000, DType::kFloat64);
  State state = Map{{"w", Strided(wide, {3000, 1000}, {1, 3000})}};
  Measure([&] { return Load(state, root / "c").status(); });
  CHECK((Grew(&Counts::pcie_copies) == 3 && Grew(&Counts::waits) == 1));
  CHECK(Grew(&Counts::pcie_bytes) == 12'000'000);
  CHECK((gpu.Download(wide) == gpu.Download(rows)));
}

TEST_CASE("replicas are hashed where they lie, and each rank moves only what it writes") {
  const TempFolder root;
  Job job(2);
  const int64_t before = Count().pcie_bytes;
  RequireOk(job.Run([&](int rank) {
    GpuMemory gpu(rank);
    State state;
    for (int i = 0; i < 8; ++i) state[i] = gpu.Zeros(kMiB, DType::kFloat32);
    return job.SaveOn(rank, state, root / "c");
  }));
  CHECK(job.saves[0].differing.empty());
  // The trial of the kernels moves 0.6 MiB on each GPU.
  CHECK(Count().pcie_bytes - before < 34 * kMiB);
}

TEST_CASE_METHOD(OneGpu, "a snapshot on the GPU does not wait for the trainer's stream") {
  WarmUp();
  const State state = Map{{"w", Numbered({kMiB})}, {"b", Numbered({3})}, {"step", Of({7})}};
  const SaveOptions options{.overwrite = true, .device_memory = 5 * kMiB};
  RequireOk(Ok(SaveAsync(state, root / "c", options)).Result().status());

  std::promise<void> go;
  std::future<void> gone = go.get_future();
  const auto stream = static_cast<cudaStream_t>(ViewOf(*state.Find({"w"})).stream);
  cudaLaunchHostFunc(
      stream, [](void* gate) { static_cast<std::future<void>*>(gate)->wait(); }, &gone);
  const int64_t allocated = Count().allocated_bytes;
  const SaveHandle saving = Ok(SaveAsync(state, root / "c", options));
  saving.WaitStaged();
  gpu.Write(ViewOf(*state.Find({"w"})).data, std::vector<std::byte>(64, std::byte{0x55}));
  CHECK_FALSE(saving.Done());
  go.set_value();
  CHECK(gpu.Download(*state.Find({"w"}))[0] != 0);
  RequireOk(saving.Result().status());
  CHECK((Saved(root / "c", {"w"}) == NumbersOf(Counting(Rows({kMiB}, 1), 0))));
  CHECK(Count().allocated_bytes == allocated);
}

TEST_CASE_METHOD(OneGpu, "a snapshot keeps to `device_memory`, and does without if it must") {
  WarmUp();
  State state;
  for (int i = 0; i < 4; ++i) state[i] = Numbered({2 * kMiB}, i);
  const bool full = GENERATE(false, true);
  SetFaults({.out_of_memory = full});
  Measure([&]() -> absl::Status {
    SK_ASSIGN_OR_RETURN(const SaveHandle saving,
                        SaveAsync(state, root / "c", {.device_memory = 20 * kMiB}));
    for (int i = 0; i < 4; ++i)
      gpu.Write(ViewOf(state[i]).data, std::vector<std::byte>(4, std::byte{9}));
    for (int i = 0; i < 4; ++i) gpu.Read(ViewOf(state[i]).data, 1);
    return saving.Result().status();
  });
  CHECK(Grew(&Counts::allocated_bytes) == (full ? 0 : 16 * kMiB));
  for (int i = 0; i < 4; ++i) {
    CHECK((Saved(root / "c", {i}) == NumbersOf(Counting(Rows({2 * kMiB}, 1), 0, i))));
  }
}

TEST_CASE_METHOD(OneGpu, "without kernels, or room for them, the CPU does their work") {
  const Faults faults = GENERATE(Faults{.no_kernels = true}, Faults{.wrong_kernels = true},
                                 Faults{.refused_size = kBufferSize + Workbench::kFlags * 8});
  SetFaults(faults);
  WarmUp();
  Measure([&] {
    absl::Status status;
    for (int seed = 0; seed < 12; ++seed) {
      status.Update(MoveEveryWay(seed, {MakeMemoryStore(), "c"}, Communicator::Single(), &gpu));
    }
    return status;
  });
  CHECK((Grew(&Counts::launches) == 0 && Grew(&Counts::pcie_copies) > 0));
}

TEST_CASE_METHOD(OneGpu, "closing a run frees its pinned memory, and all that it took on the GPU") {
  const State weight = Numbered({3 * kMiB});
  State state = Map{{"w", weight},
                    {"optimizer", std::make_shared<Stepped>(*weight.As<State::Tensor>(), Map())},
                    {"other", Numbered({kMiB})}};
  const Counts start = Count();
  Checkpointer run = Ok(Checkpointer::Open(
      root / "run", {.deferred = true, .device_memory = 5 * kMiB, .quiet = true}));
  RequireOk(Ok(run.Save(state, 1)).Result().status());
  RequireOk(run.Resume(state).status());
  CHECK(Count().pinned_bytes - Count().unpinned_bytes >= 16 * kMiB);
  RequireOk(run.Close());
  const Counts end = Count();
  CHECK(end.pinned_bytes == end.unpinned_bytes);
  CHECK(end.allocated_bytes - start.allocated_bytes == end.freed_bytes - start.freed_bytes);
}

TEST_CASE_METHOD(OneGpu, "an incremental save finds which of a GPU's tensors have changed") {
  const State state =
      Map{{"base", Numbered({kMiB / 2})}, {"head", Numbered({kMiB / 2}, 1)}, {"step", Of({7})}};
  const bool background = GENERATE(false, true);
  Checkpointer run = Ok(Checkpointer::Open(
      root / "run", {.retention = {.keep_last = 1}, .background = background, .quiet = true}));
  const auto save = [&](int64_t step) { return Ok(Ok(run.Save(state, step)).Result()); };
  save(1);
  CHECK(save(2).bytes_written < 1000);
  gpu.Write(ViewOf(*state.Find({"head"})).data + 9'001, std::vector(1, std::byte{0x55}));
  CHECK(save(3).bytes_written > 2 * kMiB);
  RequireOk(run.Close());
  for (const char* key : {"base", "head"})
    CHECK((Saved(root / "run", {key}) == gpu.Download(*state.Find({key}))));
}

TEST_CASE_METHOD(OneGpu, "a GPU's tensors are copied straight into the local tier's files") {
  const TempFolder memory("/dev/shm");
  State state = Map{{"w", Numbered({5 * kMiB})}, {"small", Numbered({1000}, 1)}};
  const auto start = Count();
  Checkpointer run = Ok(Checkpointer::Open(
      root / "run", {.quiet = true, .local = memory / "node", .durable_every = 100}));
  for (int64_t step = 1; step <= 4; ++step) {
    gpu.Write(ViewOf(state["w"]).data + 9'001, std::vector(1, static_cast<std::byte>(step)));
    CHECK(Ok(Ok(run.Save(state, step)).Result()).local);
  }
  // Two files of 20 MiB take turns, and one buffer has the rest.
  CHECK(Count().pinned_bytes - start.pinned_bytes <= 44 * kMiB);
  const auto saved = gpu.Download(state["w"]);
  gpu.Write(ViewOf(state["w"]).data + 9'001, std::vector(1, std::byte{0x55}));
  CHECK(Ok(run.Resume(state)).local);
  CHECK((gpu.Download(state["w"]) == saved));
  RequireOk(run.Close());
  CHECK(Count().pinned_bytes == Count().unpinned_bytes);
  CHECK((Saved(root / "run", {"w"}) == saved));
}

TEST_CASE_METHOD(OneGpu, "after a resume, the first save finds its buffers pinned") {
  State state = Map{{"w", Numbered({5 * kMiB})}};
  RequireOk(Ok(Checkpointer::Open(root / "run", {.background = false, .quiet = true}))
                .Save(state, 1)
                .status());
  RequireOk(FinishSaves());
  Checkpointer run = Ok(Checkpointer::Open(root / "run", {.quiet = true, .run = {.threads = 1}}));
  RequireOk(run.Resume(state).status());
  PendingSave::AwaitAll();
  Measure([&]() -> absl::Status {
    SK_ASSIGN_OR_RETURN(const SaveHandle saving, run.Save(state, 2));
    return saving.Result().status();
  });
  CHECK((Grew(&Counts::pinned_bytes) == 0 && Grew(&Counts::pcie_bytes) == 20 * kMiB));
}

}  // namespace
}  // namespace shardkeep::testing
