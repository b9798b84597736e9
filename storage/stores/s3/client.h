// Gets an answer out of S3: addresses the bucket, retries, and turns failures into statuses. The S3
// store owns a Client, and the functions of requests.h send through it.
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

// Return the bucket and the key of "s3://bucket/key". The key is empty for a bare bucket.
std::string BucketOf(const std::string& url);
std::string KeyOf(const std::string& url);

// Thread-safe. Errors name the URL, and hold no secret. These codes have fixed meanings:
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

  // Examines a successful answer. An error from it counts as a transient failure, and is retried.
  using Check = std::function<absl::Status(Answer&)>;
  // Sends `request` and returns its successful answer. Retries transient failures within the
  // settings' limits of time and attempts.
  absl::StatusOr<Answer> Call(Request request, const Check& check = nullptr);
  // Like Call, for an answer that must be an XML document whose root element is `root`.
  absl::StatusOr<Xml> CallForXml(const Request& request, const std::string& root);

  // Returns whether an answer so far has shown the server to be MinIO.
  bool is_minio() const { return is_minio_; }

 private:
  // How the latest request fared, which decides for how long the next one is retried.
  enum class Health : uint8_t { kUntried, kWorking, kFailing };
  struct Outcome {
    absl::Status status;
    Fault fault = Fault::kNone;
  };

  absl::StatusOr<Transport*> Connect();
  std::string RegionOf(const std::string& bucket);
  // Returns where `request` is sent: the origin ("https://host:port"), and the encoded path and
  // query.
  std::pair<std::string, std::string> Address(const Request& request,
                                              const std::string& region) const;
  // Returns whether `answer` places the bucket in another region than `region`, and remembers that
  // region if so.
  bool FollowRedirect(const std::string& bucket, const std::string& region, Answer& answer);
  // Returns whether the bucket has ever asked for Content-MD5, as one with Object Lock does.
  // `asks_now` records that it has.
  bool WantsMd5(const std::string& bucket, bool asks_now);
  // Turns an answer into a status, and a Fault that says whether to retry.
  Outcome Judge(const Request& request, const std::string& origin, Answer& answer,
                const Check& check) const;

  const Settings settings_;
  std::atomic<Health> health_ = Health::kUntried;
  std::atomic<bool> is_minio_ = false;
  std::mutex mutex_;
  std::unique_ptr<Transport> transport_;
  // The process that made transport_. After a fork, the child makes its own.
  pid_t owner_ = 0;
  // The region of each bucket, by its name.
  Fields regions_;
  std::set<std::string> want_md5_;
};

}  // namespace shardkeep::s3
