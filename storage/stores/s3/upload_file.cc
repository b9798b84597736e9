#include "shardkeep/storage/stores/s3/upload_file.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "shardkeep/base/bytes.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/storage/store_helpers.h"
#include "shardkeep/storage/stores/s3/requests.h"

namespace shardkeep::s3 {
namespace {

// S3 takes at most 10,000 parts, of at least 5 MiB each. A part here is a whole number of
// FileWriter's 4 MiB buffers.
constexpr int64_t kMostParts = 9'500;
constexpr int64_t kLeastPart = 8 << 20;
constexpr int64_t kPartUnit = 4 << 20;

// A part's memory comes from mmap, since malloc would keep some for each thread, beyond the memory
// budget.
struct Unmap {
  size_t size = 0;
  void operator()(std::byte* data) const { ::munmap(data, size); }
};
using Pages = std::unique_ptr<std::byte, Unmap>;

class UploadFile final : public WriteFile {
 public:
  UploadFile(std::shared_ptr<Client> client, std::string url, int64_t size)
      : client_(std::move(client)), url_(std::move(url)), size_(size), part_size_(PartSize(size)) {}
  UploadFile(const UploadFile&) = delete;
  UploadFile& operator=(const UploadFile&) = delete;
  // A failure to abort is ignored: the save has failed already, and the later save or prune that
  // removes its files tries again.
  ~UploadFile() override {
    if (upload_ && upload_->ok()) AbortUpload(*client_, **upload_).IgnoreError();
  }

  absl::Status WriteAt(int64_t offset, std::span<const std::byte> data) override {
    while (!data.empty()) {
      const int64_t number = offset / part_size_;
      const int64_t count = std::min(std::ssize(data), (number + 1) * part_size_ - offset);
      SK_ASSIGN_OR_RETURN(std::byte* const memory, MemoryOf(number));
      std::memcpy(memory + offset % part_size_, data.data(), count);
      offset += count;
      data = data.subspan(count);
      std::unique_lock lock(mutex_);
      end_ = std::max(end_, offset);
      parts_[number].filled += count;
      if (parts_[number].filled < part_size_) continue;
      Part part = std::move(parts_.extract(number).mapped());
      lock.unlock();
      SK_RETURN_IF_ERROR(Send(number, std::move(part)));
    }
    return absl::OkStatus();
  }

  absl::Status Finish() override {
    const int64_t last = end_ / part_size_;
    Part rest = std::move(parts_[last]);
    if (sent_ != last || rest.filled != end_ % part_size_) {
      return absl::InternalError("some bytes of " + Quoted(url_) + " were never written");
    }
    if (last == 0) return PutObject(*client_, url_, rest.bytes());
    if (rest.filled > 0) SK_RETURN_IF_ERROR(Send(last, std::move(rest)));
    SK_ASSIGN_OR_RETURN(const Upload upload, Begun());
    SK_RETURN_IF_ERROR(Explain(CompleteUpload(*client_, upload, tags_, IfExists::kReplace)));
    upload_.reset();
    return absl::OkStatus();
  }

 private:
  struct Part {
    Pages memory;
    int64_t filled = 0;

    std::span<const std::byte> bytes() const { return {memory.get(), static_cast<size_t>(filled)}; }
  };

  absl::StatusOr<std::byte*> MemoryOf(int64_t number) {
    const std::scoped_lock lock(mutex_);
    Pages& memory = parts_[number].memory;
    if (memory != nullptr) return memory.get();
    ++started_;
    if (!spare_.empty()) {
      memory = std::move(spare_.back());
      spare_.pop_back();
      return memory.get();
    }
    void* const data =
        ::mmap(nullptr, part_size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED)
      return absl::ResourceExhaustedError("out of memory for " + Quoted(url_));
    if (size_ >= part_size_) ::madvise(data, part_size_, MADV_HUGEPAGE);
    memory = Pages(static_cast<std::byte*>(data), Unmap{static_cast<size_t>(part_size_)});
    return memory.get();
  }

  absl::StatusOr<Upload> Begun() {
    const std::scoped_lock lock(upload_mutex_);
    if (!upload_) upload_ = BeginUpload(*client_, url_);
    return *upload_;
  }

  absl::Status Send(int64_t number, Part part) {
    SK_ASSIGN_OR_RETURN(const Upload upload, Begun());
    absl::StatusOr<std::string> tag = UploadPart(*client_, upload, number, part.bytes());
    SK_RETURN_IF_ERROR(Explain(tag.status()));
    const std::scoped_lock lock(mutex_);
    if (std::ssize(tags_) <= number) tags_.resize(number + 1);
    tags_[number] = *std::move(tag);
    ++sent_;
    // The part's memory is kept for reuse only if a part that is yet to start will need it.
    if ((started_ + std::ssize(spare_)) * part_size_ < size_)
      spare_.push_back(std::move(part.memory));
    return absl::OkStatus();
  }

  absl::Status Explain(absl::Status status) const {
    if (!absl::IsNotFound(status)) return status;
    return LostToRival("the upload of " + Quoted(url_) + " was aborted");
  }

  const std::shared_ptr<Client> client_;
  const std::string url_;
  const int64_t size_;
  const int64_t part_size_;

  std::mutex upload_mutex_;
  std::optional<absl::StatusOr<Upload>> upload_;

  std::mutex mutex_;
  std::map<int64_t, Part> parts_;
  std::vector<Pages> spare_;
  std::vector<std::string> tags_;
  int64_t started_ = 0;
  int64_t sent_ = 0;
  int64_t end_ = 0;
};

}  // namespace

int64_t PartSize(int64_t size) {
  return std::max(kLeastPart, RoundUp(size / kMostParts + 1, kPartUnit));
}

std::unique_ptr<WriteFile> MakeUploadFile(std::shared_ptr<Client> client, std::string url,
                                          int64_t size) {
  return std::make_unique<UploadFile>(std::move(client), std::move(url), size);
}

}  // namespace shardkeep::s3
