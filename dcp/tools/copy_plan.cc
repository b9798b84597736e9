#include "shardkeep/dcp/tools/copy_plan.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/storage/foreign/folders/file_names.h"
#include "shardkeep/storage/foreign/torch/dcp_reader.h"
#include "shardkeep/storage/run/open_checkpoint.h"
#include "shardkeep/storage/run/run_folder.h"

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
    std::vector<CheckpointInfo> members;
    if (top.is_folder && !Lists(names, kIndexName)) {
      SK_ASSIGN_OR_RETURN(members, ListCheckpoints(source_));
    }
    SK_RETURN_IF_ERROR(members.empty() ? CheckSingle(names) : CheckRun());
    for (const CheckpointInfo& member : members) apart_.insert(member.name);
    if (!members.empty()) {
      SK_ASSIGN_OR_RETURN(const auto run, RunBehindLatest(source_ / kLatestName));
      if (run) apart_.insert(kLatestName);
    }

    // A run's own files, such as logs, may have grown since an earlier copy.
    SK_RETURN_IF_ERROR(AddSteps("", !members.empty(), false));
    for (const CheckpointInfo& member : members) {
      if (member.condition == Condition::kCommitted || !IsRunEntry(member.name)) {
        SK_RETURN_IF_ERROR(AddSteps(member.name, false, member.pinned));
      } else if (member.condition == Condition::kDamaged) {
        plan_.add_damage(member.damage);
      }
    }
    return std::move(plan_);
  }

 private:
  // The steps for one tree of folders.
  struct Steps {
    proto::CopyStep data;
    proto::CopyStep markers;
    std::vector<proto::CopyStep> checkpoints;
  };

  // Checks that the source, whose folder has `names`, is one checkpoint, and that the destination
  // holds no other kind.
  absl::Status CheckSingle(const std::vector<std::string>& names) const {
    SK_RETURN_IF_ERROR(OpenCheckpoint(source_, IfRun::kIgnore).status());
    SK_ASSIGN_OR_RETURN(const std::vector<std::string> there, NamesIn(destination_));
    SK_RETURN_IF_ERROR(RefuseRun(destination_, there));
    for (const std::string& name : there) {
      if (MarksCheckpoint(name) && !Lists(names, name)) return Taken(destination_);
    }
    return absl::OkStatus();
  }

  absl::Status CheckRun() const {
    SK_ASSIGN_OR_RETURN(const std::vector<std::string> there, NamesIn(destination_));
    return Lists(there, kIndexName) ? Taken(destination_) : absl::OkStatus();
  }

  static absl::Status Taken(const Location& folder) {
    return absl::AlreadyExistsError(Quoted(folder.path()) +
                                    " already holds another checkpoint. Choose another path");
  }

  absl::Status AddSteps(const std::string& path, bool is_lenient, bool is_pinned) {
    Steps steps;
    steps.data.set_is_lenient(is_lenient);
    steps.markers.set_is_lenient(is_lenient);
    // A checkpoint that is pruned meanwhile is left out.
    SK_RETURN_IF_ERROR(IgnoreAbsence(Visit(path, steps)));
    for (proto::CopyStep* step : {&steps.data, &steps.markers}) {
      if (step->files_size() > 0) *plan_.add_steps() = std::move(*step);
    }
    for (proto::CopyStep& step : steps.checkpoints) {
      if (is_pinned) step.set_is_pinned(true);
      *plan_.add_steps() = std::move(step);
    }
    return absl::OkStatus();
  }

  absl::Status Visit(const std::string& path, Steps& steps) {
    const Location from = Below(source_, path);
    SK_ASSIGN_OR_RETURN(const FileInfo info, from.store().Stat(from.path()));
    SK_ASSIGN_OR_RETURN(const std::string target, from.store().ReadLink(from.path()));
    if (!path.empty() && !target.empty() && !IsRunEntry(path) && !MayFollow(from, info)) {
      plan_.add_warnings(absl::StrCat("the link ", Quoted(from.path()), " is left out: it leads ",
                                      info.is_folder ? "to a folder" : "out of the source"));
      return absl::OkStatus();
    }
    if (info.is_folder) return VisitFolder(path, steps);

    const Location to = Below(destination_, path);
    const absl::StatusOr<FileInfo> there = to.store().Stat(to.path());
    SK_RETURN_IF_ERROR(IgnoreAbsence(there.status()));
    if (there.ok() && !steps.data.is_lenient() && (there->is_folder || there->size != info.size))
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
