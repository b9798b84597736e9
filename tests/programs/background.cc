#include "programs/background.h"

#include <mpi.h>
#include <sys/wait.h>
#include <unistd.h>

#include <iostream>
#include <thread>

#include "shardkeep/base/status.h"
#include "shardkeep/shardkeep.h"
#include "shardkeep/storage/posix_store.h"
#include "support/tensors.h"

namespace shardkeep::testing {
namespace {

using namespace std::chrono_literals;

// Returns `path` on a store where reserving a shard file's space takes a second, and then fails
// with `error` unless that is 0.
Location Slow(const std::string& path, int error) {
  const auto intercept = [error](std::string_view call, const std::string& file) {
    if (call != "fallocate" || !file.ends_with(".shard")) return 0;
    std::this_thread::sleep_for(1s);
    return error;
  };
  return {MakePosixStore({.intercept = intercept}), path};
}

}  // namespace

absl::Status Repeat(const Arguments& arguments, int rank, int ranks) {
  // Every rank holds the whole tensor, and writes its share.
  const Sharding everywhere = Sharding::OnMesh({32 << 20}, Mesh::Line(ranks), {Replicate()});
  const State state = Map{{"w", Blank(everywhere, rank)}};
  SK_ASSIGN_OR_RETURN(
      Checkpointer run,
      Checkpointer::Open(arguments.at(1), {.retention = {.keep_last = 1}, .quiet = true}));
  const int64_t before = ProcSelfNumber("status", "RssAnon:");
  const auto grown = [&] { return (ProcSelfNumber("status", "RssAnon:") - before) << 10; };
  for (int64_t step = 1; step <= 20; ++step) {
    SK_RETURN_IF_ERROR(run.Save(state, step).status());
    for (int i = 0; i < 10; ++i) MPI_Barrier(MPI_COMM_WORLD);
    if (step == 1) Print("first", rank, grown());
  }
  SK_RETURN_IF_ERROR(run.Wait());
  Print("last", rank, grown());
  return run.Close();
}

absl::Status Leave(const Arguments& arguments, int rank, int ranks) {
  const int error = arguments.at(2) == "full" && rank == ranks - 1 ? ENOSPC : 0;
  return SaveAsync(Map{{"w", Counting(Rows({8}, ranks), rank)}}, Slow(arguments.at(1), error))
      .status();
}

absl::Status Fork(const Arguments& arguments, int rank, int ranks) {
  const auto alone = Communicator::Single();
  const std::string own = absl::StrCat(arguments.at(1), "-", rank);
  const State state = Map{{"w", Counting(Rows({8}, ranks), rank)}};
  const State child_state = Map{{"w", Of({1})}};
  SK_ASSIGN_OR_RETURN(const SaveHandle handle, SaveAsync(state, Slow(arguments[1], 0)));
  SK_RETURN_IF_ERROR(SaveAsync(child_state, Slow(own, 0), {.comm = alone}).status());
  const pid_t child = ::fork();
  if (child == 0) {
    const bool refused = !handle.Result().ok();
    std::exit(refused && SaveAsync(child_state, own + "-child", {.comm = alone}).ok() ? 0 : 1);
  }
  int status = -1;
  ::waitpid(child, &status, 0);
  SK_RETURN_IF_ERROR(handle.Result().status());
  return status == 0 ? absl::OkStatus() : absl::InternalError("the child failed");
}

absl::Status FillRun(const Arguments& arguments, int rank, int ranks) {
  SK_ASSIGN_OR_RETURN(Checkpointer run, Checkpointer::Open(arguments.at(1), {.quiet = true}));
  for (int step = 1; step <= std::stoi(arguments.at(2)); ++step) {
    const SaveDetails details{.epoch = step / 4,
                              .tag = step == 2 ? "\x1b[31mred" : "",
                              .metrics = {{"loss", std::abs(step - 3) + 0.5}},
                              .pinned = step == 2};
    SK_RETURN_IF_ERROR(
        run.Save(Map{{"w", Counting(Rows({8}, ranks), rank, step)}}, step, details).status());
  }
  return run.Close();
}

absl::Status Endless(const Arguments& arguments, int rank, int ranks) {
  const auto say = [](const char* what, int64_t step) {
    std::cout << absl::StrCat(what, " ", step, "\n") << std::flush;
  };
  const auto at = [&](int64_t step) -> State {
    return Map{{"w", Counting(Rows({1 << 18}, ranks), rank, static_cast<double>(step))}};
  };
  CheckpointerOptions options{.retention = {.keep_last = 2}, .quiet = true};
  options.callbacks.on_committed = [&](const Label& label, const SaveReport& /*report*/) {
    if (rank == 0) say("committed", label.step);
  };
  SK_ASSIGN_OR_RETURN(Checkpointer run, Checkpointer::Open(arguments.at(1), options));
  State state = at(0);
  SK_ASSIGN_OR_RETURN(const ResumeResult resumed, run.Resume(state));
  if (NumbersOf(state["w"]) != NumbersOf(at(resumed.step)["w"])) {
    return absl::InternalError("it has other values than its step");
  }
  say("resumed", resumed.step);
  for (int64_t step = resumed.step + 1;; ++step) {
    SK_RETURN_IF_ERROR(run.Save(at(step), step).status());
  }
}

}  // namespace shardkeep::testing
