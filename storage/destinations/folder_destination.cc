// Defines InFolder of destination.h: the Destination of a plain save (dcp/save/) and of a
// conversion to the native format (dcp/export/exporter.cc).
#include <algorithm>
#include <optional>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/random_id.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/storage/destinations/destination.h"
#include "shardkeep/storage/foreign/folders/file_names.h"
#include "shardkeep/storage/foreign/folders/trainer_parts.h"
#include "shardkeep/storage/foreign/torch/dcp_reader.h"
#include "shardkeep/storage/run/foreign_run.h"
#include "shardkeep/storage/run/run_folder.h"

namespace shardkeep {
namespace {

constexpr char kEarlierFilesLeft[] = "files of earlier saves may have been left behind";

absl::Status RemoveShards(const Location& folder, const Index& index) {
  std::vector<std::string> names;
  names.reserve(index.files.size());
  for (const ShardFile& file : index.files) names.push_back(ShardName(index.save_id, file));
  return RemoveFiles(folder, names);
}

// Returns a name by which a load would find a foreign checkpoint in the folder, or nullopt.
absl::StatusOr<std::optional<std::string>> ForeignIn(const Location& folder,
                                                     const std::vector<std::string>& names) {
  for (const std::string& name : names) {
    if (name != kIndexName && MarksCheckpoint(name) && !IsDcpMetadata(name)) return name;
  }
  SK_ASSIGN_OR_RETURN(const bool is_of_parts, HasFilePerPart(folder, names));
  if (is_of_parts) return "a model's parts";
  return std::nullopt;
}

absl::Status RefuseForeignRun(const Location& folder, const std::vector<std::string>& names) {
  SK_ASSIGN_OR_RETURN(const bool is_run, LooksLikeForeignRun(folder, names));
  if (!is_run) return absl::OkStatus();
  return absl::AlreadyExistsError(Quoted(folder.path()) +
                                  " is another trainer's run folder. Choose another path");
}

class FolderDestination final : public Destination {
 public:
  FolderDestination(Location folder, const FolderRules& rules)
      : folder_(std::move(folder)),
        if_exists_(rules.overwrite ? IfExists::kReplace : IfExists::kFail),
        in_place_(rules.in_place),
        lossless_(rules.lossless),
        as_dcp_(rules.as_dcp),
        on_committed_(rules.on_committed) {}

  absl::StatusOr<NamedValues> Terms() const override {
    SK_ASSIGN_OR_RETURN(const std::string path, folder_.Spelling());
    SK_RETURN_IF_ERROR(folder_.store().Require(Need::kDurableWrites, folder_.path()));
    return NamedValues{{"the path", path},
                       {"`overwrite`", absl::StrCat(if_exists_ == IfExists::kReplace)}};
  }

  Location Folder(uint64_t /*save_id*/) const override { return folder_; }

  absl::Status Check() override {
    if (!in_place_ || !lossless_) SK_RETURN_IF_ERROR(RefuseRunMember(folder_));
    const absl::StatusOr<FileInfo> info = folder_.store().Stat(folder_.path());
    if (!info.ok()) return IgnoreAbsence(info.status());
    if (!info->is_folder) {
      return absl::AlreadyExistsError(
          absl::StrCat(Quoted(folder_.path()), " is a file, and a checkpoint is a folder"));
    }
    SK_ASSIGN_OR_RETURN(const auto names, folder_.store().List(folder_.path()));
    // An index in a run folder would hide the run from loads.
    SK_RETURN_IF_ERROR(RefuseRun(folder_, names));
    const bool has_index = Lists(names, kIndexName);
    const auto metadata = std::ranges::find_if(names, IsDcpMetadata);
    const bool has_metadata = metadata != names.end();
    if (!has_index && !has_metadata) SK_RETURN_IF_ERROR(RefuseForeignRun(folder_, names));
    if (!has_index) {
      SK_ASSIGN_OR_RETURN(foreign_, ForeignIn(folder_, names));
    }
    if (if_exists_ == IfExists::kFail) {
      if (has_index) return Occupied(folder_, kIndexName);
      if (foreign_) return Occupied(folder_, *foreign_);
    }
    if (has_index || has_metadata) {
      const auto shard = std::ranges::find_if(
          names, [](const std::string& name) { return name.ends_with(kShardSuffix); });
      const std::string marker = has_metadata ? *metadata : std::string(kIndexName);
      predecessor_ = (folder_ / (has_index && shard != names.end() ? *shard : marker)).path();
    }
    SK_RETURN_IF_ERROR(CheckDcpFiles(names, has_index));
    earlier_ = SavesIn(names);
    return absl::OkStatus();
  }

