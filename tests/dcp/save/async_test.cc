// Tests background saves: which values they capture, how much memory they hold, and how their
// failures reach the caller.
#include <catch2/generators/catch_generators.hpp>
#include <cstring>

#include "shardkeep/base/status.h"
#include "support/gate.h"
#include "support/job.h"
#include "support/stepped.h"

namespace shardkeep::testing {
namespace {

using namespace std::chrono_literals;

constexpr int64_t kMiB = 1 << 20;

// Overwrites a tensor's elements and marks it as changed, as an in-place LibTorch operation would.
void Scribble(const State& tensor) {
  const View view = ViewOf(tensor);
  std::memset(view.data, 0x55, Volume(view.shape) * SizeOf(view.dtype));
  (tensor.As<DTensor>() != nullptr ? tensor.As<DTensor>()->array() : *tensor.As<State::Tensor>())
      ->MarkChanged();
}

State::Tensor Whole(int64_t count, double base) {
  return Counting(Rows({count}, 1), 0, base).array();
}

struct TwoRanks {
  TwoRanks() = default;
  TwoRanks(const TwoRanks&) = delete;
  TwoRanks& operator=(const TwoRanks&) = delete;
  ~TwoRanks() {
    for (int rank = 0; rank < 2; ++rank) CHECK(FinishSaves(job.comm(rank)).ok());
  }

  absl::Status StartOn(int rank, const State& state, const Location& location,
                       SaveOptions options) {
    options.comm = job.comm(rank);
    options.run.on_warning = [&](const std::string& warning) { warned.push_back(warning); };
    SK_ASSIGN_OR_RETURN(handles.at(rank), SaveAsync(state, location, options));
    return absl::OkStatus();
  }

  absl::Status Start(const Location& location, const SaveOptions& options = {}) {
    return job.Run([&](int rank) { return StartOn(rank, states[rank], location, options); });
  }

  absl::Status Finish() {
    return job.Run([&](int rank) {
      SK_ASSIGN_OR_RETURN(job.saves[rank], handles[rank].Result());
      return absl::OkStatus();
    });
  }

