#include "shardkeep/storage/foreign/decompression_cache.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "shardkeep/base/bytes.h"
#include "shardkeep/base/checksum.h"
#include "shardkeep/base/status.h"
#include "shardkeep/storage/store_helpers.h"
#include "shardkeep/storage/stores/posix_file.h"

namespace shardkeep {
namespace {

constexpr int64_t kLargestInMemory = 8 << 20;
// Decompressed runs (byte ranges) that only one tensor uses are kept up to this total size. The
// last two are kept whatever their size, since some threads are still reading one run while others
// have begun the next.
constexpr int64_t kRecentBytes = 32 << 20;

}  // namespace

// The nameless temporary file, to which decompressed runs are appended.
class DecompressionCache::Scratch {
 public:
  Scratch() {
    const char* given = std::getenv("TMPDIR");
    folder_ = given != nullptr && *given != '\0' ? given : "/tmp";
    std::string path = folder_ + "/shardkeep-XXXXXX";
    descriptor_ = ::mkostemp(path.data(), O_CLOEXEC);
    if (descriptor_ < 0) opened_ = Failure(errno);
    if (descriptor_ >= 0) ::unlink(path.c_str());
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() {
    if (descriptor_ >= 0) ::close(descriptor_);
  }

  int64_t size() const { return size_; }

  absl::Status Append(std::string_view bytes) {
    SK_RETURN_IF_ERROR(opened_);
    while (!bytes.empty()) {
      const ssize_t count = ::pwrite(descriptor_, bytes.data(), bytes.size(), size_);
      if (count < 0 && errno == EINTR) continue;
      if (count <= 0) return Failure(count == 0 ? ENOSPC : errno);
      size_ += count;
      bytes.remove_prefix(count);
    }
    return absl::OkStatus();
  }

  absl::Status Read(int64_t offset, std::span<std::byte> out) const {
    while (!out.empty()) {
      const ssize_t count = ::pread(descriptor_, out.data(), out.size(), offset);
      if (count < 0 && errno == EINTR) continue;
      if (count <= 0) return Failure(count == 0 ? EIO : errno);
      offset += count;
      out = out.subspan(count);
    }
    return absl::OkStatus();
  }

  // Frees the disk space of `bytes`. A file system without holes frees it only when the file is
  // closed.
  void Release(Range bytes) const {
    ::fallocate(descriptor_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, bytes.start, bytes.size());
  }

 private:
  // Returns the error for an errno. It is never NotFound, which callers would take to mean that the
  // checkpoint is absent.
  absl::Status Failure(int error) const {
    const absl::Status failure = posix::Failure(error, "unpack a compressed tensor in", folder_);
    return absl::ResourceExhaustedError(std::string(failure.message()) +
                                        ". Set TMPDIR to a folder with room for it");
  }

  std::string folder_;
  int descriptor_ = -1;
  absl::Status opened_;
  int64_t size_ = 0;
};

// One decompressed run in the temporary file. Destroying it frees its disk space.
class DecompressionCache::ScratchRun final : public ReadFile {
 public:
  ScratchRun(std::shared_ptr<const Scratch> scratch, Range bytes)
      : scratch_(std::move(scratch)), bytes_(bytes) {}
  ScratchRun(const ScratchRun&) = delete;
  ScratchRun& operator=(const ScratchRun&) = delete;
  ~ScratchRun() override { scratch_->Release(bytes_); }

  int64_t size() const override { return bytes_.size(); }
  bool IsCached(int64_t /*offset*/, int64_t /*size*/) override { return true; }

  absl::Status ReadAt(int64_t offset, std::span<std::byte> out, Caching /*caching*/) override {
    SK_RETURN_IF_ERROR(CheckHasBytes(*this, offset, std::ssize(out)));
    return scratch_->Read(bytes_.start + offset, out);
  }

 private:
  std::shared_ptr<const Scratch> scratch_;
  Range bytes_;
};

absl::StatusOr<std::shared_ptr<ReadFile>> DecompressionCache::UnpackRun(ReadFile& file,
                                                                        const Packed& run,
                                                                        bool shared) {
  std::string held;
  std::optional<int64_t> start;
  uint32_t crc = 0;
  const auto take = [&](std::string_view more) {
    if (run.crc != 0) crc = Crc32(crc, AsBytes(more));
    held += more;
    if (!start && !shared && std::ssize(held) <= kLargestInMemory) return absl::OkStatus();
    if (scratch_ == nullptr) scratch_ = std::make_shared<Scratch>();
    start = start.value_or(scratch_->size());
    return scratch_->Append(std::exchange(held, {}));
  };
  SK_RETURN_IF_ERROR(UnpackTo(file, run, std::min(run.most, kLargestUnpacked), take));
  if (crc != run.crc) return absl::DataLossError("the CRC of its storage does not match");
  if (!start) return FileOf(std::move(held));
  return std::make_shared<ScratchRun>(scratch_, Range{*start, scratch_->size()});
}

absl::StatusOr<std::shared_ptr<ReadFile>> DecompressionCache::Get(int number, ReadFile& file,
                                                                  const Packed& run, bool shared) {
  // Threads that want one run wait for the first of them, and do not each unpack it.
  const std::scoped_lock lock(mutex_);
  const Place place{number, run.bytes.start};
  if (const auto kept = kept_.find(place); kept != kept_.end()) return kept->second;
  while (recent_.size() > 1 && recent_bytes_ > kRecentBytes) {
    recent_bytes_ -= kept_.extract(recent_.back()).mapped()->size() + kIoAlignment;
    recent_.pop_back();
  }
  SK_ASSIGN_OR_RETURN(std::shared_ptr<ReadFile> contents, UnpackRun(file, run, shared));
  if (!shared) {
    recent_.push_front(place);
    recent_bytes_ += contents->size() + kIoAlignment;
  }
  return kept_[place] = std::move(contents);
}

}  // namespace shardkeep
