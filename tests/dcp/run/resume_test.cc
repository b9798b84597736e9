// Tests which checkpoint a Checkpointer resumes from, and what it does about damage.
#include <catch2/generators/catch_generators.hpp>

#include "shardkeep/base/status.h"
#include "support/gate.h"
#include "support/run.h"

namespace shardkeep::testing {
namespace {

namespace fs = std::filesystem;
using Steps = std::vector<int64_t>;

struct InRun {
  void Given(const Steps& steps, const std::string& folder) const {
    RunJob job(2, folder);
    for (const int64_t step : steps) RequireOk(job.Save(step));
  }

  void Damage(int64_t step, const std::string& how) const {
    const std::string folder = FolderOfStep(path, step);
    std::vector<std::string> shards = FilesIn(folder);
    std::erase_if(shards, [](const std::string& file) { return !file.ends_with(".shard"); });
    const std::string file = how.ends_with("index") ? folder + "/index.pb" : shards.back();
    std::string bytes = FileContents(file);
    bytes[2] ^= 1;
    WriteContents(file, bytes);
    if (how.starts_with("lose")) fs::remove(file);
  }

  TempFolder root;
  std::string path = root / "run";
};

TEST_CASE_METHOD(InRun, "the run comes first, then the initial checkpoint, then a fresh start") {
  Given({7}, root / "pretrained");
  RunJob job(3, path);
  const ResumeResult fresh = Ok(job.Resume());
  CHECK((fresh.source == ResumeSource::kFresh && fresh.step == 0 && fresh.path.empty()));
  CHECK_FALSE(fs::exists(path));
  CheckError(job.Resume({.initial = root / "typo"}).status(), Code::kNotFound, {"initial", "typo"});

  const ResumeResult all = Ok(job.Resume({.initial = root / "pretrained"}));
  CHECK((all.source == ResumeSource::kInitial && all.step == 7));
  CHECK(NumbersOf(job.states[2]["w"]) == Numbers{74, 75});
  CHECK(Ok(job.Resume({.initial = root / "pretrained", .initial_rules = {.parts = {"w"}}})).step ==
        0);
  CHECK(Ok(job.Resume({.initial = root / "pretrained", .initial_step = false})).step == 0);

  RequireOk(job.Start(9, {.epoch = 2, .tag = "warm", .metrics = {{"loss", 0.5}}}));
  const ResumeResult own = Ok(job.Resume({.initial = root / "typo"}));
  CHECK((own.source == ResumeSource::kRun && own.step == 9 && own.path == FolderOfStep(path, 9)));
  CHECK((own.epoch == 2 && own.tag == "warm" && own.metrics.at("loss") == 0.5));
}

TEST_CASE_METHOD(InRun, "a run that drops an object of its initial checkpoint starts at step 0") {
  int epoch = 3;
  State state = Map{{"w", Of({1})}, {"epoch", Ref(epoch)}};
  Checkpointer pretraining = Ok(Checkpointer::Open(root / "old", {.quiet = true}));
  RequireOk(pretraining.Save(state, 7).status());
  Checkpointer run = Ok(Checkpointer::Open(path, {.quiet = true}));
  const auto step_without = [&](const std::string& key) {
    return Ok(run.Resume(state, {.initial = root / "old", .initial_rules = {.drop = {key}}})).step;
  };
  CHECK(step_without("epoch") == 0);
  CHECK(step_without("w") == 7);
}

TEST_CASE_METHOD(InRun, "the newest is the last committed, so rolling back works") {
  Given({9, 10, 20}, path);
  RunJob job(1, path);
  CHECK(job.Steps() == Steps{9, 10, 20});
  CheckError(job.Resume({.step = 11, .initial = path}).status(), Code::kNotFound, {"step 11"});
  const ResumeResult back = Ok(job.Resume({.step = 9}));
  RequireOk(job.Save(10));
  CHECK(Ok(RunJob(4, path).Resume()).step == 10);
  CHECK(Saved(path, {"w"})[0] == 100);
  CHECK(Saved(path + "/latest", {"w"})[0] == 100);
  const CheckpointInfo newest = Ok(ListCheckpoints(path)).back();
  CHECK(newest.sequence == 4);
  CHECK(path + "/" + newest.parent == back.path);

  // Neither the link nor the times of the files have a say.
  fs::remove(path + "/latest");
  fs::create_symlink(fs::path(FolderOfStep(path, 20)).filename(), path + "/latest");
  WriteContents(path + "/model.safetensors", "an export");
  CHECK(Saved(path, {"w"})[0] == 100);
  fs::copy(path, root / "copy", fs::copy_options::recursive);
  for (const std::string& folder : {path, root / "copy"})
    CHECK(Ok(RunJob(2, folder).Resume()).step == 10);
}

TEST_CASE_METHOD(InRun, "a run may load from one place and save to another") {
  Given({1, 2}, root / "old");
  const std::vector<std::string> before = FilesIn(root / "old");
  RunJob job(2, path, {.retention = {.keep_last = 1}});
  CheckError(job.Resume({.from_run = root / "typo"}).status(), Code::kNotFound, {"typo"});
  const ResumeResult resumed = Ok(job.Resume({.from_run = root / "old"}));
  CHECK((resumed.source == ResumeSource::kRun && resumed.step == 2));
  RequireOk(job.Save(3));
  CHECK(Ok(job.Resume({.from_run = root / "old"})).step == 3);
  CHECK(Ok(ListCheckpoints(path)).back().sequence == 3);
  CHECK(FilesIn(root / "old") == before);
}

TEST_CASE_METHOD(InRun, "a damaged checkpoint is passed over loudly, and kept") {
  const std::string how =
      GENERATE("flip a shard", "lose a shard", "flip the index", "lose the index");
  CAPTURE(how);
  Given({1, 2, 3}, path);
  const std::string damaged = FolderOfStep(path, 3);
  Damage(3, how);
  CheckError(Read(path).status(), Code::kDataLoss);
  {
    RunJob job(3, path);
    const ResumeResult resumed = Ok(job.Resume());
    CHECK(resumed.step == 2);
    REQUIRE(job.warned.size() == 1);
    CHECK(job.warned == resumed.report.warnings);
    CheckError(absl::DataLossError(job.warned[0]), Code::kDataLoss, {"STEP 3 IS DAMAGED", damaged});
  }
  // A later job also knows of the damage, and does not count that checkpoint towards keep_last.
  const std::vector<std::string> files = FilesIn(damaged);
  RunJob job(2, path, {.retention = {.keep_last = 2}});
  RequireOk(job.Save(4));
  CHECK(job.Steps() == Steps{2, 4});
  CHECK(FilesIn(damaged) == files);
}

TEST_CASE_METHOD(InRun, "a checkpoint that has been mended is taken again") {
  Given({1, 2}, path);
  Damage(2, "flip a shard");
  CHECK(Ok(RunJob(2, path).Resume()).step == 1);
  Damage(2, "flip a shard");
  CHECK(Ok(RunJob(2, path).Resume()).step == 2);
  CHECK(RunJob(1, path).Steps() == Steps{1, 2});
}

TEST_CASE_METHOD(InRun, "a run that is broken or unreadable is never started afresh") {
  Given({1, 2}, path);
  Given({5}, root / "initial");
  const ResumeOptions options{.initial = root / "initial"};
  SECTION("every checkpoint is damaged") {
    Damage(1, GENERATE("flip a shard", "lose the index"));
    Damage(2, GENERATE("lose a shard", "flip the index"));
    CheckError(RunJob(2, path).Resume(options).status(), Code::kDataLoss, {"every checkpoint"});
    CheckError(RunJob(2, path).Resume({.from_run = root / "initial"}).status(), Code::kDataLoss);
  }
  SECTION("a passing error is no reason to take an older one") {
    const std::string ending = GENERATE("run", ".shard", "index.pb");
    Gate gate(ending == "run" ? "readdir" : "pread", ending);
    gate.Open(EIO);
    CheckError(RunJob(2, gate.Before(path)).Resume(options).status(), Code::kUnavailable);
    CHECK(RunJob(1, path).Steps() == Steps{1, 2});
  }
  SECTION("nor is a state that does not match") {
    CheckError(RunJob(2, path).Resume({.load = {.rename = {{"w", "v"}}}}).status(),
               Code::kFailedPrecondition);
  }
}

TEST_CASE_METHOD(InRun, "a checkpoint that another job prunes during the resume is not damaged") {
  Given({1}, path);
  Gate gate("open", ".shard");
  RunJob reader(2, gate.Before(path));
  auto writer = std::async(std::launch::async, [&]() -> absl::Status {
    gate.AwaitArrival();
    SK_ASSIGN_OR_RETURN(Checkpointer run,
                        Checkpointer::Open(path, {.retention = {.keep_last = 1}, .quiet = true}));
    absl::Status status = run.Save(Map{{"w", Of({20, 21, 22, 23, 24, 25})}}, 2).status();
    status.Update(run.Close());
    gate.Open();
    return status;
  });
  CHECK(Ok(reader.Resume()).step == 2);
  RequireOk(writer.get());
  CHECK(reader.warned.empty());
}

TEST_CASE_METHOD(InRun, "parts that only some ranks hold come back to them") {
  const auto make = [](int rank, double base) {
    State state = Map{{"w", Of({base})}, {"rng", PerRank(Of({base + rank}), OnResize::kKeep)}};
    // "ema" has a key of its own for each rank, and "own_ema" has one key for both.
    if (rank < 2) state["ema"][rank] = Of({base + 10 + rank});
    if (rank < 2) state["own_ema"] = PerRank(Of({base + 20 + rank}));
    return state;
  };
  RunJob saver(4, path);
  RequireOk(saver.Each(
      [&](int rank, Checkpointer& run) { return run.Save(make(rank, 100), 1).status(); }));
  RequireOk(saver.Wait());
  CHECK(saver.warned.empty());
  for (const int ranks : {4, 3}) {
    std::vector<State> states(ranks);
    RequireOk(RunJob(ranks, path).Each([&](int rank, Checkpointer& run) {
      return run.Resume(states[rank] = make(rank, 0)).status();
    }));
    CHECK(NumbersOf(states[1]["ema"][1]) == Numbers{111});
    CHECK(NumbersOf(states[1]["own_ema"].As<PerRank>()->value()) == Numbers{121});
    CHECK(NumbersOf(states[2]["rng"].As<PerRank>()->value()) == Numbers{102});
    CHECK(states[2].Find({"ema"}) == nullptr);
  }
}

TEST_CASE_METHOD(InRun, "what is no run folder is refused") {
  RequireOk(Save(Map{{"n", 1}}, path).status());
  CheckError(Checkpointer::Open(path).status(), Code::kInvalidArgument,
             {"one checkpoint", "initial"});
  CheckError(Checkpointer::Open(path + "/index.pb").status(), Code::kInvalidArgument,
             {"is a file"});
  CheckError(Checkpointer::Open("").status(), Code::kInvalidArgument, {"empty"});
}

TEST_CASE_METHOD(InRun, "what on_load_start supplies takes the place of a part of the checkpoint") {
  const bool is_fresh = GENERATE(false, true);
  if (!is_fresh) Given({4}, path);
  Job job(2);
  const auto resume = [&](const std::string& part) {
    job.states.assign(2, State());
    return job.Run([&](int rank) -> absl::Status {
      CheckpointerOptions options{.quiet = true, .comm = job.comm(rank)};
      options.callbacks.on_load_start = [&](Map& supplied) {
        if (rank == 1) supplied[part] = Map{{"w", Of({7, 8})}, {"n", 9}};
        return absl::OkStatus();
      };
      State& state = job.states[rank] =
          Map{{"w", Blank(Rows({6}, 2), rank)},
              {"teacher", Map{{"w", Blank(Rows({2}, 2), rank)}, {"n", 0}}}};
      SK_ASSIGN_OR_RETURN(Checkpointer run, Checkpointer::Open(path, options));
      return run.Resume(state, {.load = {.strict = part == "teacher"}}).status();
    });
  };
  RequireOk(resume("teacher"));
  CHECK(job.Held("w")[1] == (is_fresh ? Numbers{0, 0, 0} : Numbers{43, 44, 45}));
  for (int rank = 0; rank < 2; ++rank) {
    CHECK(NumbersOf(job.states[rank]["teacher"]["w"]) == Numbers{7.0 + rank});
    CHECK(job.states[rank]["teacher"]["n"] == 9);
  }
  CheckError(resume("taecher"), Code::kFailedPrecondition, {"on_load_start", "taecher"});
}

TEST_CASE_METHOD(InRun, "a part that on_load_start supplies is not read, though it was saved") {
  Given({4}, path);
  CheckpointerOptions options{.quiet = true};
  options.callbacks.on_load_start = [](Map& supplied) {
    supplied["w"] = Of({1, 2});
    return absl::OkStatus();
  };
  State state = Map{{"w", Zeros({2})}};
  CHECK(Ok(Ok(Checkpointer::Open(path, options)).Resume(state)).step == 4);
  CHECK(NumbersOf(state["w"]) == Numbers{1, 2});
}

}  // namespace
}  // namespace shardkeep::testing
