// Defines Copy, which dcp/tools.h declares for users, the Python binding and the command line. Rank
// 0 plans the steps, and the ranks share out the files of each step. A native checkpoint commits as
// a save does (storage/native/commit.h), under the id that it has in the source.
#include <map>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/dcp/save/pending_save.h"
#include "shardkeep/dcp/tools/copy_plan.h"
#include "shardkeep/dcp/tools/file_check.h"
#include "shardkeep/dcp/tools/file_copy.h"
#include "shardkeep/dcp/tools/stats.h"
#include "shardkeep/storage/native/native_reader.h"
#include "shardkeep/storage/run/open_checkpoint.h"
#include "shardkeep/storage/run/run_folder.h"

namespace shardkeep {
namespace {

absl::Status CameOutWrong(const Location& copy) {
  return absl::UnavailableError(Quoted(copy.path()) + " does not read back as it was written");
}

// Returns the size of a file, or -1 if it is absent.
absl::StatusOr<int64_t> SizeAt(const Location& file) {
  const absl::StatusOr<FileInfo> info = file.store().Stat(file.path());
  SK_RETURN_IF_ERROR(IgnoreAbsence(info.status()));
  return info.ok() ? info->size : -1;
}

class Copying {
 public:
  Copying(Operation& operation, const Location& source, const Location& destination)
      : operation_(operation),
        workers_(operation.workers()),
        source_(source),
        destination_(destination) {}

  absl::StatusOr<CopyReport> Run() {
    const auto begin = [&]() -> absl::StatusOr<proto::CopyPlan> {
      SK_ASSIGN_OR_RETURN(proto::CopyPlan plan, PlanCopy(source_, destination_));
      const bool is_drafted =
          plan.steps_size() > 0 && plan.steps(0).has_draft() && plan.steps(0).draft().empty();
      SK_RETURN_IF_ERROR(
          MakeTopFolder(is_drafted ? TargetOf(destination_, plan.steps(0), "") : destination_));
      return plan;
    };
    SK_ASSIGN_OR_RETURN(const auto plan, operation_.Announce<proto::CopyPlan>(begin));
    report_.damage.assign(plan.damage().begin(), plan.damage().end());
    workers_.WillRead(source_.store());
    workers_.WillRead(destination_.store());
    // Each byte is written, and read back.
    workers_.Expect(2 * plan.bytes() / operation_.size());
    for (const proto::CopyStep& step : plan.steps()) {
      SK_RETURN_IF_ERROR(step.ends_draft()       ? EndDraft(step)
                         : step.has_checkpoint() ? CopyCheckpoint(step)
                                                 : CopyFiles(step));
    }
    SK_ASSIGN_OR_RETURN(const std::vector<Counts> all, CollectItems(operation_, std::vector{own_}));
    for (const Counts& counts : all) {
      report_.bytes_copied += counts.copied;
      report_.bytes_shared += counts.shared;
      report_.bytes_present += counts.present;
    }
    SK_ASSIGN_OR_RETURN(report_.warnings, operation_.Collect(warnings_));
    report_.warnings.insert(report_.warnings.begin(), plan.warnings().begin(),
                            plan.warnings().end());
    operation_.Warn(report_.warnings);
    SK_RETURN_IF_ERROR(operation_.OnRank0([&] { return Conclude(!plan.is_in_doubt()); }));
    report_.checkpoints += plan.foreign_checkpoints();
    return std::move(report_);
  }

 private:
  struct Counts {
    int64_t copied = 0;
    int64_t shared = 0;
    int64_t present = 0;
  };
  // A file of the destination that later checkpoints can share.
  struct Original {
    std::string path;
    bool is_checked = false;
  };
  // A native checkpoint that is being copied.
  struct Pair {
    Index index;
    std::unique_ptr<CheckpointReader> from;
    Location to;
    std::unique_ptr<CheckpointReader> copy;
    // Whether the destination has the index already.
    bool is_committed = false;
  };

  // Gives a new folder the source's permissions before it holds anything.
  absl::Status MakeTopFolder(const Location& folder) const {
    Store& store = folder.store();
    if (store.HoldsObjects() || source_.store().HoldsObjects()) return absl::OkStatus();
    SK_ASSIGN_OR_RETURN(const FileInfo info, source_.store().Stat(source_.path()));
    SK_ASSIGN_OR_RETURN(const int64_t size, SizeAt(folder));
    if (!info.is_folder || size >= 0) return absl::OkStatus();
    const std::string first = (folder / kPartialSuffix).path();
    SK_RETURN_IF_ERROR(store.Touch(first));
    store.InheritAccess(folder.path(), source_.Resolved().path());
    return store.Remove(first);
  }

