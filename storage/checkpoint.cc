#include "shardkeep/storage/checkpoint.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "shardkeep/planner/text.h"
#include "shardkeep/storage/bytes.h"
#include "shardkeep/storage/formats/hugging_face.h"
#include "shardkeep/storage/formats/native.h"
#include "shardkeep/storage/formats/safetensors.h"
#include "shardkeep/storage/index.h"
#include "shardkeep/storage/run_folder.h"

namespace shardkeep {
namespace {

bool IsUnreadFormat(const std::string& name) {
  return name == ".metadata" || (name.starts_with("pytorch_model") && name.ends_with(".bin"));
}

absl::Status UnreadFormat(const Location& location) {
  return absl::UnimplementedError(absl::StrCat(
      Quoted(location.path()),
      " is from torch.save or torch.distributed.checkpoint. This release reads its own "
      "checkpoints, safetensors files and Hugging Face folders of them"));
}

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

absl::StatusOr<std::unique_ptr<Checkpoint>> OpenFolder(const Location& folder) {
  // Listing a folder of many thousand files is slow, so the index is tried first.
  const absl::StatusOr<Index> index = ReadIndex(folder);
  if (index.ok()) return OpenNative(folder, *index);
  if (!absl::IsNotFound(index.status())) return index.status();

  SK_ASSIGN_OR_RETURN(const std::vector<std::string> names, folder.store().List(folder.path()));
  if (std::ranges::any_of(names, IsRunEntry)) return OpenNewest(folder);
  if (std::ranges::any_of(names, IsHuggingFaceWeights)) return OpenHuggingFace(folder, names);
  if (std::ranges::any_of(names, IsUnreadFormat)) return UnreadFormat(folder);
  const bool begun = std::ranges::any_of(
      names, [](const std::string& name) { return name.ends_with(kShardSuffix); });
  return absl::NotFoundError(absl::StrCat(
      "there is no checkpoint in ", Quoted(folder.path()),
      begun ? ": it has shard files but no index.pb, so a save or a copy is unfinished" : ""));
}

absl::StatusOr<std::unique_ptr<Checkpoint>> OpenFile(const Location& location) {
  const std::string name = location.Name();
  SK_ASSIGN_OR_RETURN(const auto file, location.store().Open(location.path()));
  SK_ASSIGN_OR_RETURN(const std::string start,
                      ReadString(*file, 0, std::min<int64_t>(file->size(), 64)));
  if (!LooksLikeSafetensors(start)) {
    if (name == kIndexName) return OpenFolder(location.Parent());
    if (name.ends_with(".json") && IsHuggingFaceWeights(name)) {
      return OpenHuggingFace(location.Parent(), {name});
    }
    if (start.starts_with("PK\3\4") || start.starts_with("\x80\2")) return UnreadFormat(location);
    if (start.starts_with("version https://git-lfs")) {
      return absl::NotFoundError(absl::StrCat(
          Quoted(location.path()), " is a Git LFS pointer, not the data. Run `git lfs pull`"));
    }
    if (!IsHuggingFaceWeights(name)) {
      return absl::InvalidArgumentError(absl::StrCat(
          Quoted(location.path()), " is neither a checkpoint folder nor a safetensors file"));
    }
  }
  return OpenSafetensors("safetensors", location.Parent(), {name}, {});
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
  return info->is_folder ? OpenFolder(location) : OpenFile(location);
}

absl::StatusOr<std::shared_ptr<ReadFile>> Checkpoint::Handle(int file) {
  {
    const std::scoped_lock lock(handles_mutex_);
    if (handles_[file] != nullptr) return handles_[file];
  }
  auto opened = summary_.folder.store().Open(PathOf(file));
  if (absl::IsNotFound(opened.status())) {
    return absl::DataLossError(absl::StrCat(Quoted(PathOf(file)), " is missing"));
  }
  if (!opened.ok()) return opened.status();
  if ((*opened)->size() != summary_.files[file].size) {
    return Blame(
        file, absl::DataLossError(absl::StrCat("it has ", (*opened)->size(), " bytes instead of ",
                                               summary_.files[file].size)));
  }
  return Keep(file, *std::move(opened));
}

std::shared_ptr<ReadFile> Checkpoint::Keep(int file, std::shared_ptr<ReadFile> handle) {
  const std::scoped_lock lock(handles_mutex_);
  if (handles_[file] == nullptr) {
    if (opened_.size() == kMostOpenFiles) {
      handles_[opened_.front()] = nullptr;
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

bool MarksCheckpoint(const std::string& name) {
  return name == kIndexName || IsHuggingFaceWeights(name) || IsUnreadFormat(name);
}

}  // namespace shardkeep