  TempFolder root;
  std::string path = root / "c";
  Job job{2};
  std::vector<State> states = {Map{{"w", Counting(Rows({4}, 2), 0)}},
                               Map{{"w", Counting(Rows({4}, 2), 1)}}};
  std::vector<SaveHandle> handles{2, SaveHandle(nullptr)};
  std::vector<std::string> warned;
};

TEST_CASE_METHOD(TwoRanks, "the checkpoint has the values of the call, whatever changes after it") {
  int64_t counter = 7;
  for (int rank = 0; rank < 2; ++rank) {
    states[rank]["counter"] = Ref(counter);
    states[rank]["own"] = PerRank(Map{{"ema", Of({10.0 + rank})}});
  }
  Gate gate("pwrite");
  RequireOk(Start(gate.Before(path)));
  counter = 8;
  for (State& state : states) {
    Scribble(state["w"]);
    Scribble(state["own"].As<PerRank>()->value()["ema"]);
    state = None();
  }
  handles[0].WaitStaged();
  CHECK_FALSE(handles[0].Done());
  CheckError(Read(path).status(), Code::kNotFound);
  gate.Open();
  RequireOk(Finish());

  CHECK(handles[1].Done());
  State saved = Ok(Read(path));
  CHECK(NumbersOf(saved["w"]) == Numbers{0, 1, 2, 3});
  CHECK(saved["counter"] == State(7));
  CHECK(NumbersOf(saved["own"].As<PerRank>()->all()[1]["ema"]) == Numbers{11});

  const Timing& timing = job.saves[1].timing;
  std::string phases;
  double sum = 0;
  for (const Phase& phase : timing.phases) {
    phases += phase.name + " ";
    sum += phase.seconds;
  }
  CHECK(phases == "wait capture plan stage write commit ");
  CHECK(std::abs(sum - timing.seconds) < 1e-6);
  CHECK(timing.blocked_seconds < timing.seconds);
  CHECK(timing.job_bytes == job.saves[0].bytes_written + job.saves[1].bytes_written);
}

TEST_CASE_METHOD(TwoRanks, "what is wrong at the call is the call's error, and only once") {
  RequireOk(Start(path));
  CheckError(Start(path), Code::kAlreadyExists, {"overwrite"});
  CheckError(Start(root / "d", {.snapshot_memory = -1}), Code::kInvalidArgument,
             {"snapshot_memory"});
  CheckError(job.Run([&](int rank) {
    return StartOn(rank, rank == 0 ? states[0] : State(3), root / "d", {});
  }),
             Code::kInvalidArgument, {"rank 1", "map"});
  RequireOk(Start(root / "d"));
  RequireOk(Finish());
  CHECK(warned.empty());
}

TEST_CASE_METHOD(TwoRanks, "a failure in the background always reaches the caller") {
  Gate full("pwrite", "-00001-0.shard");
  RequireOk(Start(full.Before(path)));
  full.Open(ENOSPC);

  SECTION("by the handle, and then not again") {
    CheckError(Finish(), Code::kResourceExhausted, {"rank 1", "No space left"});
  }
  SECTION("by the next save, which saves nothing") {
    const bool background = GENERATE(false, true);
    CheckError(background ? Start(root / "next")
                          : job.Save(root / "next", [&](int r) { return states[r]; }),
               Code::kResourceExhausted, {"background", "No space left"});
    CHECK(FilesIn(root / "next").empty());
  }
  SECTION("on every rank, even if one has asked") {
    CHECK_FALSE(handles[GENERATE(0, 1)].Result().ok());
    CheckError(Start(root / "next"), Code::kResourceExhausted, {"background"});
  }
  SECTION("by FinishSaves, also after a load") {
    RequireOk(Save(Map{{"n", 1}}, root / "other").status());
    RequireOk(job.Load(root / "other", [](int /*rank*/) { return Map{{"n", 0}}; }));
    CheckError(job.Run([&](int rank) { return FinishSaves(job.comm(rank)); }),
               Code::kResourceExhausted, {"background"});
  }
  CHECK(FilesIn(path).empty());
  CHECK(warned.size() == 1);
  RequireOk(Start(path));
  RequireOk(Finish());
}

TEST_CASE_METHOD(TwoRanks, "a new save, and a load, wait for the save before") {
  for (int version = 0; version < 10; ++version) {
    for (State& state : states) state["version"] = version;
    RequireOk(Start(path, {.overwrite = true}));
  }
  RequireOk(job.Load(path, [](int /*rank*/) { return Map{{"version", None()}}; }));
  CHECK(job.states[1]["version"] == State(9));
  CHECK(FilesIn(path).size() == 3);
}

TEST_CASE_METHOD(TwoRanks, "the job's own calls go on during a write that outlasts its deadlines") {
  const RunOptions impatient{.timeouts = {.absent = 1s, .silent = 1s}};
  Gate gate("fsync", ".shard");
  RequireOk(Start(gate.Before(path), {.run = impatient}));
  const auto end = std::chrono::steady_clock::now() + 2s;
  while (std::chrono::steady_clock::now() < end) {
    RequireOk(
        job.Run([&](int rank) { return Gather(states[rank], {.comm = job.comm(rank)}).status(); }));
  }
  gate.Open();
  RequireOk(Finish());
}

TEST_CASE_METHOD(TwoRanks, "a capped snapshot blocks for the excess, and for no more") {
  constexpr int64_t kCount = 10 * kMiB;
  for (int rank = 0; rank < 2; ++rank) states[rank]["w"] = Counting(Rows({kCount}, 2), rank);
  const int64_t cap = GENERATE(0, 8 * kMiB, 20 * kMiB);
  // Each rank writes five buffers. Only those that the cap has no room for may be written before
  // SaveAsync returns.
  std::atomic<int64_t> writes[2] = {};
  std::promise<void> returned;
  const std::shared_future<void> after = returned.get_future().share();
  const auto intercept = [&](std::string_view call, const std::string& file) {
    if (call != "pwrite" || !file.ends_with(".shard") || cap == 0) return 0;
    const bool excess = ++writes[file.ends_with("-00001-0.shard") ? 1 : 0] <= 5 - cap / (4 * kMiB);
    return excess || after.wait_for(60s) == std::future_status::ready ? 0 : ETIMEDOUT;
  };
  RequireOk(Start({MakePosixStore({.intercept = intercept}), path}, {.snapshot_memory = cap}));
  if (cap > 0) CHECK(std::min(writes[0].load(), writes[1].load()) >= 5 - cap / (4 * kMiB));
  for (State& state : states) Scribble(state["w"]);
  returned.set_value();
  RequireOk(Finish());
  CHECK((Saved(path, {"w"}) == NumbersOf(Whole(kCount, 0))));
}

struct Deferred : TwoRanks {
  Deferred() {
    for (int rank = 0; rank < 2; ++rank) {
      const DTensor weight = Counting(Rows({kCount}, 2), rank);
      moments.emplace_back(Counting(Rows({kCount}, 2), rank, 1));
      states[rank] =
          Map{{"w", weight},
              {"buffer", Of({5, 6})},
              {"rng", PerRank(Of({20.0 + rank}))},
              {"optimizer", std::make_shared<Stepped>(weight.array(), Map{{"m", moments.back()}})}};
    }
  }

  void CheckSaved() {
    State saved = Ok(Read(path));
    CHECK((NumbersOf(saved["w"]) == NumbersOf(Whole(kCount, 0))));
    CHECK((NumbersOf(saved["optimizer"]["m"]) == NumbersOf(Whole(kCount, 1))));
    CHECK(NumbersOf(saved["buffer"]) == Numbers{5, 6});
    CHECK(NumbersOf(saved["rng"].As<PerRank>()->all()[1]) == Numbers{21});
  }

