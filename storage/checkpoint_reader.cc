#include "shardkeep/storage/checkpoint_reader.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/text.h"
#include "shardkeep/storage/store_helpers.h"

namespace shardkeep {
namespace {

// An open file takes up to two descriptors, and 1,024 is a common limit for a process.
constexpr size_t kMostOpenFiles = 64;

}  // namespace

absl::Status CheckpointReader::CheckUnchanged() {
  const std::scoped_lock lock(handles_mutex_);
  for (const auto& [file, handle] : handles_) {
    const std::string& version = summary_.files[file].version;
    // On NFS, a file that another client has removed has no version any more.
    const std::string now = version.empty() ? "" : handle->version();
    if (!now.empty() && now != version) return Replaced(PathOf(file));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<ReadFile>> CheckpointReader::Handle(int file) {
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
    return Replaced(PathOf(file));
  }
  return Keep(file, std::move(opened));
}

absl::StatusOr<std::unique_ptr<ReadFile>> CheckpointReader::OpenListed(const Location& file) {
  auto opened = file.store().Open(file.path());
  if (absl::IsNotFound(opened.status()))
    return absl::DataLossError(Quoted(file.path()) + " is missing");
  return opened;
}

std::shared_ptr<ReadFile> CheckpointReader::Keep(int file, std::shared_ptr<ReadFile> handle) {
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

absl::Status CheckpointReader::Blame(int file, const absl::Status& status) const {
  return absl::IsDataLoss(status) ? Within(Quoted(PathOf(file)) + " is damaged", status) : status;
}

absl::Status CheckpointReader::BlameAny(int file, const absl::Status& status) const {
  const bool of_kind = absl::IsUnimplemented(status) || absl::IsInvalidArgument(status);
  return of_kind ? Within(Quoted(PathOf(file)), status) : Blame(file, status);
}

absl::Status Replaced(const std::string& path) {
  return absl::AbortedError(Quoted(path) + " was replaced while it was being read");
}

absl::Status RefuseLfsPointer(ReadFile& file, const std::string& path) {
  SK_ASSIGN_OR_RETURN(const std::string start,
                      ReadString(file, 0, std::min<int64_t>(file.size(), 32)));
  if (!start.starts_with("version https://git-lfs")) return absl::OkStatus();
  return absl::NotFoundError(Quoted(path) +
                             " is a Git LFS pointer, not the data. Run `git lfs pull`");
}

}  // namespace shardkeep
