// Getting an answer out of S3: addressing a bucket, trying again, and saying what went wrong.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "shardkeep/storage/stores/s3/transport.h"
#include "shardkeep/storage/stores/s3/xml.h"

namespace shardkeep::s3 {

// The two parts of "s3://bucket/key".
std::string BucketOf(const std::string& url);
std::string KeyOf(const std::string& url);

// Thread-safe. Errors name the URL, and hold no secret.
//
//   NotFound             the key or the upload is absent, and never the bucket
//   FailedPrecondition   a condition in the headers does not hold, or lost a race
//   OutOfRange           the range of bytes is not in the object
//   Unimplemented        the store lacks the operation, or one of the headers
class Client {
 public:
  explicit Client(Settings settings) : settings_(std::move(settings)) {}
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;
  ~Client();

  // If `check` finds fault with a successful answer, that counts as a passing failure.
  using Check = std::function<absl::Status(Answer&)>;
  absl::StatusOr<Answer> Call(Request request, const Check& check = nullptr);
  // For an answer that must be a document with this root.
  absl::StatusOr<Xml> CallForXml(const Request& request, const std::string& root);

  bool is_minio() const { return is_minio_; }

 private:
  enum class Health : uint8_t { kUntried, kWorking, kFailing };
  struct Outcome {
    absl::Status status;
    Fault fault = Fault::kNone;
  };

  absl::StatusOr<Transport*> Connect();
  std::string RegionOf(const std::string& bucket);
  // Where it is sent: an origin, and a target there.
  std::pair<std::string, std::string> Address(const Request& request,
                                              const std::string& region) const;
  // Whether the answer tells of another region for the bucket than the one that was tried.
  bool FollowRedirect(const std::string& bucket, const std::string& region, Answer& answer);
  // Whether the bucket has ever asked for Content-MD5, as one with Object Lock does.
  bool WantsMd5(const std::string& bucket, bool asks_now);
  Outcome Judge(const Request& request, const std::string& origin, Answer& answer,
                const Check& check) const;

  const Settings settings_;
  std::atomic<Health> health_ = Health::kUntried;
  std::atomic<bool> is_minio_ = false;
  std::mutex mutex_;
  std::unique_ptr<Transport> transport_;
  // The process whose threads the transport has.
  pid_t owner_ = 0;
  Fields regions_;
  std::set<std::string> want_md5_;
};

}  // namespace shardkeep::s3
