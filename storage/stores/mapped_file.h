// A file on tmpfs whose first bytes are also memory of this process. The local tier
// (dcp/tier/local_file.h) copies a state straight into such files, and uses them again and again,
// since pages that are mapped already fill several times as fast as new ones.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "shardkeep/storage/stores/posix_file.h"

namespace shardkeep {

// WriteAt may be called from several threads at once.
class MappedFile final : public WriteFile {
 public:
  // Creates an empty file that only its owner can read, in a folder for which Store::CanMap holds.
  static absl::StatusOr<std::unique_ptr<MappedFile>> Create(const std::string& path);

  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile() override;

  // Begins new contents under the name `path`. Allocates `room` bytes, so that no write within them
  // can fail, and maps the first `mapped` of them at a multiple of `alignment`. The memory stays in
  // place if `mapped` is what it was. Until the bytes are written, they are unspecified.
  absl::Status Renew(const std::string& path, int64_t room, int64_t mapped, int64_t alignment);

  std::span<std::byte> Memory() override { return memory_; }
  absl::Status WriteAt(int64_t offset, std::span<const std::byte> data) override;
  // Cuts the file off after the last byte that was written.
  absl::Status Finish() override;

 private:
  MappedFile(std::string path, posix::Descriptor descriptor);

  absl::Status Map(int64_t size, int64_t alignment);
  void Unmap();

  std::string path_;
  posix::Descriptor descriptor_;
  // A forked child does not have the mapping.
  pid_t process_;
  std::span<std::byte> memory_;
  int64_t allocated_ = 0;
  std::atomic<int64_t> end_ = 0;
};

}  // namespace shardkeep
