// Checkpointer looks after a run's checkpoints: when to save, what to keep, and where to resume.
// Training loops call it, in C++ or through the Python package's Checkpointer.
//
//   auto run = Checkpointer::Open("runs/a", {.when = {.every_steps = 500}});
//   for (int64_t step = run->Resume(state)->step; step < 100'000;) {
//     Train(++step);
//     if (*run->IsDue(step) != Due::kNo) run->Save(state, step);
//   }
//   run->Close();
//
// Each call in the example returns a status to check. The collective calls follow the rules at the
// top of checkpoint.h, and fail on every rank alike. Use a Checkpointer from one thread at a time.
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

// The conditions under which Checkpointer::IsDue asks for a save. Any one of them is enough.
struct When {
  // A save is due at each step that is a multiple of this number.
  std::optional<int64_t> every_steps;
  // A save is due this many seconds after the last save, or after Open or Resume.
  std::optional<double> every_seconds;
  // A save is due after any rank has received one of these signals, such as PreemptionSignal(). The
  // Checkpointer catches them until Close.
  std::vector<int> signals;
  // `every_seconds` and `signals` are checked only at steps that are a multiple of this number,
  // because each check takes a round of messages between the ranks.
  int64_t check_steps = 1;
};

// Returns the signal that the launcher passes on in time for a save: SIGTERM under torchrun, else
// SIGUSR1.
int PreemptionSignal();

// The answer of Checkpointer::IsDue: kNo, or the condition of When that asks for a save.
enum class Due : uint8_t { kNo, kSteps, kSeconds, kSignal };

// What Resume loaded: a checkpoint of the run or of `from_run`, the `initial` checkpoint, or none.
enum class ResumeSource : uint8_t { kRun, kInitial, kFresh };

// Returns "run", "initial" or "fresh".
std::string ToString(ResumeSource source);

// What Checkpointer::Resume did, and where training goes on.
struct ResumeResult {
  ResumeSource source = ResumeSource::kFresh;
  // The step, epoch, tag and metrics that the checkpoint was saved with. For a run that is only
  // beginning, the step is 0 and the others are empty.
  int64_t step = 0;
  std::optional<int64_t> epoch;
  std::string tag;
  std::map<std::string, double> metrics;
  // The path of the checkpoint that was loaded. Empty for a fresh start.
  std::string path;
  // The report of the load. Its warnings include one for each damaged checkpoint that was passed
  // over.
  LoadReport report;
  // Whether the checkpoint came from the local tier. `path` is then this node's part of it.
  bool local = false;
  // The newest step that the nodes know to have been in the local tier, if they could not supply it
  // whole and an earlier one was resumed instead.
  std::optional<int64_t> lost_step;
};

// The type of Callbacks::on_load_start: a function that returns a status, and takes either nothing
// or a map. What the function puts in the map, under the dotted names of parts of the state, is
// loaded in place of those parts of the checkpoint, and is loaded on a fresh start too. One rank
// may supply a value for all ranks.
class LoadStart : public std::function<absl::Status(Map& supplied)> {
 public:
  using function::function;
  template <std::invocable Plain>
    requires(!std::invocable<Plain, Map&>)
  LoadStart(Plain plain) : function([plain](Map& /*supplied*/) mutable { return plain(); }) {}
};

// Functions that a Checkpointer calls, on every rank, as it saves and resumes. Each may be null. If
// a callback returns a status, its error or exception fails the Save or Resume on all ranks. An
// exception from a callback that returns void becomes a warning.
struct Callbacks {
  // Called before the state is captured, on the thread that called Save.
  std::function<absl::Status(const Label&)> on_save_start;
  // Called after on_save_start, on the same thread. The plain values and whole tensors that the
  // callback puts in `extras` are saved with the state.
  std::function<absl::Status(const Label&, const State& state, Map& extras)> on_state_captured;
  // Called just before Save returns a handle, on the thread that called Save.
  std::function<void(const Label&)> on_save_returned;
  // Each save ends with a call of either on_committed or on_failed. For a background save, the call
  // is made on the save's thread, perhaps before on_save_returned, and the callback must not call
  // the Checkpointer.
  std::function<void(const Label&, const SaveReport&)> on_committed;
  std::function<void(const Label&, const absl::Status&)> on_failed;

