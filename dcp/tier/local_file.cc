#include "shardkeep/dcp/tier/local_file.h"

#include <unistd.h>

#include <atomic>
#include <thread>

#include "shardkeep/base/bytes.h"
#include "shardkeep/base/random_id.h"
#include "shardkeep/base/status.h"
#include "shardkeep/dcp/pipeline/buffer.h"
#include "shardkeep/storage/native/index.h"

namespace shardkeep {
namespace {

// Removes the folder that `file` has left, if that was its last file. The tier's own folder stays.
void LeaveFolder(const Location& file) {
  if (file.Name().ends_with(kShardSuffix))
    file.store().RemoveFolder(file.Parent().path()).IgnoreError();
}

}  // namespace

std::span<std::byte> LocalFile::Memory() {
  const bool is_reachable = need_.device == nullptr || need_.device == pinned_for_;
  return mapped_ != nullptr && is_reachable ? mapped_->Memory() : std::span<std::byte>();
}

absl::Status LocalFile::WriteAt(int64_t offset, std::span<const std::byte> data) {
  if (failure().ok()) Fail(file().WriteAt(offset, data));
  return absl::OkStatus();
}

absl::Status LocalFile::Finish() {
  if (failure().ok()) Fail(file().Finish());
  if (!failure().ok()) return absl::OkStatus();
  absl::StatusOr<std::unique_ptr<ReadFile>> opened = path_.store().Open(path_.path());
  Fail(opened.status());
  if (opened.ok()) reader_ = *std::move(opened);
  return absl::OkStatus();
}

void LocalFile::Fail(const absl::Status& failure) {
  const std::scoped_lock lock(mutex_);
  failure_.Update(failure);
}

absl::Status LocalFile::failure() const {
  const std::scoped_lock lock(mutex_);
  return failure_;
}

int64_t LocalFile::Misfit(const FileNeed& need) const {
  const int64_t buffers = std::abs(need.size / kBufferSize - need_.size / kBufferSize);
  return 2 * buffers + (need.device == need_.device ? 0 : 1);
}

absl::Status LocalFile::Begin(const Location& path, const FileNeed& need) {
  if (Misfit(need) != 0) Unpin();
  need_ = need;
  reader_ = nullptr;
  failure_ = absl::OkStatus();
  const Location old = std::exchange(path_, path);
  const absl::Status renewed =
      mapped_->Renew(path.path(), need.room, RoundDown(need.size, kBufferSize), kBufferSize);
  if (old.path() != path.path()) {
    if (!renewed.ok()) old.store().Remove(old.path()).IgnoreError();
    LeaveFolder(old);
  }
  SK_RETURN_IF_ERROR(renewed);
  // Memory that cannot be pinned is not used, and the file is then written like one on a disk.
  if (need.device != nullptr && pinned_for_ == nullptr && !mapped_->Memory().empty() &&
      need.device->Pin(mapped_->Memory()).ok()) {
    pinned_for_ = need.device;
    process_ = ::getpid();
  }
  return absl::OkStatus();
}

// The last owner of a file may be the caller's thread, whose current GPU must not change.
void LocalFile::Unpin() {
  Device* const device = std::exchange(pinned_for_, nullptr);
  if (device == nullptr || process_ != ::getpid()) return;
  Guarded([&] {
    std::thread([&] { device->Unpin(mapped_->Memory().data()).IgnoreError(); }).join();
    return absl::OkStatus();
  }).IgnoreError();
}

std::shared_ptr<LocalFile> LocalFiles::FindFree(const FileNeed& need) const {
  const std::shared_ptr<LocalFile>* best = nullptr;
  for (const std::shared_ptr<LocalFile>& file : files_) {
    if (file.use_count() > 1 || file->mapped_ == nullptr) continue;
    if (best == nullptr || file->Misfit(need) < (*best)->Misfit(need)) best = &file;
  }
  // Another thread may have been the file's last reader.
  std::atomic_thread_fence(std::memory_order_acquire);
  return best == nullptr ? nullptr : *best;
}

absl::StatusOr<std::shared_ptr<LocalFile>> LocalFiles::Create(const Location& path,
                                                              const FileNeed& need) {
  auto file = files_.emplace_back(std::make_shared<LocalFile>(path));
  const auto create = [&]() -> absl::Status {
    if (path.store().CanMap(path.Parent().path())) {
      SK_ASSIGN_OR_RETURN(file->mapped_, MappedFile::Create(path.path()));
      return file->Begin(path, need);
    }
    SK_ASSIGN_OR_RETURN(file->plain_, path.store().Create(path.path(), need.size));
    return path.store().MakePrivate(path.path());
  };
  absl::Status status = create();
  if (status.ok()) return file;
  Remove(file);
  return status;
}

absl::StatusOr<std::shared_ptr<LocalFile>> LocalFiles::Take(const Location& path,
                                                            const FileNeed& need) {
  // A free file may have been removed or cut short by another program.
  while (std::shared_ptr<LocalFile> free = FindFree(need)) {
    if (free->Begin(path, need).ok()) return free;
    Remove(free);
  }
  return Create(path, need);
}

void LocalFiles::Remove(const std::shared_ptr<LocalFile>& file) {
  file->path_.store().Remove(file->path_.path()).IgnoreError();
  LeaveFolder(file->path_);
  std::erase(files_, file);
}

void LocalFiles::KeepSpares(const Location& folder,
                            std::span<const std::shared_ptr<LocalFile>> used) {
  // These pointers keep the spares from counting as free.
  Files spares;
  for (const std::shared_ptr<LocalFile>& file : used) {
    if (file->mapped_ == nullptr) continue;
    std::shared_ptr<LocalFile> spare = FindFree(file->need_);
    const Location path = folder / ("spare-" + IdText(RandomId()));
    if (spare == nullptr) {
      spare = Create(path, file->need_).value_or(nullptr);
    } else if (spare->Misfit(file->need_) != 0 && !spare->Begin(path, file->need_).ok()) {
      Remove(spare);
    }
    spares.push_back(std::move(spare));
  }
  // A second set of free files takes the place of the next checkpoint that the run folder holds up.
  for (const std::shared_ptr<LocalFile>& file : used) spares.push_back(FindFree(file->need_));
  RemoveFree();
}

void LocalFiles::RemoveFree() {
  Files free;
  for (const std::shared_ptr<LocalFile>& file : files_) {
    if (file.use_count() == 1) free.push_back(file);
  }
  for (const std::shared_ptr<LocalFile>& file : free) Remove(file);
}

}  // namespace shardkeep
