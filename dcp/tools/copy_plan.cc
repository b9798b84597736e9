#include "shardkeep/dcp/tools/copy_plan.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/storage/foreign/folders/file_names.h"
#include "shardkeep/storage/foreign/torch/dcp_reader.h"
#include "shardkeep/storage/run/ancestry.h"
#include "shardkeep/storage/run/open_checkpoint.h"
#include "shardkeep/storage/run/run_folder.h"
#include "shardkeep/storage/run/run_listing.h"
#include "shardkeep/storage/run/tier_folder.h"

namespace shardkeep {
namespace {

bool LiesIn(const Location& inner, const Location& outer) {
  const std::string above = outer.Resolved().Normalized().path() + "/";
  return (inner.Resolved().Normalized().path() + "/").starts_with(above);
}

class CopyPlanner {
 public:
  CopyPlanner(const Location& source, const Location& destination)
      : source_(source), destination_(destination) {}

  absl::StatusOr<proto::CopyPlan> Plan() {
    SK_ASSIGN_OR_RETURN(const FileInfo top, source_.store().Stat(source_.path()));
    SK_ASSIGN_OR_RETURN(const std::vector<std::string> names, NamesIn(source_));
    RunListing run;
    if (top.is_folder && !Lists(names, kIndexName)) {
      SK_ASSIGN_OR_RETURN(run, ListRun(source_, std::nullopt));
    }
    if (run.checkpoints.empty()) {
      SK_RETURN_IF_ERROR(CheckSingle(top, names));
      SK_RETURN_IF_ERROR(AddCheckpointAt("", CopyStep::FAIL, false));
    } else {
      SK_RETURN_IF_ERROR(PlanRun(run));
    }
    return std::move(plan_);
  }

 private:
  using CopyStep = proto::CopyStep;
  // The steps for one tree of folders.
  struct Steps {
    CopyStep data;
    CopyStep markers;
    std::vector<CopyStep> checkpoints;
  };

  absl::Status PlanRun(const RunListing& run) {
    SK_ASSIGN_OR_RETURN(const std::vector<CheckpointInfo> there, CheckRun(run.checkpoints));
    plan_.set_is_in_doubt(!run.doubt.ok());
    apart_ = {kTierMarkName};
    for (const CheckpointInfo& member : run.checkpoints) apart_.insert(member.name);
    SK_ASSIGN_OR_RETURN(const auto behind, RunBehindLatest(source_ / kLatestName));
    if (behind) apart_.insert(kLatestName);

    // A run's own files, such as logs, may have grown since an earlier copy.
    Steps own = StepsThat(CopyStep::WARN);
    SK_RETURN_IF_ERROR(Visit("", own));
    // A pointer, such as latest_checkpoint.txt, must come after what it names. That makes it count
    // even against a later checkpoint, so one that is in doubt at the source stays where it is.
    Steps pointers = StepsThat(CopyStep::REPLACE);
    for (CopyStep* step : {&own.data, &own.markers}) {
      for (std::string& file : std::exchange(*step->mutable_files(), {})) {
        const bool is_pointer = run.doubt.ok() && IsPointerName(Below(source_, file).Name());
        (is_pointer ? pointers.data : *step).add_files(std::move(file));
      }
    }
    Append(std::move(own), false);

    for (const CheckpointInfo& member : run.checkpoints) {
      if (member.condition == Condition::kUnfinished) continue;
      if (member.condition == Condition::kDamaged && IsRunEntry(member.name)) {
        plan_.add_damage(member.damage);
        continue;
      }
      // The trainer itself may well read what Shardkeep cannot.
      if (member.condition == Condition::kDamaged) {
        plan_.add_warnings(absl::StrCat(
            Quoted(member.name), " is copied as it is, but cannot be read: ", member.damage));
      }
      // A trainer writes last.ckpt again and again.
      const auto old = std::ranges::find(there, member.name, &CheckpointInfo::name);
      SK_ASSIGN_OR_RETURN(const auto inside, NamesIn(source_ / member.name));
      const bool moves_on = IsCalledLast(member.name) && inside.empty() && old != there.end() &&
                            old->label.step < member.label.step;
      SK_RETURN_IF_ERROR(AddCheckpointAt(member.name, moves_on ? CopyStep::REPLACE : CopyStep::FAIL,
                                         member.pinned));
    }
    Append(std::move(pointers), false);
    return absl::OkStatus();
  }