  static constexpr int64_t kCount = 3 * kMiB;
  std::vector<State> moments;
};

TEST_CASE_METHOD(Deferred, "a deferred save returns before the other ranks have even called") {
  RequireOk(Start(root / "first"));
  RequireOk(Finish());
  const std::optional<int64_t> cap = GENERATE(std::optional<int64_t>(), 4 * kMiB);
  for (int rank = 0; rank < 2; ++rank) {
    RequireOk(StartOn(rank, states[rank], path, {.deferred = true, .snapshot_memory = cap}));
    Scribble(states[rank]["buffer"]);
    Scribble(states[rank]["rng"].As<PerRank>()->value());
  }
  for (int rank = 0; rank < 2; ++rank) {
    handles[rank].WaitStaged();
    Scribble(states[rank]["w"]);
    Scribble(moments[rank]);
  }
  RequireOk(Finish());
  CheckSaved();
}

TEST_CASE_METHOD(Deferred, "large tensors that are not the optimizer's are captured at the call") {
  for (int rank = 0; rank < 2; ++rank) states[rank]["ema"] = Counting(Rows({kCount}, 2), rank, 2);
  const std::optional<int64_t> cap = GENERATE(std::optional<int64_t>(), 4 * kMiB, 12 * kMiB);
  RequireOk(job.Run([&](int rank) {
    SK_RETURN_IF_ERROR(
        StartOn(rank, states[rank], path, {.deferred = true, .snapshot_memory = cap}));
    Scribble(states[rank]["ema"]);
    return absl::OkStatus();
  }));
  RequireOk(Finish());
  CheckSaved();
  CHECK((Saved(path, {"ema"}) == NumbersOf(Whole(kCount, 2))));
}

TEST_CASE_METHOD(Deferred, "a tensor that changes too early fails the save, on every rank") {
  const bool parameter = GENERATE(false, true);
  const bool waits = GENERATE(false, true);
  Gate gate("stat");
  RequireOk(Start(gate.Before(path), {.deferred = true}));
  // Only the version counter tells: the elements stay as they are.
  (parameter ? states[1]["w"] : moments[1]).As<DTensor>()->array()->MarkChanged();
  gate.Open();
  if (waits) handles[1].WaitStaged();
  CheckError(Finish(), Code::kFailedPrecondition,
             {"rank 1", parameter ? "'w'" : "'optimizer.m'", "WaitStaged"});
  CHECK(FilesIn(path).empty());
}

TEST_CASE_METHOD(Deferred,
                 "a deferred save keeps its tensors alive, and its errors for the handle") {
  Gate gate("stat");
  RequireOk(Start(gate.Before(path), {.deferred = true}));
  const std::vector<State> small(2, Map{{"n", 1}});
  states = small;
  moments.clear();
  gate.Open();
  RequireOk(Finish());
  CheckSaved();
  RequireOk(Start(path, {.deferred = true}));
  handles[0].WaitStaged();
  CheckError(Finish(), Code::kAlreadyExists);
}

TEST_CASE("background saves connect over TCP when told which interface to use") {
  const TempFolder root;
  const auto save = [&](const char* interface) {
    ::setenv("SHARDKEEP_SOCKET_IFNAME", interface, 1);
    Job job(3);
    absl::Status status = job.Run([&](int rank) -> absl::Status {
      // Long keys make the plan far larger than a socket's buffer.
      State state = Map{{"w", Counting(Rows({6}, 3), rank)}};
      for (int i = 0; i < 2000; ++i) state[std::string(4000, 'k') + std::to_string(i)] = i;
      SK_ASSIGN_OR_RETURN(const SaveHandle handle,
                          SaveAsync(state, root / "c", {.comm = job.comm(rank)}));
      return handle.Result().status();
    });
    ::unsetenv("SHARDKEEP_SOCKET_IFNAME");
    return status;
  };
  CheckError(save("nowhere0"), Code::kInvalidArgument, {"'nowhere0'", "SHARDKEEP_SOCKET_IFNAME"});
  RequireOk(save("lo"));
  CHECK(Saved(root / "c", {"w"}) == Numbers{0, 1, 2, 3, 4, 5});
}

TEST_CASE("a rank that has gone is named at once") {
  const TempFolder root;
  auto comms = Communicator::Threads(2);
  const State state = Map{{"n", 1}};
  const SaveOptions options{.comm = comms[0], .run = {.on_warning = [](const std::string&) {}}};
  auto other = std::async(std::launch::async, [&, comm = std::move(comms[1])]() mutable {
    absl::Status status = SaveAsync(state, root / "a", {.comm = comm})->Result().status();
    comm = nullptr;
    return status;
  });
  RequireOk(Ok(SaveAsync(state, root / "a", options)).Result().status());
  RequireOk(other.get());
  CheckError(SaveAsync(state, root / "b", options).status(), Code::kDeadlineExceeded,
             {"rank 1", "lost"});
}

}  // namespace
}  // namespace shardkeep::testing
