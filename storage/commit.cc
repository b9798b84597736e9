#include "shardkeep/storage/commit.h"

#include "absl/strings/str_cat.h"
#include "shardkeep/planner/status.h"
#include "shardkeep/planner/text.h"
#include "shardkeep/storage/checkpoint.h"

namespace shardkeep {
namespace {

absl::Status Occupied(const Location& folder, const std::string& name) {
  return absl::AlreadyExistsError(absl::StrCat(Quoted(folder.path()),
                                               " already holds a checkpoint (", Printable(name),
                                               "). Choose another path, or ask to overwrite it"));
}

// Whether a failed Publish is known to have had no effect. After other errors the request may
// still be on its way to a server.
bool CertainlyUnpublished(const Location& folder, const Index& index, const absl::Status& failure) {
  if (!absl::IsAlreadyExists(failure) && !absl::IsResourceExhausted(failure) &&
      !absl::IsPermissionDenied(failure)) {
    return false;
  }
  const absl::StatusOr<Index> current = ReadIndex(folder);
  return current.ok() ? current->save_id != index.save_id : absl::IsNotFound(current.status());
}

}  // namespace

absl::Status CheckDestination(const Location& folder, IfExists if_exists) {
  const absl::StatusOr<FileInfo> info = folder.store().Stat(folder.path());
  if (!info.ok()) return absl::IsNotFound(info.status()) ? absl::OkStatus() : info.status();
  if (!info->is_folder) {
    return absl::AlreadyExistsError(
        absl::StrCat(Quoted(folder.path()), " is a file, and a checkpoint is a folder"));
  }
  if (if_exists == IfExists::kReplace) return absl::OkStatus();
  SK_ASSIGN_OR_RETURN(const std::vector<std::string> names, folder.store().List(folder.path()));
  for (const std::string& name : names) {
    if (MarksCheckpoint(name)) return Occupied(folder, name);
  }
  return absl::OkStatus();
}

absl::Status CheckVisible(const Location& folder, uint64_t save_id, const ShardFile& file) {
  const std::string path = (folder / ShardName(save_id, file)).path();
  // Opening, unlike stat, makes an NFS client ask the server for the size.
  const auto opened = folder.store().Open(path);
  if (!opened.ok() && !absl::IsNotFound(opened.status())) return opened.status();
  if (opened.ok() && (*opened)->size() == file.size) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "rank 0 cannot see ", opened.ok() ? "all of " : "", Quoted(path), ", which rank ", file.rank,
      " wrote. The path must lead to the same shared folder on every rank"));
}

absl::StatusOr<std::vector<std::string>> Commit(const Location& folder, const Index& index,
                                                IfExists if_exists) {
  const absl::StatusOr<Index> replaced =
      if_exists == IfExists::kReplace ? ReadIndex(folder) : absl::NotFoundError("");

  const absl::Status published =
      folder.store().Publish((folder / kIndexName).path(), EncodeIndex(index), if_exists);
  if (!published.ok()) {
    if (CertainlyUnpublished(folder, index, published)) {
      RemoveShards(folder, index.save_id, index.files).IgnoreError();
    }
    return absl::IsAlreadyExists(published) ? Occupied(folder, kIndexName) : published;
  }

  if (absl::IsNotFound(replaced.status())) return std::vector<std::string>();
  const absl::Status removed =
      replaced.ok() ? RemoveShards(folder, replaced->save_id, replaced->files) : replaced.status();
  if (removed.ok()) return std::vector<std::string>();
  return std::vector{
      absl::StrCat("files of the replaced checkpoint were left behind: ", removed.message())};
}

absl::Status RemoveShards(const Location& folder, uint64_t save_id,
                          const std::vector<ShardFile>& files) {
  absl::Status status;
  for (const ShardFile& file : files) {
    status.Update(folder.store().Remove((folder / ShardName(save_id, file)).path()));
  }
  return status;
}

}  // namespace shardkeep