  absl::Status Open(uint64_t save_id, Warnings& warnings) override {
    WarnIfError(DiscardEarlier(), kEarlierFilesLeft, warnings);
    return IssueTicket(folder_, save_id);
  }

  std::string Predecessor() const override { return predecessor_; }

  absl::Status Commit(Index& index, Warnings& warnings) override {
    const absl::StatusOr<Index> replaced =
        if_exists_ == IfExists::kReplace ? ReadIndex(folder_) : absl::NotFoundError("");
    index.as_dcp = as_dcp_;
    SK_RETURN_IF_ERROR(PublishIndex(folder_, index, if_exists_));
    // Without a readable old index, earlier saves are discarded again here: shard files that had
    // lost their index had to stay until the folder had another.
    WarnIfError(replaced.ok() ? RemoveShards(folder_, *replaced) : DiscardEarlier(),
                kEarlierFilesLeft, warnings);
    if (as_dcp_) {
      SK_RETURN_IF_ERROR(Within("the checkpoint is saved, but not its .metadata", StandInForDcp()));
      WarnIfError(RemoveFiles(folder_, of_dcp_), kEarlierFilesLeft, warnings);
    }
    if (foreign_) {
      warnings.push_back(absl::StrCat("the earlier checkpoint in ", Quoted(folder_.path()), " (",
                                      Printable(*foreign_),
                                      ") stays, and other tools will go on reading that"));
    }
    if (!on_committed_) return absl::OkStatus();
    return Within("the checkpoint is saved, but `on_committed` failed", on_committed_());
  }

  // A failure to clear up is ignored: the save's own error is the one to report, and the next save
  // clears what is left.
  void Abandon(uint64_t save_id) override {
    Withdraw(folder_, save_id, Tombstone::kRemove).IgnoreError();
  }

 private:
  // Decides what becomes of the files that DCP has written into the folder.
  absl::Status CheckDcpFiles(const std::vector<std::string>& names, bool has_index) {
    std::vector<std::string> files;
    std::ranges::copy_if(names, std::back_inserter(files), IsDcpMetadata);
    std::ranges::copy_if(names, std::back_inserter(files),
                         [](const std::string& name) { return name.ends_with(".distcp"); });
    if (files.empty()) return absl::OkStatus();
    if (if_exists_ == IfExists::kFail) return Occupied(folder_, files[0]);
    if (in_place_) {
      // A conversion cannot carry the objects that DCP has pickled, so its source stays.
      if (!has_index) foreign_ = files[0];
      return absl::OkStatus();
    }
    as_dcp_ = true;
    std::erase(files, kMetadataName);
    of_dcp_ = std::move(files);
    return absl::OkStatus();
  }

  // Publishes the stand-in .metadata. The stand-in replaces any real .metadata, from which DCP
  // would go on loading the old values.
  absl::Status StandInForDcp() const {
    const std::string ticket = FileOfSave(folder_, RandomId(), kTicketSuffix);
    const std::string path = (folder_ / kMetadataName).path();
    SK_RETURN_IF_ERROR(folder_.store().Issue(ticket, path));
    return folder_.store().Publish(ticket, path, kDcpStandIn, IfExists::kReplace);
  }

  absl::Status DiscardEarlier() const {
    absl::Status status;
    for (const uint64_t id : earlier_) status.Update(Discard(folder_, id));
    return status;
  }

  Location folder_;
  IfExists if_exists_;
  bool in_place_;
  bool lossless_;
  bool as_dcp_;
  std::function<absl::Status()> on_committed_;
  // The ids of the saves that had files in the folder when Check listed it.
  std::set<uint64_t> earlier_;
  // The files of a DCP checkpoint that the save replaces, except its .metadata.
  std::vector<std::string> of_dcp_;
  std::string predecessor_;
  // The name that marks a foreign checkpoint in the folder, which the save leaves in place.
  std::optional<std::string> foreign_;
};

}  // namespace

std::unique_ptr<Destination> InFolder(Location folder, const FolderRules& rules) {
  return std::make_unique<FolderDestination>(std::move(folder), rules);
}

}  // namespace shardkeep
