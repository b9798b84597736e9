// Tests saves into the local tier: which of them reach the run folder, the room that they take, and
// what happens when the tier or the run folder is slow or fails.
#include <sys/stat.h>

#include <array>
#include <atomic>
#include <csignal>
#include <set>

#include "dcp/tier/tier_fixture.h"
#include "support/usage.h"

namespace shardkeep::testing {
namespace {

namespace fs = std::filesystem;

// A run folder whose shard files cannot be written while it is closed, or fail with `error`.
struct Gate {
  Location At(const std::string& root) {
    const auto intercept = [this](std::string_view call, const std::string& path) {
      if (call != "pwrite" || !path.ends_with(".shard")) return 0;
      is_open.wait(false);
      return error.load();
    };
    return {MakePosixStore({.intercept = intercept}), root};
  }
  void Open() {
    is_open = true;
    is_open.notify_all();
  }

  std::atomic<bool> is_open = true;
  std::atomic<int> error = 0;
};

int64_t RoomOf(const std::string& folder) {
  int64_t room = 0;
  for (const std::string& file : FilesUnder(folder))
    room += static_cast<int64_t>(fs::file_size(file));
  return room;
}

TEST_CASE_METHOD(Cluster, "every Nth step, a pin and the last step reach the run folder") {
  // Large enough for each rank to map a part of its file.
  length = 3'400'000;
  CheckpointerOptions options{.durable_every = 3};
  const int kind = GENERATE(0, 1, 2, 3);
  options.background = kind != 1;
  if (kind == 2) options.snapshot_memory = 0;
  // With a hook, the store treats tmpfs as it does a disk.
  if (kind == 3) store = MakePosixStore({.intercept = [](auto, const auto&) { return 0; }});
  TierJob job(root, On({0, 0, 1}), options);
  for (const int64_t step : {1, 2, 3, 4, 7, 8}) {
    CHECK(Ok(job.Save(At(step), step, {.pinned = step == 2})).local);
    RequireOk(job.Wait());
  }
  CHECK(StepsIn(root) == StepList{2, 3, 7});
  CHECK(Ok(ListCheckpoints(root)).at(0).pinned);
  for (const auto& entry : fs::recursive_directory_iterator(Node(0)))
    CHECK((entry.status().permissions() & ~fs::perms::owner_all) == fs::perms::none);
  RequireOk(job.Close());
  CHECK(StepsIn(root) == StepList{2, 3, 7, 8});
  for (const int64_t step : {3, 8}) RequireOk(At(step).CheckSavedAt(FolderOfStep(root, step)));
  CHECK(FilesIn(Node(0)).empty());
  CHECK(FilesIn(root).size() == 5);
  CHECK(job.TakeWarnings().empty());
}

TEST_CASE_METHOD(Cluster, "what retention, an export or a later pin wants reaches the run folder") {
  TierJob job(root, On({0, 1}),
              {.retention = {.keep_last = 1, .keep_every = 4, .keep_best = 1, .metric = "loss"},
               .export_rules = {.format = Format::kTorch, .drop = {"saved_at"}},
               .durable_every = 100});
  int64_t step = 0;
  for (const double loss : {5, 2, 3, 4, 6, 7, 8}) {
    ++step;
    RequireOk(
        job.Save(At(step), step, {.metrics = {{"loss", loss}}, .exported = step == 5}).status());
    RequireOk(job.Wait());
  }
  CHECK(StepsIn(root) == StepList{2, 4, 5});
  CHECK(fs::exists(root + "/export-000000005.pt"));
  RequireOk(job.Each([](int /*rank*/, Checkpointer& run) { return run.Pin(7); }));
  CHECK(Ok(ListCheckpoints(root)).back().pinned);
  RequireOk(job.Close());
  CHECK(StepsIn(root) == StepList{2, 4, 7});
}

TEST_CASE_METHOD(Cluster, "a save after a signal ends only when the run folder has it") {
  TierJob job(root, On({0, 1}), {.when = {.signals = {SIGUSR2}}, .durable_every = 100});
  SaveSteps(job, 1, 1);
  std::raise(SIGUSR2);
  RequireOk(job.Each([](int /*rank*/, Checkpointer& run) { return run.IsDue(2).status(); }));
  SaveSteps(job, 2, 2);
  CHECK(StepsIn(root) == StepList{2});
}

TEST_CASE_METHOD(Cluster, "a stuck run folder holds up no save, and the room stays bounded") {
  Gate gate{false};
  std::optional<TierJob> job;
  job.emplace(gate.At(root), On({0, 1}), CheckpointerOptions{.durable_every = 2});
  const int64_t size = Ok(job->Save(At(1), 1)).timing.job_bytes;
  for (int64_t step = 2; step <= 41; ++step) {
    RequireOk(job->Save(At(step), step, {.pinned = step == 5}).status());
    // One is being copied, one is pinned, one waits, one is the last, and one is spare.
    CHECK(RoomOf(Node(0)) < 7 * size);
  }
  CHECK(StepsIn(root).empty());
  SECTION("it recovers") {
    gate.Open();
    RequireOk(job->Wait());
    CHECK(StepsIn(root) == StepList{2, 5, 40});
  }
  SECTION("the job is killed") {
    Kill(job, [&] { gate.Open(); });
    Wipe(0);
    job.emplace(root, On({1}));
    CHECK(Ok(Resume(*job)).step == 41);
    RequireOk(job->Wait());
    CHECK(StepsIn(root) == StepList{5, 41});
    CHECK(Ok(ListCheckpoints(root)).at(0).pinned);
  }
  RequireOk(At(5).CheckSavedAt(FolderOfStep(root, 5)));
}

TEST_CASE_METHOD(Cluster,
                 "a failure of the run folder reaches every rank once, and loses nothing") {
  Gate gate{.error = ENOSPC};
  TierJob job(gate.At(root), On({0, 1}), {.durable_every = 100});
  RequireOk(job.Save(At(1), 1, {.pinned = true}).status());
  absl::Status status;
  int64_t step = 1;
  while (status.ok() && ++step < 100) status = job.Save(At(step), step).status();
  CheckError(status, Code::kResourceExhausted, {"step 1", "has not reached the run folder"});
  SaveSteps(job, step + 1, step + 1);
  RequireOk(job.Wait());
  CheckError(job.Close(), Code::kResourceExhausted);
  gate.error = 0;
  if (GENERATE(false, true)) {
    RequireOk(job.Close());
  } else {
    TierJob next(root, On({0, 1}));
    CHECK(Ok(Resume(next)).step == step + 1);
    RequireOk(next.Close());
  }
  CHECK(StepsIn(root) == StepList{1, step + 1});
  RequireOk(At(1).CheckSavedAt(FolderOfStep(root, 1)));
  CHECK(FilesUnder(memory / "nodes").empty());
}

TEST_CASE_METHOD(Cluster, "a pinned save whose copy has failed follows the next copy") {
  Gate gate{.error = EIO};
  TierJob job(gate.At(root), On({0, 1}), {.retention = {.keep_last = 1}, .durable_every = 5});
  RequireOk(job.Save(At(1), 1, {.pinned = true}).status());
  CHECK_THAT(std::string(job.Wait().message()), ContainsSubstring("will be tried again"));
  gate.error = 0;
  SaveSteps(job, 2, 6);
  RequireOk(job.Wait());
  CHECK(StepsIn(root) == StepList{1, 5});
  CHECK(fs::equivalent(root + "/latest", FolderOfStep(root, 5)));
  RequireOk(job.Close());
  CHECK(StepsIn(root) == StepList{1, 6});
  RequireOk(At(1).CheckSavedAt(FolderOfStep(root, 1)));
}

TEST_CASE_METHOD(Cluster, "what a killed job owed to the run folder gets there with the next") {
  std::optional<TierJob> job;
  Gate gate;
  CheckpointerOptions options{.retention = {.keep_last = 9, .keep_every = 4}, .durable_every = 2};
  SaveSteps(job.emplace(gate.At(root), On({0, 1}), options), 2, 2);
  RequireOk(job->Wait());
  gate.is_open = false;
  RequireOk(job->Save(At(3), 3, {.pinned = true}).status());
  SaveSteps(*job, 4, 5);
  Kill(job, [&] { gate.Open(); });

  const std::string way = GENERATE("resumes", "rolls back", "starts over");
  options.start_over = way == "starts over";
  job.emplace(root, On({1, 0}), options);
  if (way == "resumes") CHECK(Ok(Resume(*job)).step == 5);
  if (way == "rolls back") CHECK(Ok(Resume(*job, {.step = 2})).step == 2);
  SaveSteps(*job, 7, 7);
  RequireOk(job->Close());
  CHECK(StepsIn(root) == (way == "resumes" ? StepList{2, 3, 4, 5, 7} : StepList{2, 3, 4, 7}));
  for (const int64_t step : {3, 4}) RequireOk(At(step).CheckSavedAt(FolderOfStep(root, step)));
  RequireOk(At(7).CheckSavedAt(root));
}

TEST_CASE_METHOD(Cluster, "a save whose copy is late still gets its export") {
  Gate gate{.error = EIO};
  const CheckpointerOptions options{.retention = {.keep_last = 1},
                                    .export_rules = {.format = Format::kSafetensors},
                                    .durable_every = 5};
  std::optional<TierJob> job;
  job.emplace(gate.At(root), On({0, 1}), options);
  RequireOk(job->Save(At(2), 2, {.exported = true}).status());
  CHECK_FALSE(job->Wait().ok());
  gate.error = 0;
  SaveSteps(*job, 3, 3);

  const std::string way = GENERATE("goes on", "resumes", "is killed");
  if (way == "is killed") {
    Kill(job);
    // A reader has other rules, and so leaves the export to the trainer.
    CHECK(Ok(Resume(job.emplace(root, On({0, 1})))).step == 3);
    RequireOk(job->Close());
    job.emplace(root, On({1, 0}), options);
  }
  if (way != "goes on") CHECK(Ok(Resume(*job)).step == 3);
  SaveSteps(*job, 4, 5);
  RequireOk(job->Close());
  CHECK(StepsIn(root) == StepList{5});
  CHECK(fs::exists(root + "/export-000000002.safetensors"));
  CHECK(FilesUnder(memory / "nodes").empty());
}

TEST_CASE_METHOD(Cluster, "of too many failed copies, those with the worst scores are given up") {
  Gate gate{.error = EIO};
  TierJob job(gate.At(root), On({0, 1}),
              {.retention = {.keep_best = 1, .metric = "loss"}, .durable_every = 100});
  for (int64_t step = 1; step <= 8; ++step) {
    const double loss = step == 8 ? 99 : 9.0 - static_cast<double>(step);
    RequireOk(
        job.Save(At(step), step, {.metrics = {{"loss", loss}}, .pinned = step == 8}).status());
    CHECK_FALSE(job.Wait().ok());
  }
  CHECK_THAT(job.TakeWarnings(), ContainsSubstring("tried again in place of step 3"));
  gate.error = 0;
  SaveSteps(job, 9, 9);
  RequireOk(job.Close());
  CHECK(StepsIn(root) == StepList{7, 8, 9});
}

TEST_CASE_METHOD(Cluster, "a last step whose copy has failed outlasts further resumes") {
  Gate gate;
  TierJob job(gate.At(root), On({0, 1}), {.durable_every = 2});
  SaveSteps(job, 2, 3);
  RequireOk(job.Wait());
  gate.error = EIO;
  CHECK(Ok(Resume(job, {.step = 2})).step == 2);
  CHECK_FALSE(job.Wait().ok());
  gate.error = 0;
  CHECK(Ok(Resume(job, {.step = 2})).step == 2);
  RequireOk(job.Close());
  RequireOk(At(3).CheckSavedAt(root));
}

TEST_CASE_METHOD(Cluster, "a Close that has timed out does not succeed when it is repeated") {
  CheckpointerOptions options{.durable_every = 5};
  options.run.timeouts.absent = std::chrono::seconds(2);
  TierJob job(root, On({0, 1}), options);
  SaveSteps(job, 1, 1);
  std::atomic<bool> has_given_up = false;
  std::array<absl::Status, 2> repeated;
  RequireOk(job.Each([&](int rank, Checkpointer& run) {
    if (rank == 1) has_given_up.wait(false);
    run.Close().IgnoreError();
    has_given_up = true;
    has_given_up.notify_all();
    repeated.at(rank) = run.Close();
    return absl::OkStatus();
  }));
  for (const absl::Status& status : repeated)
    CheckError(status, Code::kDeadlineExceeded, {"will stay on the nodes"});
  TierJob next(root, On({0, 1}));
  CHECK(Ok(Resume(next)).step == 1);
}

TEST_CASE_METHOD(Cluster, "a job that has closed in vain leaves its copies to the next") {
  RunAndDie({0, 1}, 3);
  Gate gate{.error = EIO};
  TierJob first(gate.At(root), On({0, 1}));
  CHECK(Ok(Resume(first)).step == 3);
  CHECK_FALSE(first.Close().ok());
  TierJob second(root, On({0, 1}));
  CHECK(Ok(Resume(second)).step == 3);
  RequireOk(second.Close());
  CHECK(StepsIn(root) == StepList{3});
}

TEST_CASE_METHOD(Cluster, "a reader leaves alone what a restarted job is copying") {
  RunAndDie({0, 1}, 3);
  Gate gate{false};
  TierJob first(gate.At(root), On({0, 1}));
  CHECK(Ok(Resume(first)).step == 3);
  TierJob second(root, On({0, 1}), {.durable_every = 5});
  CHECK(Ok(Resume(second)).step == 3);
  CHECK(second.Wait().ok());
  CHECK(StepsIn(root).empty());
  gate.Open();
  RequireOk(first.Close());

  // The job that came second may be the one that trains.
  SaveSteps(second, 4, 4);
  RequireOk(second.Close());
  CHECK(second.TakeWarnings().empty());
  CHECK(StepsIn(root) == StepList{3, 4});
  CHECK(FilesUnder(memory / "nodes").empty());
}

TEST_CASE_METHOD(Cluster, "worsening scores do not pile up behind a stuck run folder") {
  Gate gate{false};
  TierJob job(gate.At(root), On({0}),
              {.retention = {.keep_best = 1, .metric = "loss"}, .durable_every = 100});
  for (int64_t step = 1; step <= 9; ++step)
    RequireOk(job.Save(At(step), step, {.metrics = {{"loss", step}}}).status());
  gate.Open();
  RequireOk(job.Wait());
  CHECK(StepsIn(root) == StepList{1});
}

TEST_CASE_METHOD(Cluster, "the last mirrored step stays while no later one is safe") {
  std::atomic<bool> is_full = false;
  store = MakePosixStore({.intercept = [&](std::string_view call, const std::string& path) {
    const bool is_mirror = path.starts_with(Node(1)) && path.ends_with("-00000-0.shard");
    return is_full && call == "fallocate" && is_mirror ? ENOSPC : 0;
  }});
  Gate gate{.error = EIO};
  std::optional<TierJob> job;
  SaveSteps(job.emplace(gate.At(root), On({0, 1}), CheckpointerOptions{.durable_every = 9}), 1, 1);
  is_full = true;
  for (const int64_t step : {2, 3}) CHECK_FALSE(job->Save(At(step), step).ok());
  Kill(job);
  Wipe(0);
  CHECK(Ok(Resume(job.emplace(root, On({1})))).step == 1);
}

TEST_CASE_METHOD(Cluster, "a tier that fails at any point leaves the save in the run folder") {
  const auto [call, suffix] =
      GENERATE(table<std::string, std::string>({{"mkdir", ""},
                                                {"fallocate", "-00001-0.shard"},
                                                {"pwrite", "-00001-0.shard"},
                                                {"fsync", "-00001-0.shard"},
                                                {"fallocate", "-00000-0.shard"},
                                                {"pwrite", "-00000-0.shard"},
                                                {"pwrite", ".pending"}}));
  CAPTURE(call, suffix);
  std::atomic<bool> is_full = false;
  store = MakePosixStore({.intercept = [&](std::string_view made, const std::string& path) {
    return is_full && made == call && path.ends_with(suffix) && path.starts_with(Node(1)) ? ENOSPC
                                                                                          : 0;
  }});
  TierJob job(root, On({0, 1}), {.background = GENERATE(false, true), .durable_every = 100});
  SaveSteps(job, 1, 1);
  is_full = true;
  RequireOk(job.Save(At(2), 2).status());
  CHECK_THAT(job.TakeWarnings(),
             ContainsSubstring("on rank 1") && ContainsSubstring("No space left"));
  CHECK(StepsIn(root) == StepList{2});
  RequireOk(At(2).CheckSavedAt(root));
  is_full = false;
  SaveSteps(job, 3, 4);
  CHECK(Ok(Resume(job)).step == 4);
  RequireOk(job.Close());
  CHECK(job.TakeWarnings().empty());
  CHECK(FilesUnder(memory / "nodes").empty());
}

TEST_CASE_METHOD(Cluster, "a folder that is missing, a link or wiped costs no checkpoint") {
  const std::string deep = Node(1) + "/mount/local";
  TierJob job(root, {On({0})[0], deep}, {.durable_every = 100});
  CHECK_FALSE(Ok(job.Save(At(1), 1)).local);
  CHECK_THAT(job.TakeWarnings(), ContainsSubstring(deep) && ContainsSubstring("No such file"));

  fs::create_directories(deep);
  const std::string planted = deep / fs::path(FilesIn(Node(0)).at(0)).filename();
  fs::create_directory_symlink(disk / "", planted);
  CHECK_FALSE(Ok(job.Save(At(2), 2)).local);
  CHECK_THAT(job.TakeWarnings(), ContainsSubstring("is a link"));

  fs::remove(planted);
  SaveSteps(job, 3, 4);
  Wipe(0);
  SaveSteps(job, 5, 5);
  Wipe(0);
  Wipe(1);
  RequireOk(job.Close());
  CHECK(StepsIn(root) == StepList{1, 2, 5});
  RequireOk(At(5).CheckSavedAt(root));
}

TEST_CASE_METHOD(Cluster, "damage in the tier never reaches the run folder") {
  TierJob job(root, On({0, 1}), {.durable_every = 100});
  SaveSteps(job, 1, 1);
  Damage(FileOf(1, 1, 1), 100);
  if (GENERATE(false, true)) {
    Damage(FileOf(0, 1, 1), 200);
    CheckError(job.Close(), Code::kDataLoss, {"rank 1"});
    CHECK(StepsIn(root).empty());
    return;
  }
  RequireOk(job.Close());
  CHECK_THAT(job.TakeWarnings(), ContainsSubstring("Its mirror is tried"));
  RequireOk(At(1).CheckSavedAt(root));
}

TEST_CASE_METHOD(Cluster, "copies to the run folder are incremental") {
  Weights weights({{"base", 300'000}, {"adapter", 1000}});
  TierJob job(root, On({0, 1}), {.durable_every = 2});
  for (int64_t step = 1; step <= 8; ++step) {
    weights.Change("adapter");
    RequireOk(job.Save(weights, step).status());
    RequireOk(job.Wait());
  }
  CHECK(Ok(ListCheckpoints(root)).back().bytes_reused > 1'200'000);
  RequireOk(weights.CheckSavedAt(root));
}

TEST_CASE_METHOD(Cluster, "wrong options of the tier are refused") {
  const auto open = [&](const CheckpointerOptions& options) {
    return Checkpointer::Open(root, options).status();
  };
  CheckError(open({.durable_every = 2}), Code::kInvalidArgument, {"needs `local`"});
  CheckError(open({.local = Node(0), .durable_every = 0}), Code::kInvalidArgument, {"positive"});
  CheckError(open({.local = Node(0), .mirrors = -1}), Code::kInvalidArgument, {"negative"});
  CheckError(open({.local = ""}), Code::kInvalidArgument, {"`local`"});
}

TEST_CASE_METHOD(Cluster, "a thousand saves use the same few files, and leak nothing") {
  const Weights weights({{"w", 2'200'000}});
  std::vector<State> states = {weights.StateOf(0, 2), weights.StateOf(1, 2)};
  TierJob job(root, On({0, 1}), {.retention = {.keep_last = 2}, .durable_every = 50});
  std::set<ino_t> inodes;
  const auto after = [&](int64_t first, int64_t stop) {
    for (int64_t step = first; step < stop; ++step) {
      RequireOk(job.Each([&](int rank, Checkpointer& run) {
        SK_RETURN_IF_ERROR(run.Save(states[rank], step).status());
        return step % 50 == 1 || step + 1 == stop ? run.Wait() : absl::OkStatus();
      }));
    }
    for (const std::string& file : FilesUnder(Node(0))) {
      struct stat info{};
      if (::stat(file.c_str(), &info) == 0 && info.st_size > 1 << 20) inodes.insert(info.st_ino);
    }
    return Usage();
  };
  const Usage before = after(1, 120);
  const Usage now = after(120, 1120);
  CHECK(now.heap - before.heap < 1000 * 2 * 32);
  // One more set of files may have been needed while a checkpoint was being copied.
  CHECK(now.descriptors <= before.descriptors + 12);
  CHECK(now.threads <= before.threads + 8);
  CHECK(now.mappings <= before.mappings + 200);
  CHECK(inodes.size() <= 12);
  CHECK(RoomOf(Node(0)) < 3.01 * 4 * 2'200'000);
  CHECK(FilesIn(FilesIn(Node(0)).at(0)).size() <= 5);
}

}  // namespace
}  // namespace shardkeep::testing
