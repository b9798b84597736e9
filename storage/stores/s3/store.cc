// Defines MakeS3Store of storage/s3_store.h and the S3 store, which Location uses for s3:// URLs.
//
// A ticket stands for a multipart upload of the file that it may publish. Publishing completes the
// upload and revoking aborts it, which stops any completion that the store has not begun. That
// scheme needs no conditional write, and it also stops a request that is delayed on its way.
#include <algorithm>
#include <list>
#include <mutex>
#include <optional>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "shardkeep/base/bytes.h"
#include "shardkeep/base/parallel.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/storage/s3_store.h"
#include "shardkeep/storage/store_helpers.h"
#include "shardkeep/storage/stores/object_store.h"
#include "shardkeep/storage/stores/s3/requests.h"
#include "shardkeep/storage/stores/s3/upload_file.h"

namespace shardkeep {
namespace s3 {
namespace {

constexpr char kTicketHeading[] = "shardkeep ticket";
constexpr int64_t kLeastCopiedPart = 64 << 20;
// The most parts that ResendPart handles at once, since each is held in memory.
constexpr int kMostResentParts = 8;
constexpr size_t kMostKeptStores = 8;

std::string UpToName(const std::string& url) { return url.substr(0, url.rfind('/') + 1); }

std::string TicketFor(const Upload& upload) {
  const std::string name = upload.url.substr(UpToName(upload.url).size());
  return absl::StrJoin({std::string(kTicketHeading), name, upload.id, upload.stamp}, "\n");
}

// Returns the upload that a ticket stands for. Returns nullopt for any other object, such as a
// ticket that was copied from a disk.
std::optional<Upload> UploadOf(const std::string& ticket, const ObjectStore::Object& object) {
  const std::vector<std::string> lines = absl::StrSplit(object.start, '\n');
  if (lines.size() != 4 || lines[0] != kTicketHeading || lines[1].find('/') != std::string::npos ||
      lines[1] == "." || lines[1] == "..") {
    return std::nullopt;
  }
  return Upload{UpToName(ticket) + lines[1], lines[2], lines[3]};
}

class S3Store final : public ObjectStore {
 public:
  explicit S3Store(Settings settings) : client_(std::make_shared<Client>(std::move(settings))) {}

  Writing WritingOf(int64_t size) const override { return {.part_size = PartSize(size)}; }

