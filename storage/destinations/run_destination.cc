#include "shardkeep/storage/destinations/run_destination.h"

#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"

namespace shardkeep {
namespace {

class RunDestination final : public Destination {
 public:
  RunDestination(Lineage& lineage, std::string spelling, RunEntry entry)
      : lineage_(lineage), spelling_(std::move(spelling)), entry_(std::move(entry)) {}

  absl::StatusOr<NamedValues> Terms() const override {
    if (entry_.label.step < 0) return absl::InvalidArgumentError("the step must not be negative");
    return NamedValues{{"the run folder", spelling_},
                       {"the step", absl::StrCat(entry_.label.step)},
                       {"the epoch", entry_.label.epoch ? absl::StrCat(*entry_.label.epoch) : ""},
                       {"the tag", entry_.label.tag},
                       {"`pinned`", absl::StrCat(entry_.pinned)}};
  }

  Location Folder(uint64_t save_id) const override {
    return lineage_.run().root() / NameOf(save_id);
  }

  absl::Status Check() override { return lineage_.Admit(entry_.label.step); }

  Donors FindDonors() override {
    return entry_.sharing ? lineage_.DonorsFor(entry_.label, *entry_.sharing) : Donors();
  }

  absl::Status Open(uint64_t save_id, Warnings& warnings) override {
    // Unfinished saves are cleared before the writing, since their files may be what has filled the
    // disk.
    WarnIfError(lineage_.ClearRemains(), "files of unfinished saves were left behind", warnings);
    const Location folder = Folder(save_id);
    SK_RETURN_IF_ERROR(IssueTicket(folder, save_id));
    return entry_.pinned ? folder.store().Touch((folder / kPinName).path()) : absl::OkStatus();
  }

  absl::Status Commit(Index& index, Warnings& warnings) override {
    index.run = entry_.promoted ? lineage_.ForPromotion(*entry_.promoted)
                                : lineage_.NextRecord(entry_.label);
    // No other save has this folder, so kReplace replaces nothing. It is used because it is a plain
    // rename or write, while kFail adds a check, a hard link or a conditional write.
    SK_RETURN_IF_ERROR(PublishIndex(Folder(index.save_id), index, IfExists::kReplace));
    const std::string name = NameOf(index.save_id);
    CheckpointInfo info{*index.run, name};
    info.condition = Condition::kCommitted;
    info.pinned = entry_.pinned;
    const bool is_newest = lineage_.Committed(std::move(info));
    lineage_.RemoveTombstones();
    if (!is_newest) return absl::OkStatus();
    WarnIfError(lineage_.run().LinkLatest(name, index.save_id), "the link `latest` is out of date",
                warnings);
    return absl::OkStatus();
  }

  // The tombstone (the renamed ticket, which marks the save's files for removal) stays until a
  // later commit, because a slow rank may yet create a file.
  void Abandon(uint64_t save_id) override {
    Withdraw(Folder(save_id), save_id, Tombstone::kKeep).IgnoreError();
    lineage_.Failed(NameOf(save_id));
  }

 private:
  std::string NameOf(uint64_t save_id) const { return RunEntryName(entry_.label.step, save_id); }

  Lineage& lineage_;
  std::string spelling_;
  RunEntry entry_;
};

}  // namespace

std::unique_ptr<Destination> InRun(Lineage& lineage, std::string spelling, RunEntry entry) {
  return std::make_unique<RunDestination>(lineage, std::move(spelling), std::move(entry));
}

}  // namespace shardkeep
