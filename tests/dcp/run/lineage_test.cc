// Tests what a job may remove and overwrite in a run that other jobs, copies and mistakes have
// changed.
#include <catch2/generators/catch_generators.hpp>

#include "shardkeep/storage/memory_store.h"
#include "support/gate.h"
#include "support/run.h"

namespace shardkeep::testing {
namespace {

namespace fs = std::filesystem;
using Numbered = std::vector<int64_t>;

struct Shaped {
  static void Given(const Numbered& steps, const Location& folder) {
    RunJob job(2, folder);
    for (const int64_t step : steps) RequireOk(job.Save(step));
  }

  TempFolder root;
  std::string path = root / "run";
};

TEST_CASE_METHOD(Shaped, "a job that has not resumed cannot bury a run") {
  const Location run = GENERATE(false, true) ? Location(MakeMemoryStore(), "run") : Location(path);
  Given({90'000, 100'000}, run);
  CheckError(RunJob(2, run, {.retention = {.keep_last = 2}}).Save(10), Code::kAlreadyExists,
             {"step 100000", "start_over"});

  RunJob again(2, run, {.retention = {.keep_last = 2}, .start_over = true});
  for (const int64_t step : {10, 20, 30}) RequireOk(again.Save(step));
  CHECK(again.Steps() == Numbered{20, 30, 90'000, 100'000});

  RunJob next(3, run, {.retention = {.keep_last = 1}});
  CHECK(Ok(next.Resume()).step == 30);
  RequireOk(next.Save(200'000));
  CHECK(next.Steps() == Numbered{90'000, 100'000, 200'000});
  CHECK(Ok(Prune(run, {.keep_last = 1})).size() == 1);
  CHECK(next.Steps() == Numbered{100'000, 200'000});
}

TEST_CASE_METHOD(Shaped, "only a rollback gives later steps up") {
  Given({10, 20, 30}, path);
  const bool rolls_back = GENERATE(false, true);
  RunJob job(2, path, {.retention = {.keep_last = 2}});
  Ok(job.Resume({.step = rolls_back ? std::optional(10) : std::nullopt}));
  RequireOk(job.Save(11));
  CHECK(job.Steps() == (rolls_back ? Numbered{10, 11} : Numbered{10, 11, 20, 30}));
  CHECK(Ok(RunJob(1, path).Resume()).step == 11);
}

TEST_CASE_METHOD(Shaped, "a checkpoint that a listing missed stays, and is the newest again") {
  Given({10, 20}, path);
  const std::string missed = FolderOfStep(path, 20);
  fs::rename(missed, root / "away");
  RunJob job(2, path, {.retention = {.keep_last = 1}});
  CHECK(Ok(job.Resume()).step == 10);
  fs::rename(root / "away", missed);
  for (const int64_t step : {11, 12}) RequireOk(job.Save(step));
  CHECK(job.Steps() == Numbered{12, 20});
  CHECK(Ok(RunJob(1, path).Resume()).step == 20);
  CHECK(Saved(path + "/latest", {"w"})[0] == 200);
}

TEST_CASE_METHOD(Shaped, "a rollback beside a job that is still alive leaves the newest in doubt") {
  RunJob old_job(2, path);
  for (const int64_t step : {10, 20}) RequireOk(old_job.Save(step));
  RunJob job(2, path);
  Ok(job.Resume({.step = 10}));
  RequireOk(job.Save(11));
  RequireOk(old_job.Save(30));
  RunJob next(1, path);
  CheckError(next.Resume().status(), Code::kFailedPrecondition,
             {"in doubt", "(step 11)", "(step 30)"});
  CheckError(Read(path).status(), Code::kFailedPrecondition, {"in doubt"});
  Ok(next.Resume({.step = 11}));
  RequireOk(next.Save(12));
  CHECK(Ok(RunJob(1, path).Resume()).step == 12);
}

TEST_CASE_METHOD(Shaped, "a checkpoint that was deleted by hand does not count as kept") {
  RunJob job(1, path, {.retention = {.keep_last = 2}});
  for (const int64_t step : {1, 2}) RequireOk(job.Save(step));
  fs::remove_all(FolderOfStep(path, 2));
  RequireOk(job.Save(3));
  CHECK(job.Steps() == Numbered{1, 3});
}

TEST_CASE_METHOD(Shaped, "a misspelt metric removes nothing") {
  RunJob job(1, path, {.retention = {.keep_best = 1, .metric = "los"}});
  for (const int64_t step : {1, 2, 3}) RequireOk(job.Save(step, {.metrics = {{"loss", 1}}}));
  CHECK(job.Steps() == Numbered{1, 2, 3});
}

TEST_CASE_METHOD(Shaped, "later saves do not look at the rest of the run") {
  Given({1, 2, 3}, path);
  Gate listing("readdir", "run");
  listing.Open();
  RunJob job(2, listing.Before(path), {.retention = {.keep_last = 2}});
  RequireOk(job.Save(4));
  listing.Open(EIO);
  for (const int64_t step : {5, 6}) RequireOk(job.Save(step));
  CHECK(job.warned.empty());
  CHECK(RunJob(1, path).Steps() == Numbered{5, 6});
}

TEST_CASE_METHOD(Shaped, "a run stays where it was when a link is turned elsewhere") {
  Given({50}, root / "other");
  fs::create_directory(path);
  fs::create_directory_symlink(path, root / "current");
  RunJob job(2, root / "current", {.retention = {.keep_last = 1}});
  fs::remove(root / "current");
  fs::create_directory_symlink(root / "other", root / "current");
  RequireOk(job.Save(60));
  CHECK(RunJob(1, path).Steps() == Numbered{60});
  CHECK(RunJob(1, root / "other").Steps() == Numbered{50});
}

TEST_CASE_METHOD(Shaped, "no overwrite reaches into a run") {
  Given({1}, path);
  fs::create_directory_symlink(FolderOfStep(path, 1), root / "best");
  fs::copy(FolderOfStep(path, 1), root / "copy");
  const State state = Map{{"w", Of({7})}};
  for (const std::string& target :
       {path + "/latest", path + "/latest/", FolderOfStep(path, 1), root / "best"}) {
    CAPTURE(target);
    CheckError(Save(state, target, {.overwrite = true}).status(), Code::kAlreadyExists,
               {"the run '" + path + "'"});
    CheckError(Export(state, target, {.overwrite = true}).status(), Code::kAlreadyExists,
               {"the run"});
    CheckError(Convert(root / "copy", target, {.overwrite = true}).status(), Code::kAlreadyExists,
               {"the run"});
  }
  CHECK(Saved(path, {"w"})[0] == 10);
  RequireOk(Save(state, root / "copy", {.overwrite = true}).status());
}

TEST_CASE_METHOD(Shaped, "`latest` is the newest, also in a copy and in a store without links") {
  Given({1}, root / "original");
  fs::copy(root / "original", path, fs::copy_options::recursive);
  REQUIRE_FALSE(fs::is_symlink(path + "/latest"));
  for (const Location& run : {Location(path), Location(MakeMemoryStore(), "run")}) {
    Given({2}, run);
    Job job(2);
    RequireOk(
        job.Load(run / "latest", [](int /*rank*/) { return Map{{"w", Of({0, 0, 0, 0, 0, 0})}}; }));
    CHECK(job.Held("w")[1][0] == 20);
  }
}

TEST_CASE_METHOD(Shaped, "what a fenced job leaves before it is killed counts as unfinished") {
  Given({1}, path);
  Gate gate("fsync", ".shard");
  RunJob fenced(1, gate.Before(path));
  RequireOk(fenced.Start(9));
  gate.AwaitArrival();
  const std::string folder = FolderOfStep(path, 9);
  const std::string shard = FilesIn(folder).at(0);
  REQUIRE(shard.ends_with(".shard"));
  std::string contents = FileContents(shard);
  if (GENERATE(false, true)) {
    Given({2}, path);
  } else {
    RequireOk(Prune(path, {}, {.unfinished = true}).status());
    contents.resize(contents.size() / 2);
  }
  gate.Open();
  CheckError(fenced.Wait(), Code::kAborted);
  // Leave what the same job would have, had it been slower to make its file and then been killed.
  fs::remove_all(folder);
  WriteContents(shard, contents);

  CHECK(Ok(ListCheckpoints(path)).front().condition == Condition::kUnfinished);
  CHECK(Saved(path, {"w"})[0] < 90);
  Given({3}, path);
  CHECK_FALSE(fs::exists(folder));
}

}  // namespace
}  // namespace shardkeep::testing