  absl::Status EndDraft(const proto::CopyStep& step) {
    return operation_.OnRank0([&] {
      return destination_.store().Place(TargetOf(destination_, step, step.draft()).path(),
                                        Below(destination_, step.draft()).Normalized().path(),
                                        IfExists::kFail);
    });
  }

  // Points `latest` at the run's newest checkpoint, and checks that the copy opens if it
  // `must_open`.
  absl::Status Conclude(bool must_open) const {
    if (must_open && report_.damage.empty() && report_.checkpoints == 0)
      return Within("the copy is incomplete", OpenCheckpoint(destination_).status());
    RunFolder run(destination_);
    SK_ASSIGN_OR_RETURN(std::vector<CheckpointInfo> all, run.ListIfThere());
    std::erase_if(all, [](const auto& info) { return info.condition != Condition::kCommitted; });
    return all.empty() ? absl::OkStatus()
                       : run.LinkLatest(all.back().name, SaveOfEntry(all.back().name));
  }

  absl::Status CopyFiles(const proto::CopyStep& step) {
    SK_RETURN_IF_ERROR(operation_.Work([&] {
      for (int f = operation_.rank(); f < step.files_size(); f += operation_.size()) {
        absl::Status status =
            CopyPlain(Below(source_, step.files(f)), TargetOf(destination_, step, step.files(f)),
                      step.if_different() == proto::CopyStep::REPLACE, step.has_draft());
        if (step.if_different() != proto::CopyStep::WARN ||
            !(absl::IsAlreadyExists(status) || absl::IsNotFound(status))) {
          SK_RETURN_IF_ERROR(status);
        } else {
          warnings_.emplace_back(status.message());
        }
      }
      return absl::OkStatus();
    }));
    return operation_.Barrier();
  }

  // With `replaces`, a file that is there is written again, since a pointer's time counts too. In a
  // draft, that happens only if it differs.
  absl::Status CopyPlain(const Location& from, const Location& to, bool replaces, bool is_drafted) {
    Store& store = to.store();
    SK_ASSIGN_OR_RETURN(const int64_t size, SizeAt(to));
    if (size >= 0 && (!replaces || is_drafted)) {
      SK_ASSIGN_OR_RETURN(const WideHash wanted, HashOfFile(from, workers_));
      SK_ASSIGN_OR_RETURN(const WideHash found, HashOfFile(to, workers_));
      if (found == wanted) {
        own_.present += size;
        return store.Sync(to.path());
      }
      if (!replaces) return DiffersError(to);
    }
    // An object appears whole by itself.
    const Location draft = store.HoldsObjects() ? to : to.At(to.path() + kPartialSuffix);
    if (!store.HoldsObjects()) SK_RETURN_IF_ERROR(store.Remove(draft.path()));
    const auto copy = [&]() -> absl::Status {
      SK_ASSIGN_OR_RETURN(const WideHash wanted, CopyFile(from, draft, workers_));
      SK_ASSIGN_OR_RETURN(const WideHash found, HashOfFile(draft, workers_));
      SK_ASSIGN_OR_RETURN(const int64_t copied, SizeAt(draft));
      own_.copied += copied;
      if (copied > 0 && found != wanted) return CameOutWrong(to);
      return store.HoldsObjects() ? absl::OkStatus()
                                  : store.Place(draft.path(), to.path(),
                                                replaces ? IfExists::kReplace : IfExists::kFail);
    };
    absl::Status status = copy();
    if (!status.ok() && (size < 0 || !store.HoldsObjects()))
      store.Remove(draft.path()).IgnoreError();
    return status;
  }