  // Checks that the source, whose folder has `names`, is one whole checkpoint, and that the
  // destination holds no other kind.
  absl::Status CheckSingle(const FileInfo& top, const std::vector<std::string>& names) const {
    SK_ASSIGN_OR_RETURN(const auto checkpoint, OpenCheckpoint(source_, IfRun::kIgnore));
    const auto files = std::ssize(checkpoint->summary().stored_files());
    if (!top.is_folder && files > 1) {
      return absl::InvalidArgumentError(
          absl::StrCat(Quoted(source_.path()), " is one of ", files, " files that make a ",
                       "checkpoint together. Copy their folder, or convert the checkpoint"));
    }
    if (!top.is_folder && destination_.Name().empty()) {
      return absl::InvalidArgumentError(Quoted(destination_.path()) +
                                        " is a folder. Give the path that the file is to have");
    }
    SK_ASSIGN_OR_RETURN(const std::vector<std::string> there, NamesIn(destination_));
    SK_RETURN_IF_ERROR(RefuseRun(destination_, there));
    for (const std::string& name : there) {
      if (MarksCheckpoint(name) && !Lists(names, name)) return Taken(destination_);
    }
    return absl::OkStatus();
  }

  // Returns the destination's checkpoints, after checking that they are of the run that has
  // `members`: two histories in one folder would leave the newest checkpoint in doubt.
  absl::StatusOr<std::vector<CheckpointInfo>> CheckRun(
      const std::vector<CheckpointInfo>& members) const {
    SK_ASSIGN_OR_RETURN(const std::vector<std::string> names, NamesIn(destination_));
    if (Lists(names, kIndexName)) return Taken(destination_);
    if (names.empty()) return std::vector<CheckpointInfo>();
    SK_ASSIGN_OR_RETURN(std::vector<CheckpointInfo> there, ListCheckpoints(destination_));
    std::erase_if(there, [](const auto& info) { return info.condition != Condition::kCommitted; });
    if (there.empty()) return there;
    const CheckpointInfo& last = there.back();
    const auto knows_of_it = [&](const CheckpointInfo& member) {
      if (member.name == last.name) return true;
      if (last.sequence == 0) return member.label.step > last.label.step;
      return member.sequence > 0 && HasSeen(member, last);
    };
    const CheckpointInfo& newest = members.back();
    if (std::ranges::any_of(members, knows_of_it) ||
        (last.sequence > 0 && newest.sequence > 0 && Continues(last, newest))) {
      return there;
    }
    return absl::AlreadyExistsError(absl::StrCat(
        Quoted(destination_.path()), " holds another run, or another history of this one: ",
        AsCandidate(last), " is not the source's. Choose another path"));
  }

  static absl::Status Taken(const Location& folder) {
    return absl::AlreadyExistsError(Quoted(folder.path()) +
                                    " already holds another checkpoint. Choose another path");
  }

  static Steps StepsThat(CopyStep::IfDifferent if_different) {
    Steps steps;
    steps.data.set_if_different(if_different);
    steps.markers.set_if_different(if_different);
    return steps;
  }

  void Append(Steps steps, bool is_pinned) {
    for (CopyStep* step : {&steps.data, &steps.markers}) {
      if (step->files_size() > 0) *plan_.add_steps() = std::move(*step);
    }
    for (CopyStep& step : steps.checkpoints) {
      if (is_pinned) step.set_is_pinned(true);
      *plan_.add_steps() = std::move(step);
    }
  }

  // Adds the steps for the checkpoint at `path`. Another tool's folder may look whole when it is
  // not, so it is filled under a hidden name.
  absl::Status AddCheckpointAt(const std::string& path, CopyStep::IfDifferent if_different,
                               bool is_pinned) {
    SK_ASSIGN_OR_RETURN(const auto names, NamesIn(Below(source_, path)));
    const Location to = Below(destination_, path);
    const absl::Status there = to.store().Stat(to.path()).status();
    SK_RETURN_IF_ERROR(IgnoreAbsence(there));
    const bool is_foreign = !Lists(names, kIndexName);
    const bool is_drafted =
        is_foreign && !names.empty() && !there.ok() && !to.store().HoldsObjects();
    Steps steps = StepsThat(is_drafted ? CopyStep::REPLACE : if_different);
    // A checkpoint that is pruned meanwhile is left out.
    SK_RETURN_IF_ERROR(IgnoreAbsence(Visit(path, steps)));
    if (is_foreign && steps.checkpoints.empty())
      plan_.set_foreign_checkpoints(plan_.foreign_checkpoints() + 1);
    const int first = plan_.steps_size();
    Append(std::move(steps), is_pinned);
    if (!is_drafted || plan_.steps_size() == first) return absl::OkStatus();
    plan_.add_steps()->set_ends_draft(true);
    for (int i = first; i < plan_.steps_size(); ++i) plan_.mutable_steps(i)->set_draft(path);
    return absl::OkStatus();
  }

  absl::Status LeaveOut(const Location& from, const char* reason) {
    plan_.add_warnings(absl::StrCat(Quoted(from.path()), " is left out: it is ", reason));
    return absl::OkStatus();
  }

