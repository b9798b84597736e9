// A run's checkpoints: when to save, what to keep, and where to resume.
//
//   auto run = Checkpointer::Open("runs/a", {.when = {.every_steps = 500}});
//   for (int64_t step = run->Resume(state)->step; step < 100'000;) {
//     Train(++step);
//     if (*run->IsDue(step) != Due::kNo) run->Save(state, step);
//   }
//   run->Close();
//
// Each of those calls returns a status to check. Collective ones are as those of checkpoint.h, and
// fail on every rank alike. Use a Checkpointer from one thread at a time.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/async.h"
#include "shardkeep/dcp/export.h"
#include "shardkeep/dcp/options.h"
#include "shardkeep/storage/run.h"

namespace shardkeep {

// When IsDue asks for a save.
struct When {
  // At each multiple of this.
  std::optional<int64_t> every_steps;
  // This long after the last save, or after the start.
  std::optional<double> every_seconds;
  // After any rank has had one of these, such as PreemptionSignal(). They are caught until Close.
  std::vector<int> signals;
  // The ranks compare clocks and signals at each multiple of this many steps, which takes a round
  // of messages.
  int64_t check_steps = 1;
};

// The signal that the launcher passes on in time for a save: SIGTERM under torchrun, else SIGUSR1.
int PreemptionSignal();

enum class Due : uint8_t { kNo, kSteps, kSeconds, kSignal };

enum class ResumeSource : uint8_t { kRun, kInitial, kFresh };

// "run", "initial" or "fresh".
std::string ToString(ResumeSource source);

struct ResumeResult {
  ResumeSource source = ResumeSource::kFresh;
  // The label of the checkpoint. Its step is 0 for a run that begins now.
  int64_t step = 0;
  std::optional<int64_t> epoch;
  std::string tag;
  std::map<std::string, double> metrics;
  // Empty for a fresh start.
  std::string path;
  // Its warnings include one for each damaged checkpoint that was passed over.
  LoadReport report;
};

// The type of `on_load_start`: a function that returns a status, and takes either nothing or a map.
// What it puts in the map, under the dotted names of parts of the state, is loaded in place of
// those parts of the checkpoint. That happens also on a fresh start. One rank may supply for all.
class LoadStart : public std::function<absl::Status(Map& supplied)> {
 public:
  using function::function;
  template <std::invocable Plain>
    requires(!std::invocable<Plain, Map&>)
  LoadStart(Plain plain) : function([plain](Map& /*supplied*/) mutable { return plain(); }) {}
};

// Each may be null, and is called on every rank. Where one returns a status, an error or exception
// fails the call on all ranks. An exception from another becomes a warning.
struct Callbacks {
  // These three run on the thread that called Save.
  std::function<absl::Status(const Label&)> on_save_start;
  // What it puts in `extras`, plain values and whole tensors, is saved too.
  std::function<absl::Status(const Label&, const State& state, Map& extras)> on_state_captured;
  std::function<void(const Label&)> on_save_returned;
  // One of these ends each save. In the background it runs on the save's thread, perhaps before
  // on_save_returned, and must not call the Checkpointer.
  std::function<void(const Label&, const SaveReport&)> on_committed;
  std::function<void(const Label&, const absl::Status&)> on_failed;

  // These three run on the thread that called Resume.
  LoadStart on_load_start;
  // After `state` has been loaded, with what on_state_captured added. Not for a fresh start.
  std::function<absl::Status(State& state, const Map& extras)> on_state_read;
  std::function<void(const ResumeResult&)> on_load_end;
};

struct CheckpointerOptions {
  Retention retention;
  When when;
  // Lets a job that has not resumed save a step below the run's newest, and lets Resume start
  // afresh beside files that it cannot resume from. The run's earlier checkpoints stay.
  bool start_over = false;

  // Otherwise Save returns after the commit.
  bool background = true;
  // As in SaveOptions.
  bool deferred = false;
  std::optional<int64_t> snapshot_memory;
  ReplicaCheck replica_check = SaveOptions().replica_check;
  bool fail_on_differing = false;
  int64_t max_file_size = SaveOptions().max_file_size;

  // Rank 0's are saved in each checkpoint, from where an export to Hugging Face takes them.
  Assets assets;
  // Saves whose step is a multiple of this are exported, besides those that ask for it.
  std::optional<int64_t> export_every;
  // Its `overwrite`, `comm` and `run` are the Checkpointer's, whatever they say here.
  ExportOptions export_rules;