  // Collective. Damage in the source leaves the checkpoint out, and does not end the copy.
  absl::Status CopyCheckpoint(const proto::CopyStep& step) {
    const Location from = Below(source_, step.checkpoint());
    Pair pair{.to = TargetOf(destination_, step, step.checkpoint())};
    std::vector<std::string> faults;
    // Runs `work` on this rank, and returns on all ranks whether the source has held up.
    const auto attempt = [&](Operation::Step work) -> absl::StatusOr<bool> {
      SK_RETURN_IF_ERROR(operation_.Work([&] {
        absl::Status status = work();
        if (!absl::IsDataLoss(status) && !absl::IsNotFound(status)) return status;
        faults.emplace_back(status.message());
        return absl::OkStatus();
      }));
      SK_ASSIGN_OR_RETURN(faults, operation_.Collect(faults));
      return faults.empty();
    };
    SK_ASSIGN_OR_RETURN(bool is_sound, attempt([&] { return Open(from, pair); }));
    if (is_sound) {
      SK_RETURN_IF_ERROR(operation_.OnRank0([&] { return Begin(pair, step.is_pinned()); }));
      SK_ASSIGN_OR_RETURN(is_sound, attempt([&] { return CopyShards(pair); }));
    }
    if (is_sound) {
      ++report_.checkpoints;
      return operation_.OnRank0([&] { return Commit(pair); });
    }
    const auto give_up = [&]() -> absl::StatusOr<int64_t> {
      if (pair.from != nullptr && !pair.is_committed) {
        SK_RETURN_IF_ERROR(
            RunFolder(pair.to.Normalized().Parent()).Clear(pair.to.Normalized().Name()));
      }
      return SizeAt(from / kIndexName);
    };
    SK_ASSIGN_OR_RETURN(const int64_t index_size, operation_.Announce<int64_t>(give_up));
    // A checkpoint that a job has pruned meanwhile is not damaged.
    if (index_size >= 0 || step.checkpoint().empty()) report_.damage.push_back(faults[0]);
    return absl::OkStatus();
  }

  static absl::Status Open(const Location& from, Pair& pair) {
    SK_ASSIGN_OR_RETURN(pair.index, ReadIndex(from));
    SK_ASSIGN_OR_RETURN(pair.from, OpenNative(from, pair.index));
    SK_ASSIGN_OR_RETURN(const int64_t size, SizeAt(pair.to / kIndexName));
    pair.is_committed = size >= 0;
    return absl::OkStatus();
  }

  static absl::Status Begin(const Pair& pair, bool is_pinned) {
    Store& store = pair.to.store();
    const uint64_t id = pair.index.save_id;
    if (!pair.is_committed) {
      // An earlier copy may have been cleared away in part, or have left uploads.
      SK_ASSIGN_OR_RETURN(const int64_t size,
                          SizeAt(pair.to.At(FileOfSave(pair.to, id, kTombstoneSuffix))));
      if (size >= 0) SK_RETURN_IF_ERROR(Discard(pair.to, id));
      const auto is_own = [&](const std::string& name) {
        return name == kIndexName || SaveOf(name) == id;
      };
      store.AbortUploads(pair.to.path(), is_own).IgnoreError();
      SK_RETURN_IF_ERROR(IssueTicket(pair.to, id));
    }
    if (!is_pinned) return absl::OkStatus();
    SK_RETURN_IF_ERROR(store.Touch((pair.to / kPinName).path()));
    return store.Sync(pair.to.path());
  }

  absl::Status Commit(const Pair& pair) const {
    const uint64_t id = pair.index.save_id;
    SK_RETURN_IF_ERROR(workers_.ForEach(std::ssize(pair.index.files), 0, [&](int64_t f) {
      const ShardFile& file = pair.index.files[f];
      return CheckVisible(pair.to / ShardName(id, file), file.size, id, CopierOf(file, f));
    }));
    if (!pair.is_committed) return PublishIndex(pair.to, pair.index, IfExists::kFail);
    // An earlier copy may have ended between its commit and its last sync.
    return pair.to.store().Sync(pair.to.path());
  }

  // Returns the rank that copies file number `f`. A shared file is always the same rank's.
  int CopierOf(const ShardFile& file, int64_t f) const {
    const uint64_t number = file.origin != 0 ? file.origin + file.rank : f;
    return static_cast<int>(number % operation_.size());
  }

  absl::Status CopyShards(Pair& pair) {
    for (int f = 0; f < std::ssize(pair.index.files); ++f) {
      if (CopierOf(pair.index.files[f], f) == operation_.rank())
        SK_RETURN_IF_ERROR(CopyShard(pair, f));
    }
    return absl::OkStatus();
  }

