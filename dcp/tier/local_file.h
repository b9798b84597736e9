// The files that one rank keeps on its node: its own shard files, and mirrors of other ranks'. On
// tmpfs they are mapped into memory, and a file that no checkpoint needs any more is renamed and
// filled again. LocalSave takes the files from LocalFiles, and Mirror moves their bytes.
#pragma once

#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/pipeline/device.h"
#include "shardkeep/storage/location.h"
#include "shardkeep/storage/stores/mapped_file.h"

namespace shardkeep {

// What a file must have room for.
struct FileNeed {
  // The bytes that are sure to be written, and the most that may be.
  int64_t size = 0;
  int64_t room = 0;
  // The GPU that copies into the file's memory, or null.
  Device* device = nullptr;
};

// WriteAt and Finish never fail, but leave their error to failure(), so that a save can go on to
// the run folder.
class LocalFile final : public WriteFile {
 public:
  explicit LocalFile(Location path) : path_(std::move(path)) {}
  LocalFile(const LocalFile&) = delete;
  LocalFile& operator=(const LocalFile&) = delete;
  ~LocalFile() override { Unpin(); }

  // Only whole buffers are mapped, so that the memory stays in place while the size varies a
  // little.
  std::span<std::byte> Memory() override;
  absl::Status WriteAt(int64_t offset, std::span<const std::byte> data) override;
  absl::Status Finish() override;

  void Fail(const absl::Status& failure);
  absl::Status failure() const;
  // Returns the finished file, which stays readable even if its folder is wiped. Null after a
  // failure.
  const std::shared_ptr<ReadFile>& reader() const { return reader_; }

 private:
  friend class LocalFiles;

  absl::Status Begin(const Location& path, const FileNeed& need);
  // Returns how ill the file suits `need`: 0 if its memory can stay as it is.
  int64_t Misfit(const FileNeed& need) const;
  WriteFile& file() const { return mapped_ != nullptr ? *mapped_ : *plain_; }
  void Unpin();

  Location path_;
  FileNeed need_;
  // One of these two is set. `plain_` is for a disk.
  std::unique_ptr<MappedFile> mapped_;
  std::unique_ptr<WriteFile> plain_;
  std::shared_ptr<ReadFile> reader_;
  // The GPU that the memory is pinned for, and the process that pinned it.
  Device* pinned_for_ = nullptr;
  pid_t process_ = 0;
  mutable std::mutex mutex_;
  absl::Status failure_;
};

// A file is *free* once nobody but this object has a pointer to it. For one thread at a time, and
// only for Shardkeep's own. The files outlive this object.
class LocalFiles {
 public:
  // Returns a file at `path`, whose folder must exist. On tmpfs that is a free file, if there is
  // one.
  absl::StatusOr<std::shared_ptr<LocalFile>> Take(const Location& path, const FileNeed& need);
  // Removes a file that Take has returned, and that is not finished.
  void Remove(const std::shared_ptr<LocalFile>& file);

  // Sees to it that the next save finds a free file like each of `used`, which spares that save the
  // slow first touch of new memory. Removes the free files that are of no use.
  void KeepSpares(const Location& folder, std::span<const std::shared_ptr<LocalFile>> used);
  void RemoveFree();

 private:
  using Files = std::vector<std::shared_ptr<LocalFile>>;

  absl::StatusOr<std::shared_ptr<LocalFile>> Create(const Location& path, const FileNeed& need);
  // Returns the free file that suits `need` best, or null.
  std::shared_ptr<LocalFile> FindFree(const FileNeed& need) const;

  Files files_;
};

}  // namespace shardkeep
