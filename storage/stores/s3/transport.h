// Sending one request through aws-c-s3, which signs it and keeps the connections.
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
  // As Amazon's reference names it.
  std::string operation;
  std::string method;
  // "s3://bucket/key", or just the bucket.
  std::string url;
  Fields query;
  Fields headers;
  std::span<const std::byte> body;
  // Where the body of a successful answer goes, as far as it fits. If it is empty, into the answer.
  std::span<std::byte> into;
};

// Why no usable answer came.
enum class Fault : uint8_t {
  kNone,
  // No connection was made.
  kUnreachable,
  // A connection was closed, or stalled.
  kCutOff,
  // It may well work the next time.
  kPassing,
  kNoCredentials,
  // The store refuses the session token, and its source may have a newer one.
  kStaleToken,
  kLasting,
};

struct Answer {
  Fault fault = Fault::kNone;
  std::string cause;

  int status = 0;
  // Their names are in lower case.
  Fields headers;
  std::string body;
  size_t body_size = 0;
};

absl::Status NoCredentials(const Settings& settings, const std::string& cause);

// Thread-safe. It does not survive a fork.
class Transport {
 public:
  static absl::StatusOr<std::unique_ptr<Transport>> Make(const Settings& settings);
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  ~Transport();

  // Waits for the answer. `origin` is "https://host:port", and `target` the encoded path and query.
  // After a passing fault the runtime sends it once more, so that any request may arrive twice.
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