  // Returns whether the destination's file `f` is whole. If it is not, the next call gets a new
  // reader, which keeps nothing of that file.
  absl::StatusOr<bool> IsWhole(Pair& pair, int f) {
    if (pair.copy == nullptr) {
      SK_ASSIGN_OR_RETURN(pair.copy, OpenNative(pair.to, pair.index));
    }
    const absl::Status status = CheckFile(*pair.copy, f, workers_);
    if (!absl::IsDataLoss(status)) SK_RETURN_IF_ERROR(status);
    if (!status.ok()) pair.copy = nullptr;
    return status.ok();
  }

  absl::Status CopyShard(Pair& pair, int f) {
    const ShardFile& file = pair.index.files[f];
    const Location to = pair.to / ShardName(pair.index.save_id, file);
    Store& store = to.store();
    Original unshared;
    Original& original =
        file.origin != 0 ? originals_[{file.origin, file.footer_checksum}] : unshared;
    const auto done = [&](int64_t& count, bool is_checked, int unread_passes) {
      count += file.size;
      workers_.Advance(unread_passes * file.size);
      original = {to.path(), is_checked};
      return absl::OkStatus();
    };

    SK_ASSIGN_OR_RETURN(const int64_t size, SizeAt(to));
    if (size == file.size && pair.is_committed) return done(own_.present, false, 2);
    if (size == file.size) {
      SK_ASSIGN_OR_RETURN(const bool is_whole, IsWhole(pair, f));
      if (is_whole) SK_RETURN_IF_ERROR(store.Sync(to.path()));
      if (is_whole) return done(own_.present, true, 1);
    }
    if (size >= 0) SK_RETURN_IF_ERROR(store.Remove(to.path()));
    if (!original.path.empty()) {
      if (store.Share(original.path, to.path()).ok()) {
        if (original.is_checked && !store.HoldsObjects()) return done(own_.shared, true, 2);
        SK_ASSIGN_OR_RETURN(const bool is_whole, IsWhole(pair, f));
        if (is_whole) return done(own_.shared, true, 1);
      }
      SK_RETURN_IF_ERROR(store.Remove(to.path()));
    }
    SK_RETURN_IF_ERROR(pair.from->Handle(f).status());
    SK_RETURN_IF_ERROR(CopyFile(source_.At(pair.from->PathOf(f)), to, workers_).status());
    SK_ASSIGN_OR_RETURN(const bool is_whole, IsWhole(pair, f));
    if (is_whole) return done(own_.copied, true, 0);
    SK_RETURN_IF_ERROR(store.Remove(to.path()));
    SK_RETURN_IF_ERROR(CheckFile(*pair.from, f, workers_));
    return CameOutWrong(to);
  }

  Operation& operation_;
  Workers& workers_;
  const Location& source_;
  const Location& destination_;
  // The shared files that this rank has dealt with, by their origin and their footer's checksum.
  std::map<std::pair<uint64_t, uint64_t>, Original> originals_;
  Counts own_;
  std::vector<std::string> warnings_;
  CopyReport report_;
};

}  // namespace

absl::StatusOr<CopyReport> Copy(const Location& source, const Location& destination,
                                const ToolOptions& options) {
  SK_ASSIGN_OR_RETURN(const auto comm, OrDefault(options.comm));
  SK_RETURN_IF_ERROR(AwaitLastSave(*comm));
  const auto copy = [&](Operation& operation) -> absl::StatusOr<CopyReport> {
    SK_ASSIGN_OR_RETURN(const std::string from, source.Spelling());
    SK_ASSIGN_OR_RETURN(const std::string to, destination.Spelling());
    SK_RETURN_IF_ERROR(destination.store().Require(Need::kDurableWrites, destination.path()));
    SK_RETURN_IF_ERROR(operation.Agree("Copy", {{"the source", from}, {"the destination", to}}));
    // A link such as `latest` may move while the copy runs.
    const auto fix = [&]() -> absl::StatusOr<std::string> {
      const Location whole = source.Name() == kIndexName ? source.Parent() : source;
      SK_ASSIGN_OR_RETURN(const auto run, RunBehindLatest(whole));
      if (!run) return whole.path();
      SK_ASSIGN_OR_RETURN(const auto newest, OpenCheckpoint(*run));
      return newest->summary().member;
    };
    SK_ASSIGN_OR_RETURN(const std::string path, operation.Announce<std::string>(fix));
    const Location fixed = source.At(path);
    return Copying(operation, fixed, destination).Run();
  };
  return Operation::RunWithResult<CopyReport>(comm, options.run, copy);
}

}  // namespace shardkeep