  absl::Status Validate(const std::string& path) const override {
    if (!path.starts_with("s3://")) {
      return absl::InvalidArgumentError("a path of an S3 store must start with s3://");
    }
    const std::string bucket = BucketOf(Normalize(path));
    const auto fits = [](char c) {
      return absl::ascii_isalnum(c) || c == '-' || c == '.' || c == '_';
    };
    // The error does not show the URL, since what is wrong with it may be a password.
    if (bucket.empty() || bucket[0] == '.' || bucket != BucketOf(path) ||
        !std::ranges::all_of(bucket, fits)) {
      return absl::InvalidArgumentError(
          "an S3 URL must be s3://bucket/key, with no host and no keys. Set AWS_ENDPOINT_URL and "
          "AWS_PROFILE for those");
    }
    if (!IsUtf8(path)) return absl::InvalidArgumentError(Quoted(path) + " is not UTF-8");
    return absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<WriteFile>> Create(const std::string& path,
                                                    int64_t size) override {
    return MakeUploadFile(client_, Normalize(path), size);
  }

  absl::Status Issue(const std::string& ticket, const std::string& path) override {
    Upload upload;
    const auto begin = [&]() -> absl::Status {
      SK_ASSIGN_OR_RETURN(upload, BeginUpload(*client_, Normalize(path)));
      return absl::OkStatus();
    };
    SK_RETURN_IF_ERROR(AbortUnless(CheckAbove(Normalize(path), begin), upload));
    SK_RETURN_IF_ERROR(AbortUnless(Put(Normalize(ticket), AsBytes(TicketFor(upload))), upload));
    const std::scoped_lock lock(unused_mutex_);
    unused_.insert(upload.id);
    return absl::OkStatus();
  }

  absl::Status Publish(const std::string& ticket, const std::string& path,
                       std::string_view contents, IfExists if_exists) override {
    SK_ASSIGN_OR_RETURN(const Object object, Peek(Normalize(ticket)));
    const std::optional<Upload> upload = UploadOf(Normalize(ticket), object);
    if (!upload || upload->url != Normalize(path)) {
      return absl::NotFoundError(Quoted(ticket) + " is no ticket for " + Quoted(path));
    }
    SK_ASSIGN_OR_RETURN(std::string tag, UploadPart(*client_, *upload, 0, AsBytes(contents)));
    TakeUnused(*upload);
    SK_RETURN_IF_ERROR(Complete(*upload, {std::move(tag)}, if_exists));
    return Conclude(*upload, ticket);
  }

  absl::Status Place(const std::string& from, const std::string& to, IfExists if_exists) override {
    // The upload comes first, so whoever removes `from` and then aborts uploads stops this move.
    SK_ASSIGN_OR_RETURN(const Upload upload, BeginUpload(*client_, Normalize(to)));
    SK_RETURN_IF_ERROR(AbortUnless(Copy(Normalize(from), upload, if_exists, true), upload));
    return Remove(from);
  }

  bool CanShare() const override { return true; }

  absl::Status Share(const std::string& from, const std::string& to) override {
    SK_ASSIGN_OR_RETURN(const Upload upload, BeginUpload(*client_, Normalize(to)));
    return AbortUnless(Copy(Normalize(from), upload, IfExists::kReplace, false), upload);
  }

  absl::Status Remove(const std::string& path) override {
    return DeleteObject(*client_, Normalize(path));
  }

  absl::Status AbortUploads(const std::string& folder, UploadFilter is_abandoned) override {
    const std::string top = Normalize(folder);
    SK_ASSIGN_OR_RETURN(const std::vector<Upload> uploads, ListUploads(*client_, top));
    return InParallel(std::ssize(uploads), RequestsAtOnce(*this), [&](int64_t i) -> absl::Status {
      SK_ASSIGN_OR_RETURN(const bool abandoned,
                          is_abandoned(uploads[i].url.substr(top.size() + 1)));
      return abandoned ? IgnoreAbsence(AbortUpload(*client_, uploads[i])) : absl::OkStatus();
    });
  }

 private:
  absl::StatusOr<Object> Peek(const std::string& path) override {
    return PeekObject(*client_, path);
  }

  absl::Status Read(const std::string& path, const std::string& version, int64_t offset,
                    std::span<std::byte> out) override {
    return ReadObject(*client_, path, version, offset, out);
  }

  absl::StatusOr<std::vector<std::string>> Names(const std::string& folder,
                                                 bool just_one) override {
    return ListNames(*client_, folder, just_one);
  }

  absl::Status Put(const std::string& path, std::span<const std::byte> data) override {
    return PutObject(*client_, path, data);
  }

  absl::Status Revoke(const std::string& path, const Object& object) override {
    const std::optional<Upload> upload = UploadOf(path, object);
    if (!upload) return absl::OkStatus();
    // The abort gets the same answer if a completion came first, whose object may not show yet. So
    // wait for the object, unless this store knows that no completion was tried.
    SK_RETURN_IF_ERROR(IgnoreAbsence(AbortUpload(*client_, *upload)));
    return TakeUnused(*upload) ? absl::OkStatus() : AwaitLanding(*client_, *upload).status();
  }

  bool TakeUnused(const Upload& upload) {
    const std::scoped_lock lock(unused_mutex_);
    return unused_.erase(upload.id) > 0;
  }

  // If the store cannot copy, downloads and uploads the bytes with `may_resend`, and otherwise
  // returns Unimplemented.
  absl::Status Copy(const std::string& from, const Upload& upload, IfExists if_exists,
                    bool may_resend) {
    SK_ASSIGN_OR_RETURN(const Object source, Peek(from));
    std::vector<std::string> tags;
    const auto in_parts = [&](decltype(&CopyPart) copy, int64_t part_size, int threads) {
      tags.resize(std::max<int64_t>(1, CeilDiv(source.size, part_size)));
      return InParallel(std::ssize(tags), threads, [&](int64_t part) -> absl::Status {
        SK_ASSIGN_OR_RETURN(tags[part], copy(*client_, upload, part, from, source, part_size));
        return absl::OkStatus();
      });
    };
    const int64_t least = PartSize(source.size);
    absl::Status copied =
        in_parts(CopyPart, std::max(kLeastCopiedPart, least), RequestsAtOnce(*this));
    // Google's store cannot copy a part, and stores have no common code for saying so.
    if (!copied.ok() && !absl::IsNotFound(copied)) {
      copied = may_resend ? in_parts(ResendPart, least, kMostResentParts)
                          : absl::UnimplementedError(copied.message());
    }
    SK_RETURN_IF_ERROR(copied);
    return Complete(upload, tags, if_exists);
  }

  // Completes an upload. Checks first that the key is free, for the stores that ignore the
  // condition of CompleteUpload.
  absl::Status Complete(const Upload& upload, const std::vector<std::string>& tags,
                        IfExists if_exists) {
    SK_RETURN_IF_ERROR(CheckFree(upload.url, if_exists));
    return CompleteUpload(*client_, upload, tags, if_exists);
  }

  // Checks that a completed upload is the current object, and removes its ticket. The two requests
  // run at once, so that the check takes no time of its own.
  absl::Status Conclude(const Upload& upload, const std::string& ticket) {
    return InParallel(2, 2, [&](int64_t i) -> absl::Status {
      if (i == 0) return CheckCurrent(upload);
      // A spent ticket is harmless, and goes with the checkpoint.
      Remove(ticket).IgnoreError();
      return absl::OkStatus();
    });
  }

  // Returns Aborted unless the upload's object is the one at its key. Of two uploads to one key, S3
  // keeps the one that began last, and reports success for both. The caller of the other must not
  // go on to remove the files of what it has not replaced.
  absl::Status CheckCurrent(const Upload& upload) {
    SK_ASSIGN_OR_RETURN(const bool landed, HasLanded(*client_, upload));
    if (landed) return absl::OkStatus();
    return LostToRival("a later write to " + Quoted(upload.url) + " took precedence");
  }

  absl::Status AbortUnless(absl::Status status, const Upload& upload) {
    if (!status.ok()) AbortUpload(*client_, upload).IgnoreError();
    return status;
  }

  const std::shared_ptr<Client> client_;
  // The ids of the uploads of this store's own tickets, until it tries to complete them.
  std::mutex unused_mutex_;
  std::set<std::string> unused_;
};

}  // namespace
}  // namespace s3

absl::StatusOr<std::shared_ptr<Store>> MakeS3Store(const S3Options& options) {
  SK_ASSIGN_OR_RETURN(const s3::Settings settings, s3::Resolve(options));
  // The stores that were asked for lately, the latest first. They are kept for their connections
  // and credentials, and the list is never destroyed.
  using Kept = std::pair<s3::Settings, std::shared_ptr<Store>>;
  static auto& kept = *new std::list<Kept>();
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (const auto found = std::ranges::find(kept, settings, &Kept::first); found != kept.end()) {
    kept.splice(kept.begin(), kept, found);
  } else {
    kept.emplace_front(settings, std::make_shared<s3::S3Store>(settings));
  }
  if (kept.size() > s3::kMostKeptStores) kept.pop_back();
  return kept.front().second;
}

}  // namespace shardkeep