  // Called as Resume begins. All three load callbacks run on the thread that called Resume.
  LoadStart on_load_start;
  // Called after `state` has been loaded, with the `extras` that on_state_captured added to the
  // checkpoint. Not called for a fresh start.
  std::function<absl::Status(State& state, const Map& extras)> on_state_read;
  // Called with the result just before a successful Resume returns, also for a fresh start.
  std::function<void(const ResumeResult&)> on_load_end;
};

struct CheckpointerOptions {
  // Which checkpoints to keep. By default, all stay.
  Retention retention;
  When when;
  // Lets a job that has not resumed save a step below the run's newest, and lets Resume start
  // afresh beside files that it cannot resume from. The run's earlier checkpoints stay.
  bool start_over = false;
  // Whether a save takes the tensors that have not changed over from an earlier checkpoint, by hard
  // links or by copies within a bucket, and writes only the rest. Each checkpoint is whole by
  // itself either way.
  bool incremental = true;

  // Whether Save writes in the background. If false, Save returns only after the commit.
  bool background = true;
  // The next six options mean what they mean in SaveOptions. `deferred` and `device_memory` need
  // `background`.
  bool deferred = false;
  std::optional<int64_t> snapshot_memory;
  std::optional<int64_t> device_memory;
  ReplicaCheck replica_check = SaveOptions().replica_check;
  bool fail_on_differing = false;
  int64_t max_file_size = SaveOptions().max_file_size;

  // Files such as a model's config and tokenizer. Rank 0's assets are saved in each checkpoint,
  // from where an export to Hugging Face takes them.
  Assets assets;
  // Saves whose step is a multiple of this number are exported, as are saves with
  // SaveDetails::exported.
  std::optional<int64_t> export_every;
  // The format and contents of exports. The Checkpointer ignores the `overwrite`, `comm` and `run`
  // given here, and uses its own.
  ExportOptions export_rules;

  Callbacks callbacks;
  // Rank 0 logs a line for each save, resume and removal, to `on_log` or else to standard error.
  // `quiet` drops those lines, but warnings still go to run.on_warning. `on_log` and run.on_warning
  // may be called from other threads.
  bool quiet = false;
  std::function<void(const std::string& line)> on_log;
  // A local file to which rank 0 adds the timed phases of all ranks, in the JSON that Perfetto
  // opens. Empty means no trace.
  std::string trace_file;

  // The ranks that take part. Null means Communicator::Default().
  std::shared_ptr<Communicator> comm;
  RunOptions run;

  // The local tier, which docs/local-tier.md describes. With `local`, a folder on each node's tmpfs
  // or own disk, every save goes there, and to `mirrors` other nodes.
  std::optional<Location> local;
  // Every so many steps, a checkpoint is also copied to the run folder, behind training. If unset,
  // that happens as often as the run folder keeps up.
  std::optional<int64_t> durable_every;
  int mirrors = 1;
};

// What Checkpointer::Save records with a checkpoint besides its step. The metrics that are kept are
// rank 0's.
struct SaveDetails {
  std::optional<int64_t> epoch;
  std::string tag;
  std::map<std::string, double> metrics;
  // If true, retention never removes the checkpoint.
  bool pinned = false;
  // If true, the committed checkpoint is converted to an export in the run folder, such as
  // `export-000000100` for step 100. Exports are never pruned. The export is part of the save: the
  // next save waits for it, and a failed export is reported as the save's failure.
  bool exported = false;
};

// The options of Checkpointer::Resume. The Checkpointer ignores the `comm` and `run` in `load` and
// `initial_rules`, and uses its own.
struct ResumeOptions {
  // Resume from the newest checkpoint of this step, which must exist. The next save records that
  // checkpoint as its parent, and gives up the later checkpoints that were trained on from it.
  std::optional<int64_t> step;
  // Another run folder or checkpoint, to resume from while the Checkpointer's own run has no
  // checkpoint. The path must exist in that case, and is only read.
  std::optional<Location> from_run;
  // How to load a checkpoint of the Checkpointer's own run or of `from_run`. Not used for
  // `initial`.
  LoadOptions load;

