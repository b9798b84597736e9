// Tests which checkpoint a resume takes from the local tier, and what it says of that.
#include "dcp/tier/tier_fixture.h"

namespace shardkeep::testing {
namespace {

using NodeList = std::vector<int>;

TEST_CASE_METHOD(Cluster, "the last step outlives any one node, on any ranks in any order") {
  RunAndDie({0, 0, 1, 2, 2, 2}, 7);
  const int lost = GENERATE(0, 1, 2);
  Wipe(lost);
  const int one = (lost + 1) % 3;
  const int other = (lost + 2) % 3;
  TierJob job(root, On(GENERATE_COPY(NodeList{other, one}, NodeList{lost, other, one, other, 3})),
              {.durable_every = 5});
  const ResumeResult result = Ok(Resume(job));
  CHECK(std::tuple(result.step, result.local, result.lost_step) ==
        std::tuple(7, true, std::nullopt));
  // The job may end here, so the step must reach the run folder without another save.
  RequireOk(job.Close());
  CHECK(StepsIn(root) == StepList{5, 7});
  RequireOk(At(7).CheckSavedAt(root));
  CHECK(job.TakeWarnings().empty());
  CHECK(FilesUnder(memory / "nodes").empty());
}

TEST_CASE_METHOD(Cluster, "each mirror lets one more node be lost, and no more") {
  const int mirrors = GENERATE(0, 1, 2);
  const bool is_too_many = GENERATE(false, true);
  RunAndDie({0, 1, 2, 3}, 7, {}, mirrors);
  for (int node = 0; node < mirrors + (is_too_many ? 1 : 0); ++node) Wipe(node);
  TierJob job(root, On({3, 2, 1, 0}));
  const ResumeResult result = Ok(Resume(job));
  CHECK(result.step == (is_too_many ? 5 : 7));
  CHECK(result.local != is_too_many);
  CHECK(result.lost_step.value_or(0) == (is_too_many ? 7 : 0));
  if (is_too_many)
    CHECK_THAT(job.TakeWarnings(),
               ContainsSubstring("STEP 7 IS LOST") && ContainsSubstring("rank 0"));
}

TEST_CASE_METHOD(Cluster, "a job that cannot see the tier is told of it, and leaves it alone") {
  RunAndDie({0, 1}, 7);
  {
    TierJob elsewhere(root, On({2, 3}));
    CHECK(Ok(Resume(elsewhere)).step == 5);
    CHECK_THAT(elsewhere.TakeWarnings(), ContainsSubstring("none of them"));
    RequireOk(elsewhere.Close());
    AdapterRun without(1, root);
    CHECK(Ok(without.Resume(At(5))) == 5);
    CHECK_THAT(without.warned.at(0), ContainsSubstring(Node(0)) && ContainsSubstring("`local`"));
    TierJob idle(root, On({0, 1}));
    RequireOk(idle.Close());
  }
  TierJob job(root, On({0, 1}));
  CHECK(Ok(Resume(job)).step == 7);
}

TEST_CASE_METHOD(Cluster, "files of another run or of an abandoned history are never used") {
  RunAndDie({0, 1}, 9);
  int64_t expected = 5;
  SECTION("the run was removed") {
    std::filesystem::remove_all(root);
    expected = 0;
  }
  SECTION("the run was removed and begun again on other nodes") {
    std::filesystem::remove_all(root);
    RunAndDie({2, 3}, 6);
  }
  SECTION("a job on other nodes went on from the run folder") { RunAndDie({2, 3}, 6); }
  SECTION("a job rolled back") {
    RunAndDie({0, 1}, 12);
    RunAndDie({3, 4}, 6, {.step = 5});
    expected = 6;
  }
  SECTION("a job without the tier went on") {
    RequireOk(AdapterRun(1, root).Save(At(6), 6).status());
    expected = 6;
  }
  TierJob job(root, On({0, 1}));
  const ResumeResult result = Ok(Resume(job));
  CHECK(result.step == expected);
  CHECK_FALSE(result.local);
  // The first save clears those files away.
  SaveSteps(job, 21, 21);
  for (const std::string& file : FilesUnder(Node(0)))
    CHECK_THAT(file, ContainsSubstring("step-000000021-") || ContainsSubstring("spare-"));
}

TEST_CASE_METHOD(Cluster,
                 "a step in the tier may be asked for, and keeps a fresh job from hiding it") {
  RunAndDie({0, 1}, 3);
  TierJob job(root, On({1, 0}));
  CheckError(job.Save(At(1), 1).status(), Code::kAlreadyExists, {"reached step 3"});
  CheckError(Resume(job, {.step = 2}).status(), Code::kNotFound);
  CHECK(Ok(Resume(job, {.step = 3})).local);
  SaveSteps(job, 4, 6);
  CHECK(Ok(Resume(job)).step == 6);
  SaveSteps(job, 7, 7);
  RequireOk(job.Close());
  CHECK(StepsIn(root).back() == 7);
  CHECK(FilesUnder(memory / "nodes").empty());
}

TEST_CASE_METHOD(Cluster, "starting over outlasts the loss of every node") {
  RunAndDie({0, 1}, 11);
  std::optional<TierJob> job;
  job.emplace(root, On({0, 1}), CheckpointerOptions{.start_over = true, .durable_every = 5});
  SaveSteps(*job, 1, 3);
  Kill(job);
  CHECK(Ok(Resume(job.emplace(root, On({2})))).step == 1);
}

TEST_CASE_METHOD(Cluster, "a look at an earlier step does not cost the job its last one") {
  TierJob job(root, On({0, 1}), {.retention = {.keep_last = 1}, .durable_every = 5});
  SaveSteps(job, 5, 7);
  CHECK(Ok(Resume(job, {.step = 5})).step == 5);
  RequireOk(job.Close());
  RequireOk(At(7).CheckSavedAt(root));
  CHECK(FilesUnder(memory / "nodes").empty());
}

TEST_CASE_METHOD(Cluster, "a job that only reads leaves a live job's tier alone") {
  std::optional<TierJob> trainer;
  SaveSteps(trainer.emplace(root, On({0, 1}), CheckpointerOptions{.durable_every = 100}), 1, 3);
  TierJob reader(root, On({1}));
  CHECK(Ok(Resume(reader)).step == 3);
  RequireOk(reader.Close());
  CHECK(StepsIn(root).empty());
  SaveSteps(*trainer, 4, 8);
  Kill(trainer);
  CHECK(Ok(Resume(trainer.emplace(root, On({0, 1})))).step == 8);
}

TEST_CASE_METHOD(Cluster, "a reader's Close spares what a job has saved since its resume") {
  RunAndDie({0, 1}, 3);
  TierJob reader(root, On({0, 1}));
  CHECK(Ok(Resume(reader)).step == 3);
  RequireOk(reader.Wait());
  const auto nodes = GENERATE(std::vector{0, 1}, std::vector{2, 3});
  RunAndDie(nodes, 7);
  if (GENERATE(false, true)) CHECK(Ok(Resume(reader, {.step = 3})).step == 3);
  RequireOk(reader.Close());
  TierJob next(root, On(nodes));
  CHECK(Ok(Resume(next)).step == 7);
}

TEST_CASE_METHOD(Cluster, "a reader's resume outlasts the Close of the job that it reads") {
  TierJob trainer(root, On({0}), {.durable_every = 100});
  SaveSteps(trainer, 1, 1);
  absl::Status closed = absl::UnknownError("the trainer has not been closed");
  CheckpointerOptions options;
  options.callbacks.on_state_read = [&](auto&&...) {
    closed = trainer.Close();
    return absl::OkStatus();
  };
  TierJob reader(root, On({0}), options);
  CHECK(Ok(Resume(reader)).local);
  RequireOk(closed);
  RequireOk(reader.Close());
  CHECK(reader.TakeWarnings().empty());
  CHECK(StepsIn(root) == StepList{1});
}

TEST_CASE_METHOD(Cluster, "a mark that cannot be read for the moment fails the resume") {
  RunAndDie({0, 1}, 7);
  const auto failing = MakePosixStore({.intercept = [](auto call, const std::string& path) {
    return call == "open" && path.ends_with("/local-tier") ? EIO : 0;
  }});
  TierJob job({failing, root}, On({0, 1}));
  CHECK_THAT(std::string(Resume(job).status().message()), ContainsSubstring("local-tier"));
  CHECK_FALSE(job.Save(At(8), 8).ok());
  TierJob next(root, On({0, 1}));
  CHECK(Ok(Resume(next)).step == 7);
}

TEST_CASE_METHOD(Cluster, "a damaged copy gives way to its mirror") {
  RunAndDie({0, 1, 2}, 7);
  const int64_t offset = GENERATE(100, -20);
  const int node = GENERATE(1, 2);
  Damage(FileOf(node, 7, 1), offset);
  // Every node has the index.
  Damage(std::filesystem::path(FileOf(0, 7, 0)).replace_filename("index.pb"), 5);
  TierJob job(root, On({0, 1, 2}));
  const ResumeResult result = Ok(Resume(job));
  CHECK(std::tuple(result.step, result.local) == std::tuple(7, true));
  if (node == 1) CHECK_THAT(job.TakeWarnings(), ContainsSubstring("is damaged"));
  RequireOk(job.Close());
  RequireOk(At(7).CheckSavedAt(root));
}

TEST_CASE_METHOD(Cluster,
                 "if every copy is damaged, the run folder serves, and nothing else does") {
  const int64_t last = GENERATE(3, 7);
  RunAndDie({0, 1}, last);
  for (const int node : {0, 1}) Damage(FileOf(node, last, 1), 100);
  TierJob job(root, On({0, 1}));
  const absl::StatusOr<ResumeResult> result = Resume(job);
  if (last == 3) return CheckError(result.status(), Code::kDataLoss, {"sound copy"});
  CHECK(std::tuple(Ok(result).step, Ok(result).lost_step) == std::tuple(5, 7));
}

TEST_CASE_METHOD(Cluster, "a rank's own values come from whichever node has them") {
  RunAndDie({0, 1, 2}, 7);
  Wipe(1);
  TierJob job(root, On({1, 0, 2}));
  RequireOk(job.Each([&](int rank, Checkpointer& run) {
    State state = At(0).StateOf(rank, 3);
    int64_t own = 0;
    state["saved_at"] = PerRank(Ref(own));
    SK_RETURN_IF_ERROR(run.Resume(state).status());
    return own == 7 ? absl::OkStatus() : absl::InternalError("a wrong value");
  }));
}

TEST_CASE_METHOD(Cluster, "ls shows the tier, and prune removes only what no resume needs") {
  RunAndDie({0, 1}, 7);
  const std::vector<CheckpointInfo> listed = Ok(ListCheckpoints(root, Node(1)));
  REQUIRE(listed.size() == 2);
  CHECK(std::tuple(listed[0].local, listed[1].local, listed[1].label.step) ==
        std::tuple(false, true, 7));
  CHECK(Ok(Prune(root, {}, {.unfinished = true, .local = Node(0)})).empty());
  CHECK(FilesUnder(Node(0)).size() == 3);

  RunAndDie({0, 2}, 11);
  CHECK(Ok(Prune(root, {}, {.dry_run = true, .local = Node(1)})).size() == 1);
  CHECK_FALSE(FilesUnder(Node(1)).empty());
  CHECK(Ok(Prune(root, {}, {.local = Node(1)})).at(0).label.step == 7);
  CHECK(FilesIn(Node(1)).empty());

  std::filesystem::remove_all(root);
  CheckError(Prune(root, {}, {.local = Node(0)}).status(), Code::kNotFound, {"`unfinished`"});
  CHECK(Ok(Prune(root, {}, {.unfinished = true, .local = Node(0)})).size() == 1);
  CHECK(FilesIn(Node(0)).empty());
}

}  // namespace
}  // namespace shardkeep::testing
