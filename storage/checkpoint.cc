#include "shardkeep/storage/checkpoint.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "shardkeep/planner/text.h"
#include "shardkeep/storage/bytes.h"
#include "shardkeep/storage/formats/hugging_face.h"
#include "shardkeep/storage/formats/native.h"
#include "shardkeep/storage/formats/other_runs.h"
#include "shardkeep/storage/formats/safetensors.h"
#include "shardkeep/storage/formats/torch_archive.h"
#include "shardkeep/storage/formats/torch_dcp.h"
#include "shardkeep/storage/formats/torch_files.h"
#include "shardkeep/storage/index.h"
#include "shardkeep/storage/run_folder.h"

namespace shardkeep {
namespace {

// Each takes two descriptors, and 1,024 is a common limit for a process.
constexpr size_t kMostOpenFiles = 64;

// Only a Checkpointer falls back to an older one, since only it can tell its caller.
absl::StatusOr<std::unique_ptr<Checkpoint>> OpenNewest(const Location& root) {
  SK_ASSIGN_OR_RETURN(const std::vector<CheckpointInfo> all, ListCheckpoints(root));
  const CheckpointInfo* newest = nullptr;
  for (const CheckpointInfo& info : all) {
    if (info.sequence > 0) newest = &info;
  }
  for (const CheckpointInfo& info : all) {
    if (info.condition == Condition::kDamaged && info.sequence == 0 &&
        (newest == nullptr || info.label.step >= newest->label.step)) {
      return absl::DataLossError(info.damage);
    }
  }
  if (newest == nullptr) {
    return absl::NotFoundError("the run " + Quoted(root.path()) + " has no finished checkpoint");
  }
  const Location folder = root / newest->name;
  const absl::StatusOr<Index> index = ReadIndex(folder);
  if (absl::IsNotFound(index.status())) {
    return absl::AbortedError(Quoted(folder.path()) + " was pruned while it was being read");
  }
  if (!index.ok()) return index.status();
  return OpenNative(folder, *index);
}

using Opened = absl::StatusOr<std::unique_ptr<Checkpoint>>;

// Null if the folder is no run of another trainer. `name` becomes that of the checkpoint.
Opened OpenOtherRun(const Location& folder, const std::vector<std::string>& names,
                    std::string& name);

// With `name`, which is as for OpenOtherRun, the folder may be such a run.
Opened OpenFolder(const Location& folder, std::string* name = nullptr) {
  // Listing a folder of many thousand files is slow, so the index is tried first.
  const absl::StatusOr<Index> index = ReadIndex(folder);
  if (index.ok()) return OpenNative(folder, *index);
  if (!absl::IsNotFound(index.status())) return index.status();

  SK_ASSIGN_OR_RETURN(const std::vector<std::string> names, folder.store().List(folder.path()));
  absl::Status unfinished;
  if (std::ranges::any_of(names, IsRunEntry)) {
    Opened newest = OpenNewest(folder);
    // An unfinished first save must not hide what the folder held before it.
    if (name == nullptr || !absl::IsNotFound(newest.status())) return newest;
    unfinished = newest.status();
  }
  if (std::ranges::any_of(names, IsDcpMetadata)) return OpenDcp(folder, names);
  if (std::ranges::any_of(names, IsRankFile)) return OpenRankFiles(folder, names);
  if (Opened parts = OpenParts(folder, names); !parts.ok() || *parts != nullptr) return parts;
  if (std::ranges::any_of(names, IsHuggingFaceWeights)) return OpenHuggingFace(folder, names);
  if (name != nullptr) {
    if (Opened other = OpenOtherRun(folder, names, *name); !other.ok() || *other != nullptr)
      return other;
    if (std::ranges::binary_search(names, kUsualSubfolder) && folder.Name() != kUsualSubfolder) {
      return OpenFolder(folder / kUsualSubfolder, name);
    }
  }
  SK_RETURN_IF_ERROR(unfinished);
  if (std::ranges::any_of(names,
                          [](const std::string& file) { return file.ends_with(".distcp"); })) {
    return absl::NotFoundError(absl::StrCat(
        Quoted(folder.path()), " has DCP's data files but no .metadata, so a save is unfinished, ",
        "or a copy has left out hidden files"));
  }
  const bool begun = std::ranges::any_of(
      names, [](const std::string& file) { return file.ends_with(kShardSuffix); });
  return absl::NotFoundError(absl::StrCat(
      "there is no checkpoint in ", Quoted(folder.path()),
      begun ? ": it has shard files but no index.pb, so a save or a copy is unfinished" : ""));
}

absl::StatusOr<std::unique_ptr<Checkpoint>> OpenLoneFile(const Location& location) {
  const std::string name = location.Name();
  SK_ASSIGN_OR_RETURN(const auto file, location.store().Open(location.path()));
  SK_ASSIGN_OR_RETURN(const std::string start,
                      ReadString(*file, 0, std::min<int64_t>(file->size(), 64)));
  const Location folder = location.Parent();
  if (IsFromRank(name)) return OpenFolder(folder);
  if (LooksLikeSafetensors(start)) return OpenSafetensors("safetensors", folder, {name}, {});
  if (name == kIndexName || IsDcpMetadata(name) || name.ends_with(".distcp"))
    return OpenFolder(folder);
  if (LooksLikeTorchArchive(start)) {
    return IsRankFile(name) ? OpenRankFiles(folder, {name})
                            : OpenTorchFiles("torch", folder, {name}, {});
  }
  SK_RETURN_IF_ERROR(RefuseLfsPointer(*file, location.path()));
  // Its reader says what is wrong with it, if it is no index.
  if (IsHuggingFaceWeights(name)) return OpenHuggingFace(folder, {name});
  return absl::InvalidArgumentError(
      absl::StrCat(Quoted(location.path()), start.empty() ? " is empty, and so" : "",
                   " is neither a checkpoint folder nor a file of safetensors or torch.save"));
}

Opened OpenOtherRun(const Location& folder, const std::vector<std::string>& names,
                    std::string& name) {
  SK_ASSIGN_OR_RETURN(const std::optional<std::string> newest, FindNewest(folder, names));
  if (!newest) return nullptr;
  name = *newest;
  SK_ASSIGN_OR_RETURN(const FileInfo info, folder.store().Stat((folder / name).path()));
  if (info.is_folder) return OpenFolder(folder / name);
  Opened together = OpenWithSiblings(folder, names, name);
  return together.ok() && *together == nullptr ? OpenLoneFile(folder / name) : std::move(together);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Checkpoint>> Checkpoint::Open(const Location& location) {
  SK_RETURN_IF_ERROR(location.Validate());
  const absl::StatusOr<FileInfo> info = location.store().Stat(location.path());
  if (absl::IsNotFound(info.status())) {
    return absl::NotFoundError(absl::StrCat("there is no checkpoint at ", Quoted(location.path()),
                                            ": the path does not exist"));
  }
  if (!info.ok()) return info.status();
  if (!info->is_folder && location.Name().empty()) {
    return absl::InvalidArgumentError(Quoted(location.path()) + " ends in a slash, but is a file");
  }
  std::string name = location.At(location.store().Normalize(location.path())).Name();
  Opened opened = info->is_folder ? OpenFolder(location, &name) : OpenLoneFile(location);
  if (opened.ok()) (*opened)->summary_.name = std::move(name);
  return opened;
}

absl::StatusOr<std::shared_ptr<ReadFile>> Checkpoint::Handle(int file) {
  {
    const std::scoped_lock lock(handles_mutex_);
    if (const auto known = handles_.find(file); known != handles_.end()) return known->second;
  }
  if (summary_.files[file].derived) return OpenDerived();
  SK_ASSIGN_OR_RETURN(std::unique_ptr<ReadFile> opened,
                      OpenListed(summary_.folder / summary_.files[file].name));
  if (opened->size() != summary_.files[file].size) {
    return Blame(file,
                 absl::DataLossError(absl::StrCat("it has ", opened->size(), " bytes instead of ",
                                                  summary_.files[file].size)));
  }
  if (const std::string& version = summary_.files[file].version;
      !version.empty() && version != opened->version()) {
    return absl::AbortedError(Quoted(PathOf(file)) + " was replaced while it was being read");
  }
  return Keep(file, std::move(opened));
}

absl::StatusOr<std::unique_ptr<ReadFile>> Checkpoint::OpenListed(const Location& file) {
  auto opened = file.store().Open(file.path());
  if (absl::IsNotFound(opened.status()))
    return absl::DataLossError(Quoted(file.path()) + " is missing");
  return opened;
}

std::shared_ptr<ReadFile> Checkpoint::Keep(int file, std::shared_ptr<ReadFile> handle) {
  const std::scoped_lock lock(handles_mutex_);
  if (!handles_.contains(file)) {
    if (opened_.size() == kMostOpenFiles) {
      handles_.erase(opened_.front());
      opened_.pop_front();
    }
    handles_[file] = std::move(handle);
    opened_.push_back(file);
  }
  return handles_[file];
}

absl::Status Checkpoint::Blame(int file, const absl::Status& status) const {
  return absl::IsDataLoss(status) ? Within(Quoted(PathOf(file)) + " is damaged", status) : status;
}

absl::Status Checkpoint::BlameAny(int file, const absl::Status& status) const {
  const bool of_kind = absl::IsUnimplemented(status) || absl::IsInvalidArgument(status);
  return of_kind ? Within(Quoted(PathOf(file)), status) : Blame(file, status);
}

absl::Status RefuseLfsPointer(ReadFile& file, const std::string& path) {
  SK_ASSIGN_OR_RETURN(const std::string start,
                      ReadString(file, 0, std::min<int64_t>(file.size(), 32)));
  if (!start.starts_with("version https://git-lfs")) return absl::OkStatus();
  return absl::NotFoundError(Quoted(path) +
                             " is a Git LFS pointer, not the data. Run `git lfs pull`");
}

bool MarksCheckpoint(const std::string& name) {
  return name == kIndexName || IsHuggingFaceWeights(name) || IsDcpMetadata(name) ||
         IsRankFile(name);
}

}  // namespace shardkeep