  absl::Status Visit(const std::string& path, Steps& steps) {
    const Location from = Below(source_, path);
    SK_ASSIGN_OR_RETURN(const std::string target, from.store().ReadLink(from.path()));
    const absl::StatusOr<FileInfo> found = from.store().Stat(from.path());
    if (!found.ok()) return target.empty() ? found.status() : LeaveOut(from, "a link to nothing");
    const FileInfo& info = *found;
    if (!path.empty() && !target.empty() && !IsRunEntry(path) && !MayFollow(from, info)) {
      return LeaveOut(from, info.is_folder ? "a link to a folder" : "a link out of the source");
    }
    if (info.is_folder) return VisitFolder(path, steps);
    if (info.size == 0 && !from.store().Open(from.path()).ok())
      return LeaveOut(from, "empty, and no regular file that can be read");

    const Location to = Below(destination_, path);
    const absl::StatusOr<FileInfo> there = to.store().Stat(to.path());
    SK_RETURN_IF_ERROR(IgnoreAbsence(there.status()));
    if (there.ok() && steps.data.if_different() == CopyStep::FAIL &&
        (there->is_folder || there->size != info.size))
      return DiffersError(to);
    const bool marks = MarksCheckpoint(from.Name()) || IsDcpMetadata(from.Name());
    (marks ? steps.markers : steps.data).add_files(path);
    plan_.set_bytes(plan_.bytes() + info.size);
    return absl::OkStatus();
  }

  // The files of a snapshot in the Hugging Face hub's cache are links into the folder "blobs".
  bool MayFollow(const Location& link, const FileInfo& info) const {
    const Location blobs = source_.Resolved().Normalized().Parent().Parent() / "blobs";
    return !info.is_folder && (LiesIn(link, source_) || LiesIn(link, blobs));
  }

  absl::Status VisitFolder(const std::string& path, Steps& steps) {
    const Location folder = Below(source_, path);
    SK_ASSIGN_OR_RETURN(const std::vector<std::string> names, NamesIn(folder));
    const bool is_native = Lists(names, kIndexName);
    if (is_native) SK_RETURN_IF_ERROR(AddCheckpoint(path, Lists(names, kPinName), steps));
    for (const std::string& name : names) {
      const std::string inner = path.empty() ? name : absl::StrCat(path, "/", name);
      const bool is_own = name == kIndexName || name == kPinName || name == kDamageName;
      if (apart_.contains(inner) || SaveOf(name) || (is_native && is_own)) continue;
      SK_RETURN_IF_ERROR(IgnoreAbsence(Visit(inner, steps)));
    }
    return absl::OkStatus();
  }

  absl::Status AddCheckpoint(const std::string& path, bool is_pinned, Steps& steps) {
    const absl::StatusOr<Index> index = ReadIndex(Below(source_, path));
    if (absl::IsDataLoss(index.status())) {
      plan_.add_damage(std::string(index.status().message()));
      return absl::OkStatus();
    }
    SK_RETURN_IF_ERROR(index.status());
    const absl::StatusOr<Index> there = ReadIndex(Below(destination_, path));
    SK_RETURN_IF_ERROR(IgnoreAbsence(there.status()));
    if (there.ok() && EncodeIndex(*there) != EncodeIndex(*index))
      return Taken(Below(destination_, path));
    for (const ShardFile& file : index->files) plan_.set_bytes(plan_.bytes() + file.size);
    proto::CopyStep& step = steps.checkpoints.emplace_back();
    step.set_checkpoint(path);
    step.set_is_pinned(is_pinned);
    return absl::OkStatus();
  }

  const Location& source_;
  const Location& destination_;
  // The paths that get steps of their own, or none.
  std::set<std::string> apart_;
  proto::CopyPlan plan_;
};

}  // namespace

Location TargetOf(const Location& destination, const proto::CopyStep& step,
                  const std::string& path) {
  if (!step.has_draft()) return Below(destination, path);
  const Location folder = Below(destination, step.draft()).Normalized();
  const std::string inner(absl::StripPrefix(path.substr(step.draft().size()), "/"));
  return Below(folder.Parent() / absl::StrCat(".", folder.Name(), kPartialSuffix), inner);
}

absl::Status DiffersError(const Location& copy) {
  return absl::AlreadyExistsError(Quoted(copy.path()) + " exists with other contents, and stays");
}

absl::StatusOr<proto::CopyPlan> PlanCopy(const Location& source, const Location& destination) {
  // Two profiles may lead to different buckets of one name.
  const bool is_one_place =
      !source.store().HoldsObjects() || &source.store() == &destination.store();
  if (is_one_place && LiesIn(destination, source)) {
    return absl::InvalidArgumentError(absl::StrCat(Quoted(destination.path()), " lies in ",
                                                   Quoted(source.path()), ", the source"));
  }
  return CopyPlanner(source, destination).Plan();
}

}  // namespace shardkeep
