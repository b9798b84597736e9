#include "shardkeep/storage/run_destination.h"

#include <algorithm>
#include <ctime>

#include "absl/strings/str_cat.h"
#include "shardkeep/planner/status.h"

namespace shardkeep {
namespace {

class RunDestination final : public Destination {
 public:
  RunDestination(RunFolder& run, Lineage& lineage, Label label, bool pinned)
      : run_(run), lineage_(lineage), label_(std::move(label)), pinned_(pinned) {}

  absl::StatusOr<std::vector<std::pair<std::string, std::string>>> Terms() const override {
    if (label_.step < 0) return absl::InvalidArgumentError("the step must not be negative");
    SK_ASSIGN_OR_RETURN(const std::string path, run_.root().Spelling());
    return std::vector<std::pair<std::string, std::string>>{
        {"the run folder", path},
        {"the step", absl::StrCat(label_.step)},
        {"the epoch", label_.epoch ? absl::StrCat(*label_.epoch) : ""},
        {"the tag", label_.tag},
        {"`pinned`", absl::StrCat(pinned_)}};
  }

  Location Folder(uint64_t save_id) const override { return run_.root() / NameOf(save_id); }

  // The folder is new.
  absl::Status Check() override { return absl::OkStatus(); }

  absl::Status Open(uint64_t save_id, Warnings& warnings) override {
    if (const absl::Status cleared = ClearRemains(); !cleared.ok()) {
      warnings.push_back(
          absl::StrCat("files of unfinished saves were left behind: ", cleared.message()));
    }
    const Location folder = Folder(save_id);
    SK_RETURN_IF_ERROR(IssueTicket(folder, save_id));
    return pinned_ ? folder.store().Touch((folder / kPinName).path()) : absl::OkStatus();
  }

  absl::Status Commit(Index& index, Warnings& warnings) override {
    SK_ASSIGN_OR_RETURN(const int64_t sequence, NextSequence(warnings));
    index.run = {label_, sequence, lineage_.name, std::time(nullptr)};
    // No other save has this folder, so there is nothing to replace.
    SK_RETURN_IF_ERROR(PublishIndex(Folder(index.save_id), index, IfExists::kReplace));
    lineage_.name = NameOf(index.save_id);
    lineage_.sequence = sequence;
    lineage_.has_committed = true;
    if (const absl::Status linked = run_.LinkLatest(lineage_.name, index.save_id); !linked.ok()) {
      warnings.push_back(absl::StrCat("the link `latest` is out of date: ", linked.message()));
    }
    return absl::OkStatus();
  }

  // The tombstone stays for now, because a slow rank may yet make a file.
  void Abandon(uint64_t save_id) override {
    Withdraw(Folder(save_id), save_id, Tombstone::kKeep).IgnoreError();
    lineage_.failed.push_back(NameOf(save_id));
  }

 private:
  std::string NameOf(uint64_t save_id) const { return RunEntryName(label_.step, save_id); }

  // An old checkpoint that has become unreadable must not cost a running job its new ones.
  absl::StatusOr<int64_t> NextSequence(Warnings& warnings) {
    const absl::StatusOr<std::vector<CheckpointInfo>> all = run_.ListIfThere();
    if (all.ok()) return 1 + std::max(lineage_.sequence, all->empty() ? 0 : all->back().sequence);
    if (!lineage_.has_committed) return all.status();
    warnings.push_back(absl::StrCat("the run cannot be listed, so this checkpoint is numbered ",
                                    "after the job's last: ", all.status().message()));
    return 1 + lineage_.sequence;
  }

  // Comes before the writing, since the remains may be what has filled the disk.
  absl::Status ClearRemains() {
    std::vector<std::string> names = std::exchange(lineage_.failed, {});
    absl::Status status;
    if (!lineage_.has_saved) {
      const absl::StatusOr<std::vector<CheckpointInfo>> all = run_.ListIfThere();
      status = all.status();
      lineage_.has_saved = all.ok();
      for (const CheckpointInfo& info : all.value_or(std::vector<CheckpointInfo>())) {
        if (info.condition == Condition::kUnfinished) names.push_back(info.name);
      }
    }
    for (const std::string& name : names) {
      const absl::Status cleared = run_.Clear(name);
      if (!cleared.ok()) lineage_.failed.push_back(name);
      status.Update(cleared);
    }
    return status;
  }

  RunFolder& run_;
  Lineage& lineage_;
  Label label_;
  bool pinned_;
};

}  // namespace

std::unique_ptr<Destination> InRun(RunFolder& run, Lineage& lineage, Label label, bool pinned) {
  return std::make_unique<RunDestination>(run, lineage, std::move(label), pinned);
}

}  // namespace shardkeep
