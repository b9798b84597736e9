// Sends one request through aws-c-s3, which signs it and keeps the connections. Client is the only
// caller, and adds the addressing and the retries.
#pragma once

#include <chrono>
#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "shardkeep/storage/stores/s3/settings.h"

struct aws_credentials_provider;
struct aws_s3_client;

namespace shardkeep::s3 {

using Fields = std::map<std::string, std::string>;

struct Request {
  // The operation's name in Amazon's API reference, such as "GetObject".
  std::string operation;
  std::string method;
  // The URL that the request is about: "s3://bucket/key", or just the bucket.
  std::string url;
  Fields query;
  Fields headers;
  std::span<const std::byte> body;
  // The memory for the body of a successful answer, which is filled as far as it fits. If the span
  // is empty, the body goes into Answer::body.
  std::span<std::byte> into;
};

// Why no usable answer came.
enum class Fault : uint8_t {
  kNone,
  // No connection was made.
  kUnreachable,
  // A connection was closed, or stalled.
  kCutOff,
  // A transient failure: the request may well work the next time.
  kTransient,
  kNoCredentials,
  // The store refuses the session token, and its source may have a newer one.
  kStaleToken,
  // A failure that no retry can mend.
  kPermanent,
};

struct Answer {
  Fault fault = Fault::kNone;
  // The fault in words, unless it is kNone.
  std::string cause;

  // The HTTP status.
  int status = 0;
  // The answer's headers, with their names in lower case.
  Fields headers;
  std::string body;
  // The number of bytes of the body that arrived, whether in `body` or for Request::into.
  size_t body_size = 0;
};

// Returns the PermissionDenied error for missing credentials, with advice that suits their source.
absl::Status NoCredentials(const Settings& settings, const std::string& cause);

// The connections and credentials of one store. Thread-safe. A forked process cannot use its
// parent's Transport.
class Transport {
 public:
  static absl::StatusOr<std::unique_ptr<Transport>> Make(const Settings& settings);
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  ~Transport();

  // Sends `request`, and waits for the answer. `origin` is "https://host:port", and `target` the
  // encoded path and query. After a transient fault the runtime sends the request once more, so any
  // request may arrive twice.
  Answer Send(const Request& request, const std::string& origin, const std::string& target,
              const std::string& region) const;

  // Makes later requests ask the source for credentials again, and not the cache.
  void ForgetCredentials(const Settings& settings);

 private:
  Transport() = default;

  std::shared_ptr<aws_credentials_provider> Credentials() const;

  mutable std::mutex mutex_;
  std::chrono::steady_clock::time_point next_renewal_;
  std::shared_ptr<aws_credentials_provider> credentials_;
  aws_s3_client* client_ = nullptr;
};

}  // namespace shardkeep::s3
