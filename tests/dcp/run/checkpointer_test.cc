// Tests when a Checkpointer saves, and what it tells its caller by callbacks, errors and the log.
#include <catch2/generators/catch_generators.hpp>
#include <csignal>
#include <thread>

#include "shardkeep/base/status.h"
#include "support/gate.h"
#include "support/run.h"

namespace shardkeep::testing {
namespace {

using namespace std::chrono_literals;
using Words = std::vector<std::string>;

struct Driving {
  // Returns what IsDue(step) answers, and checks that all ranks get the same answer.
  static Due DueAt(RunJob& job, int64_t step) {
    std::mutex mutex;
    std::vector<Due> answers;
    RequireOk(job.Each([&](int /*rank*/, Checkpointer& run) -> absl::Status {
      SK_ASSIGN_OR_RETURN(const Due due, run.IsDue(step));
      const std::scoped_lock lock(mutex);
      answers.push_back(due);
      return absl::OkStatus();
    }));
    CHECK(std::ranges::count(answers, answers[0]) == std::ssize(answers));
    return answers[0];
  }

  TempFolder root;
  std::string path = root / "run";
};

TEST_CASE_METHOD(Driving, "a save is due every so many steps, but not twice") {
  RunJob job(2, path, {.when = {.every_steps = 3}});
  Ok(job.Resume());
  CHECK(DueAt(job, 0) == Due::kNo);
  CHECK(DueAt(job, 2) == Due::kNo);
  CHECK(DueAt(job, 3) == Due::kSteps);
  RequireOk(job.Save(3));
  CHECK(DueAt(job, 3) == Due::kNo);
  CHECK(DueAt(job, 6) == Due::kSteps);
}

TEST_CASE_METHOD(Driving, "a save is due after so many seconds, on the steps that are checked") {
  RunJob patient(2, path, {.when = {.every_seconds = 3600}});
  RunJob job(2, path, {.when = {.every_seconds = 0.05, .check_steps = 2}});
  std::this_thread::sleep_for(60ms);
  CHECK(DueAt(patient, 2) == Due::kNo);
  CHECK(DueAt(job, 1) == Due::kNo);
  CHECK(DueAt(job, 2) == Due::kSeconds);
  RunJob saving(1, path, {.when = {.every_seconds = 1}});
  std::this_thread::sleep_for(1s);
  CHECK(DueAt(saving, 1) == Due::kSeconds);
  RequireOk(saving.Start(1));
  CHECK(DueAt(saving, 2) == Due::kNo);
  CheckError(job.Each([](int rank, Checkpointer& run) { return run.IsDue(2 * rank).status(); }),
             Code::kInvalidArgument, {"the step"});
}

TEST_CASE_METHOD(Driving, "a signal to one rank makes a save due on all, until it is closed") {
  std::signal(SIGUSR2, SIG_IGN);
  Job job(2);
  std::vector<Due> answers(4);
  RequireOk(job.Run([&](int rank) -> absl::Status {
    // Threads share their signals, so here each rank listens for its own.
    const When when{.signals = {rank == 0 ? SIGUSR1 : SIGUSR2}};
    SK_ASSIGN_OR_RETURN(Checkpointer run,
                        Checkpointer::Open(path, {.when = when, .comm = job.comm(rank)}));
    if (rank == 1) std::raise(SIGUSR2);
    SK_ASSIGN_OR_RETURN(answers[rank], run.IsDue(1));
    SK_ASSIGN_OR_RETURN(answers[2 + rank], run.IsDue(2));
    return run.Close();
  }));
  CHECK(answers == std::vector{Due::kSignal, Due::kSignal, Due::kNo, Due::kNo});
  CHECK(std::signal(SIGUSR2, SIG_DFL) == SIG_IGN);
  CheckError(Checkpointer::Open(path, {.when = {.signals = {SIGUSR1, SIGKILL}}}).status(),
             Code::kInvalidArgument, {"signal 9"});
  CHECK(std::signal(SIGUSR1, SIG_DFL) == SIG_DFL);

  CHECK(PreemptionSignal() == SIGUSR1);
  ::setenv("TORCHELASTIC_RUN_ID", "none", 1);
  CHECK(PreemptionSignal() == SIGTERM);
  ::unsetenv("TORCHELASTIC_RUN_ID");
}

TEST_CASE_METHOD(Driving, "callbacks come in order, and what one adds comes back") {
  Words calls;
  Map seen;
  const auto note = [&](std::string call) {
    calls.push_back(std::move(call));
    return absl::OkStatus();
  };
  const Callbacks callbacks{
      .on_save_start = [&](const Label& label) { return note("start " + label.tag); },
      .on_state_captured =
          [&](const Label& label, const State& state, Map& extras) {
            extras["meter"] = Map{{"steps", label.step}, {"sum", Of({1, 2})}};
            return note(state.Find({"w"}) != nullptr ? "captured" : "");
          },
      .on_save_returned = [&](const Label& /*label*/) { calls.emplace_back("returned"); },
      .on_committed = [&](const Label& /*label*/,
                          const SaveReport& report) { calls.push_back(report.path); },
      .on_failed = [&](const Label& /*label*/,
                       const absl::Status& /*error*/) { calls.emplace_back("failed"); },
      .on_load_start = [&] { return note("load"); },
      .on_state_read =
          [&](State& /*state*/, const Map& extras) {
            seen = extras;
            return note("read");
          },
      .on_load_end = [&](const ResumeResult& result) { calls.push_back(ToString(result.source)); }};

  const int error = GENERATE(0, EIO);
  Gate gate("pwrite");
  RunJob job(1, gate.Before(path), {.callbacks = callbacks});
  Ok(job.Resume());
  RequireOk(job.Start(4, {.tag = "a"}));
  CHECK(std::exchange(calls, {}) == Words{"load", "fresh", "start a", "captured", "returned"});
  gate.Open(error);
  REQUIRE(job.Wait().ok() == (error == 0));
  CHECK(std::exchange(calls, {}) == Words{error == 0 ? FolderOfStep(path, 4) : "failed"});
  if (error != 0) return;
  CHECK(Ok(job.Resume()).report.unexpected.empty());
  CHECK(calls == Words{"load", "read", "run"});
  CHECK(seen["meter"]["steps"] == State(4));
  CHECK(NumbersOf(seen["meter"]["sum"]) == Numbers{1, 2});
}

TEST_CASE_METHOD(Driving, "one rank's callback fails the call everywhere, or else is a warning") {
  std::atomic<int> calls = 0;
  const auto second_fails = [&] {
    return ++calls == 2 ? absl::DataLossError("no") : absl::OkStatus();
  };
  RunJob job(
      3, path,
      {.background = GENERATE(false, true),
       .callbacks = {.on_save_start = [&](const Label& /*label*/) { return second_fails(); },
                     .on_committed =
                         [&](const Label& /*label*/, const SaveReport& /*report*/) {
                           if (++calls == 8) throw std::runtime_error("late");
                         },
                     .on_state_read = [&](State& /*state*/,
                                          const Map& /*extras*/) { return second_fails(); }}});
  CheckError(job.Start(1), Code::kFailedPrecondition, {"on_save_start", "no"});
  RequireOk(job.Save(1));
  CHECK(job.warned == Words{"`on_committed` threw: late"});
  calls = 0;
  const absl::Status resumed = job.Resume().status();
  CheckError(resumed, Code::kFailedPrecondition, {"on_state_read"});
  CHECK(StateModified(resumed));
}

TEST_CASE_METHOD(Driving, "a callback that waits for its own save gets an error, not a hang") {
  absl::Status waited;
  const auto comm = Communicator::Single();
  const Callbacks callbacks{
      .on_committed = [&](const Label& /*label*/, const SaveReport& /*report*/) {
        waited = FinishSaves(comm);
      }};
  Gate gate("pwrite");
  Checkpointer run = Ok(
      Checkpointer::Open(gate.Before(path), {.callbacks = callbacks, .quiet = true, .comm = comm}));
  Ok(run.Save(Map{{"n", 1}}, 1));
  gate.Open();
  RequireOk(run.Close());
  CheckError(waited, Code::kFailedPrecondition, {"callback"});
  CheckError(run.Save(Map{{"n", 1}}, 2).status(), Code::kInvalidArgument, {"closed"});
}

TEST_CASE_METHOD(Driving, "a failure reaches the next save, Close, or whoever comes after") {
  Gate full("pwrite");
  full.Open(ENOSPC);
  const auto comm = Communicator::Single();
  const State state = Map{{"n", 1}};
  {
    Checkpointer run = Ok(Checkpointer::Open(
        full.Before(path), {.comm = comm, .run = {.on_warning = [](const std::string&) {}}}));
    Ok(run.Save(state, 1));
    CheckError(run.Save(state, 2).status(), Code::kResourceExhausted, {"step-000000001"});
    Ok(run.Save(state, 3));
    if (GENERATE(false, true))
      return CheckError(run.Close(), Code::kResourceExhausted, {"step-000000003"});
  }
  CheckError(FinishSaves(comm), Code::kResourceExhausted, {"step-000000003"});
}

TEST_CASE_METHOD(Driving, "the ranks must agree on a save's label") {
  RunJob job(2, path);
  CheckError(job.Each([&](int rank, Checkpointer& run) {
    return run.Save(job.At(1, rank), rank).status();
  }),
             Code::kInvalidArgument, {"the step"});
  CheckError(job.Start(-1), Code::kInvalidArgument, {"negative"});
  CHECK(FilesIn(path).empty());
}

TEST_CASE_METHOD(Driving, "the log has a line for each event, unless it is quiet") {
  const bool quiet = GENERATE(false, true);
  RunJob job(2, path, {.retention = {.keep_last = 1}, .quiet = quiet});
  Ok(job.Resume());
  for (const int64_t step : {1, 2}) RequireOk(job.Save(step));
  Ok(job.Resume());
  Words starts;
  for (const std::string& line : job.logged) starts.push_back(line.substr(0, line.find(' ')));
  CHECK(starts == (quiet ? Words() : Words{"starting", "saved", "saved", "removed", "resumed"}));
}

TEST_CASE_METHOD(Driving, "the trace never overwrites another file") {
  WriteContents(root / "notes", "mine");
  CheckError(Checkpointer::Open(path, {.trace_file = root / "notes"}).status(),
             Code::kAlreadyExists, {"notes"});
  CHECK(FileContents(root / "notes") == "mine");
  CheckError(Checkpointer::Open(path, {.trace_file = root / "notes/x"}).status(),
             Code::kUnavailable, {"trace"});
}

}  // namespace
}  // namespace shardkeep::testing