  // What to start from if there is nothing to resume: any path that Load takes. The path must exist
  // in that case.
  std::optional<Location> initial;
  // How to load `initial`. The `parts` option chooses what is taken, such as {"model"} or {"model",
  // "scheduler"}.
  LoadOptions initial_rules;
  // Whether to go on from the step that `initial` was saved at, instead of from step 0. By default
  // true if a scheduler is loaded, or if `initial_rules` has no `parts` and drops no whole stateful
  // object.
  std::optional<bool> initial_step;
};

class Checkpointer {
 public:
  // Collective. Returns a Checkpointer for the run folder `root`. Checks the options and the
  // folder, which need not exist, and changes nothing there. Open resolves the path once, so a
  // later change of the working folder or of a link does not move the run.
  static absl::StatusOr<Checkpointer> Open(const Location& root, CheckpointerOptions options = {});

  Checkpointer(Checkpointer&& other) noexcept;
  Checkpointer& operator=(Checkpointer&& other) noexcept;
  // Waits for the save and the pruning that are under way, and deals with the local tier, as
  // CloseAfterError does. A save's failure that this rank has not been told of is reported when the
  // process exits (see async.h).
  ~Checkpointer();

  // Collective. Loads the newest checkpoint of the run, or else `options.initial`, or else nothing.
  // A run may have been started by another trainer, as docs/other-formats.md describes.
  //
  // A damaged checkpoint is marked, and the one before it is tried, with a warning. If all are
  // damaged the error is DataLoss. No other error leads to an older checkpoint or a fresh start. If
  // it is unclear which checkpoint is the newest, or the folder holds checkpoints that make no run,
  // the error is FailedPrecondition and lists them. A `step`, `from_run` or `initial` that is
  // needed and absent is NotFound. After an error, `state` is as it was unless
  // StateModified(status) is true.
  absl::StatusOr<ResumeResult> Resume(State& state, const ResumeOptions& options = {});

  // Collective. Returns whether to save at `step`, and why. Every rank gets the same answer. A step
  // that was just saved or resumed is not due by `every_steps`. If several conditions hold, kSignal
  // wins over kSeconds, and kSeconds over kSteps. A signal is reported only once, so call IsDue
  // once a step.
  absl::StatusOr<Due> IsDue(int64_t step);

  // Collective. Adds a checkpoint of `step` to the run, as SaveAsync does, and afterwards prunes in
  // the background. The first save also clears away unfinished saves in the folder, which then fail
  // if their job is still alive. Returns AlreadyExists if the job has not resumed and the run is
  // beyond `step`, unless `start_over` is set.
  absl::StatusOr<SaveHandle> Save(const State& state, int64_t step, SaveDetails details = {});

  // Not collective. Calls SaveHandle::WaitStaged for the last save, if there is one. With
  // `deferred`, call WaitStaged before each step of the optimizer.
  void WaitStaged();
  // Not collective. Waits for the save, the copies from the local tier to the run folder, and the
  // pruning that are under way. Returns a failure among them unless this rank has been told of it.
  absl::Status Wait();
  // Does what Wait does, and then frees the buffers of background saves and stops catching signals.
  // After Close, Resume, IsDue and Save fail. Collective only with a local tier: Close then copies
  // the last checkpoint to the run folder, and removes the local files. If the copy fails, Close
  // may be called again.
  absl::Status Close();
  // Does what Close does, on a rank that the others may not follow. Waits for them for only 10 s,
  // and merely warns if the last checkpoint does not reach the run folder. The local files stay.
  absl::Status CloseAfterError();

  // Returns the checkpoints in the run folder, without those of other trainers, and those of the
  // local tier that this node has a part of. Not collective, and does not wait for a save that is
  // under way.
  absl::StatusOr<std::vector<CheckpointInfo>> Checkpoints();
  // Returns the steps of the committed checkpoints among Checkpoints(), in increasing order. Not
  // collective.
  absl::StatusOr<std::vector<int64_t>> Steps();

  // Collective. Waits for the save that is under way, and then pins the newest checkpoint of
  // `step`, so that retention never removes it. If `pinned` is false, unpins every checkpoint of
  // `step`. Returns NotFound if the run has no checkpoint of that step.
  absl::Status Pin(int64_t step, bool pinned = true);

 private:
  class Impl;

  explicit Checkpointer(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace shardkeep
