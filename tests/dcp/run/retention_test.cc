// Tests which checkpoints a run keeps, what it clears away, and how two jobs share one run.
#include <catch2/generators/catch_generators.hpp>
#include <cmath>

#include "shardkeep/base/status.h"
#include "support/gate.h"
#include "support/run.h"

namespace shardkeep::testing {
namespace {

namespace fs = std::filesystem;
using Steps = std::vector<int64_t>;

struct Kept {
  Steps After(const Retention& retention) {
    const double losses[] = {5, 1, 4, NAN, 2, 9, 2, 8};
    const std::string folder = root / std::to_string(++runs);
    for (int64_t step = 5; step <= 12; ++step) {
      // A new job for each save: the history is in the folder.
      RequireOk(
          RunJob(1, folder, {.retention = retention})
              .Save(step, {.metrics = {{"loss", losses[step - 5]}}, .pinned = step == pinned}));
    }
    Steps steps = RunJob(1, folder).Steps();
    CHECK(FilesIn(folder).size() == steps.size() + 1);
    return steps;
  }

  TempFolder root;
  std::string path = root / "run";
  int runs = 0;
  int64_t pinned = -1;
};

TEST_CASE_METHOD(Kept, "each rule keeps its checkpoints, and the newest always stays") {
  CHECK(After({}).size() == 8);
  CHECK(After({.keep_last = 3}) == Steps{10, 11, 12});
  CHECK(After({.keep_every = 5}) == Steps{5, 10, 12});
  CHECK(After({.keep_best = 2, .metric = "loss"}) == Steps{6, 11, 12});
  CHECK(After({.keep_best = 1, .metric = "loss", .higher_is_better = true}) == Steps{10, 12});
  pinned = 7;
  CHECK(After({.keep_last = 2, .keep_every = 4, .keep_best = 1, .metric = "loss"}) ==
        Steps{6, 7, 8, 11, 12});
}

TEST_CASE_METHOD(Kept, "a step that is saved twice counts once") {
  RunJob job(2, path, {.retention = {.keep_last = 2}});
  for (const int64_t step : {1, 2, 2}) RequireOk(job.Save(step));
  CHECK(job.Steps() == Steps{1, 2});
  CHECK(Ok(ListCheckpoints(path)).size() == 2);
}

TEST_CASE_METHOD(Kept, "a checkpoint can be pinned and unpinned later") {
  RunJob job(2, path, {.retention = {.keep_last = 1}});
  const auto pin = [&](int64_t step, bool on) {
    return job.Each([&](int /*rank*/, Checkpointer& run) { return run.Pin(step, on); });
  };
  RequireOk(job.Start(1));
  RequireOk(pin(1, true));
  CheckError(pin(2, true), Code::kNotFound, {"step 2"});
  RequireOk(job.Save(2));
  CHECK(job.Steps() == Steps{1, 2});
  RequireOk(pin(1, false));
  RequireOk(job.Save(3));
  CHECK(job.Steps() == Steps{3});
}

TEST_CASE_METHOD(Kept, "rules that would lose checkpoints by mistake are refused or warned of") {
  for (const Retention& retention :
       {Retention{.keep_last = 0}, Retention{.keep_every = -1}, Retention{.keep_best = 1}}) {
    CheckError(Checkpointer::Open(path, {retention}).status(), Code::kInvalidArgument, {"keep_"});
  }
  RunJob job(1, path, {.retention = {.keep_best = 1, .metric = "los"}});
  RequireOk(job.Save(1, {.metrics = {{"loss", 1}}}));
  CHECK(job.warned.size() == 1);
  CheckError(Prune(path, {.keep_best = 1, .metric = "los"}).status(), Code::kInvalidArgument,
             {"'los'"});
}

TEST_CASE_METHOD(Kept, "with one to keep and a disk that fills, the good one stays") {
  const bool background = GENERATE(false, true);
  Gate disk("pwrite", ".shard");
  disk.Open();
  RunJob job(2, disk.Before(path), {.retention = {.keep_last = 1}, .background = background});
  RequireOk(job.Save(1));
  disk.Open(ENOSPC);
  CheckError(job.Save(2), Code::kResourceExhausted, {"No space left"});
  CHECK(Ok(job.Resume()).step == 1);
  disk.Open();
  RequireOk(job.Save(3));
  CHECK(FilesIn(path) == std::vector{path + "/latest", FolderOfStep(path, 3)});
}

TEST_CASE_METHOD(Kept, "it touches nothing that it did not write") {
  RunJob other(1, root / "other");
  RequireOk(other.Save(1));
  const std::string borrowed = FolderOfStep(root / "other", 1);
  fs::create_directory(path);
  fs::create_directory_symlink(borrowed, path / fs::path(borrowed).filename());
  RunJob job(2, path, {.retention = {.keep_last = 1}});
  RequireOk(job.Save(2));
  const std::string second = FolderOfStep(path, 2);
  fs::copy(second, path + "/best");
  fs::copy(second, second + "-copy");
  fs::remove(path + "/latest");
  const std::vector<std::string> mine = {path + "/latest", path + "/step-5/x.shard",
                                         second + "/notes.txt",
                                         second + "/0123456789abcdef-mine.shard"};
  for (const std::string& file : mine) WriteContents(file, "mine");

  for (const int64_t step : {3, 4})
    RequireOk(RunJob(2, path, {.retention = {.keep_last = 1}}).Save(step));
  CHECK(Ok(Prune(path, {.keep_last = 1}, {.unfinished = true})).empty());
  CHECK(job.Steps() == Steps{1, 4});
  CHECK(FilesIn(second).size() == 2);
  for (const std::string& file : mine) CHECK(FileContents(file) == "mine");
  for (const std::string& folder : {path + "/best", second + "-copy", borrowed}) {
    CHECK(Ok(Verify(folder)).damage.empty());
  }
}

TEST_CASE_METHOD(Kept, "pruning is in the background, and its failure is a warning") {
  Gate gate("unlink", ".shard");
  RunJob job(2, gate.Before(path), {.retention = {.keep_last = 1}, .background = false});
  for (const int64_t step : {1, 2}) RequireOk(job.Start(step));
  gate.AwaitArrival();
  RequireOk(job.Start(3));
  gate.Open(EACCES);
  RequireOk(job.Wait());
  CHECK(job.Steps() == Steps{3});
  CHECK_FALSE(job.warned.empty());
  gate.Open();
  RequireOk(job.Save(4));
  CHECK(FilesIn(path).size() == 2);
}

TEST_CASE_METHOD(Kept, "a restarted job cleans up while the old one is still writing") {
  RequireOk(RunJob(2, path).Save(1));
  // The old job stops before each of these calls in turn, and goes on when the new one is done.
  const auto [call, ending, commits] = GENERATE(table<std::string, std::string, bool>({
      {"fallocate", "-00000-0.shard", false},
      {"open", "-00001-0.shard", false},
      {"fsync", "-00001-0.shard", false},
      {"pwrite", ".pending", false},
      {"rename", "index.pb", false},
      {"symlink", "", true},
  }));
  CAPTURE(call, ending);
  Gate gate(call, ending);
  RunJob old_job(2, gate.Before(path));
  RequireOk(old_job.Start(2));
  gate.AwaitArrival();
  RunJob new_job(3, path);
  CHECK(Ok(new_job.Resume()).step == (commits ? 2 : 1));
  RequireOk(new_job.Save(3));
  gate.Open();
  const absl::Status outcome = old_job.Wait();
  if (commits) RequireOk(outcome);
  if (!commits) CheckError(outcome, Code::kAborted, {"another job"});
  CHECK(new_job.Steps() == (commits ? Steps{1, 2, 3} : Steps{1, 3}));
  for (const CheckpointInfo& info : Ok(ListCheckpoints(path))) {
    CHECK(info.condition != Condition::kDamaged);
    if (info.sequence > 0) CHECK(Ok(Verify(path + "/" + info.name)).damage.empty());
  }
  CHECK(Ok(new_job.Resume()).step == 3);
}

TEST_CASE_METHOD(Kept, "a save that is cleared away before its first file leaves none behind") {
  Gate gate("open", ".shard");
  RunJob job(1, gate.Before(path));
  RequireOk(job.Start(1));
  gate.AwaitArrival();
  CHECK(Ok(Prune(path, {}, {.unfinished = true})).size() == 1);
  gate.Open();
  CheckError(job.Wait(), Code::kAborted, {"another job"});
  CHECK(Ok(RunJob(2, path).Resume()).source == ResumeSource::kFresh);
}

TEST_CASE_METHOD(Kept, "a checkpoint that is pinned while a prune is under way stays") {
  RunJob job(1, path);
  for (const int64_t step : {1, 2, 3}) RequireOk(job.Save(step));
  Gate gate("unlink", ".shard");
  auto pruning =
      std::async(std::launch::async, [&] { return Prune(gate.Before(path), {.keep_last = 1}); });
  gate.AwaitArrival();
  RequireOk(job.Each([](int /*rank*/, Checkpointer& run) { return run.Pin(2); }));
  gate.Open();
  CHECK(Ok(pruning.get()).size() == 1);
  CHECK(job.Steps() == Steps{2, 3});
}

TEST_CASE_METHOD(Kept, "a job goes on saving when an old checkpoint becomes unreadable") {
  RequireOk(RunJob(1, path).Save(1));
  Gate gate("stat", FolderOfStep(path, 1));
  gate.Open();
  RunJob job(2, gate.Before(path));
  RequireOk(job.Save(2));
  gate.Open(EIO);
  RequireOk(job.Save(3));
  CHECK(Ok(RunJob(1, path).Resume()).step == 3);
}

TEST_CASE_METHOD(Kept, "a reader, and prune without being asked, leave a save under way alone") {
  Gate gate("fsync", ".shard");
  RunJob job(2, gate.Before(path));
  RequireOk(job.Start(1));
  gate.AwaitArrival();
  CHECK(Ok(RunJob(1, path).Resume()).source == ResumeSource::kFresh);
  CHECK(Ok(Prune(path, {.keep_last = 1})).empty());
  CHECK(Ok(Prune(path, {}, {.unfinished = true, .dry_run = true})).size() == 1);
  gate.Open();
  RequireOk(job.Wait());
}

TEST_CASE_METHOD(Kept, "two jobs that save and prune at once always leave one to resume from") {
  RequireOk(RunJob(1, path).Save(0));
  const auto train = [&]() -> absl::Status {
    const CheckpointerOptions options{.retention = {.keep_last = 1},
                                      .background = false,
                                      .quiet = true,
                                      .comm = Communicator::Threads(1)[0],
                                      .run = {.on_warning = [](const std::string&) {}}};
    SK_ASSIGN_OR_RETURN(Checkpointer run, Checkpointer::Open(path, options));
    int64_t saved_last = 0;
    for (int round = 0; round < 40; ++round) {
      State state = Map{{"w", Counting(Rows({6}, 1), 0, -1)}};
      absl::StatusOr<ResumeResult> resumed = run.Resume(state);
      // Each job may have turned away from the other's checkpoint. Its own last one is still there.
      const bool in_doubt = absl::IsFailedPrecondition(resumed.status());
      if (!in_doubt) {
        SK_RETURN_IF_ERROR(resumed.status());
        if (resumed->source != ResumeSource::kRun || !resumed->report.warnings.empty() ||
            resumed->step < saved_last ||
            NumbersOf(state["w"])[0] != 10 * static_cast<double>(resumed->step)) {
          return absl::InternalError("it resumed wrongly");
        }
      }
      const int64_t step = 1 + (in_doubt ? saved_last : resumed->step);
      state = Map{{"w", Counting(Rows({6}, 1), 0, 10 * static_cast<double>(step))}};
      // The other job's first save may clear away an unfinished save of this job.
      const absl::Status saved = run.Save(state, step).status();
      if (!absl::IsAborted(saved)) SK_RETURN_IF_ERROR(saved);
      if (saved.ok()) saved_last = step;
    }
    return run.Close();
  };
  auto other = std::async(std::launch::async, train);
  RequireOk(train());
  RequireOk(other.get());
  RunJob next(2, path);
  CHECK(Ok(next.Resume({.step = next.Steps().back()})).step >= 39);
}

}  // namespace
}  // namespace shardkeep::testing