  Callbacks callbacks;
  // Rank 0 logs a line for each save, resume and removal, by default to standard error. `quiet`
  // drops those; warnings go to run.on_warning regardless. Both may be called from other threads.
  bool quiet = false;
  std::function<void(const std::string& line)> on_log;
  // A local file to which rank 0 adds all ranks' phases, in the JSON that Perfetto opens.
  std::string trace_file;

  std::shared_ptr<Communicator> comm;
  RunOptions run;
};

// What is kept with a checkpoint besides its step. The metrics are rank 0's.
struct SaveDetails {
  std::optional<int64_t> epoch;
  std::string tag;
  std::map<std::string, double> metrics;
  // Retention never removes it.
  bool pinned = false;
  // After the commit, convert it to `export-000000100` in the run folder, which is never pruned.
  // That is part of the save: the next one waits for it, and its failure is the save's.
  bool exported = false;
};

// The `comm` and `run` of the load options are the Checkpointer's, whatever they say here.
struct ResumeOptions {
  // Take the newest checkpoint of this step, which must exist. The next save makes it the parent,
  // and gives up the checkpoints that were trained on from it.
  std::optional<int64_t> step;
  // Another run folder or checkpoint, to resume from while the Checkpointer's own has no
  // checkpoint. It must exist then, and is only read.
  std::optional<Location> from_run;
  // For the checkpoints of those two runs, and not for `initial`.
  LoadOptions load;

  // What to start from if there is nothing to resume: any path that Load takes. It must exist then.
  std::optional<Location> initial;
  // Its `parts` choose what is taken, such as {"model"} or {"model", "scheduler"}.
  LoadOptions initial_rules;
  // Whether to go on from the step of `initial`. By default, if all parts or a scheduler are taken.
  std::optional<bool> initial_step;
};

class Checkpointer {
 public:
  // Collective. Checks the options and the folder, which need not exist, and changes nothing there.
  // The path is resolved now, so neither a change of the working folder nor of a link moves the
  // run.
  static absl::StatusOr<Checkpointer> Open(const Location& root, CheckpointerOptions options = {});

  Checkpointer(Checkpointer&& other) noexcept;
  Checkpointer& operator=(Checkpointer&& other) noexcept;
  // Waits as Close does. A failure is left for the exit.
  ~Checkpointer();

  // Collective. Loads the newest checkpoint of the run, else the initial one, else nothing. A run
  // may have been started by another trainer, as docs/other-formats.md describes.
  //
  // A damaged checkpoint is marked, and the one before it is tried, with a warning. If all are
  // damaged the error is DataLoss. No other error leads to an older checkpoint or a fresh start.
  // If the newest is in doubt, or the folder holds checkpoints that make no run, the error is
  // FailedPrecondition and lists them.
  // A `step`, `from_run` or `initial` that is needed and absent is NotFound. After an error,
  // `state` is as it was unless StateModified says otherwise.
  absl::StatusOr<ResumeResult> Resume(State& state, const ResumeOptions& options = {});

  // Collective. The same on every rank. A step that was just saved or resumed is not due by steps.
  // A signal wins over seconds, and those over steps. It is reported once, so ask once a step.
  absl::StatusOr<Due> IsDue(int64_t step);

  // Collective. Adds a checkpoint, as SaveAsync does, and afterwards prunes in the background. The
  // first save also clears away unfinished ones, which makes them fail if their job is still alive.
  // AlreadyExists if the job has not resumed and the run is beyond `step`, unless `start_over` is
  // set.
  absl::StatusOr<SaveHandle> Save(const State& state, int64_t step, SaveDetails details = {});

  // As the last handle's. With `deferred`, call it before each step of the optimizer.
  void WaitStaged();
  // Not collective. Waits for the save and the pruning that are under way, and returns a failure of
  // that save unless this rank has been told of it.
  absl::Status Wait();
  // The same, and then frees the snapshot and stops catching signals. Resume, IsDue and Save then
  // fail.
  absl::Status Close();

  // Not collective, and they do not wait for a save. They leave out other trainers' checkpoints.
  absl::StatusOr<std::vector<CheckpointInfo>> Checkpoints();
  // Of the committed checkpoints, in increasing order.
  absl::StatusOr<std::vector<int64_t>> Steps();

  // Collective. Waits, and then pins the newest checkpoint of a step, or unpins all of that step.
  absl::Status Pin(int64_t step, bool pinned = true);

 private:
  class Impl;

  explicit Checkpointer(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace shardkeep
