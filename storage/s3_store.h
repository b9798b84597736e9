// Amazon S3, and the stores that speak its protocol. docs/object-stores.md has the guarantees.
#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "shardkeep/storage/store.h"

namespace shardkeep {

// What is left empty comes from the AWS_* variables and the profile, as it does for the AWS tools.
struct S3Options {
  // Such as "http://minio:9000". With none, it is Amazon's.
  std::string endpoint;
  std::string region;
  // If it is given, its credentials and settings win over those in the variables.
  std::string profile;
  std::string access_key;
  std::string secret_key;
  std::string session_token;
  // Sign nothing, for a public bucket.
  bool anonymous = false;

  // A request that moves no bytes for this long is made again.
  std::chrono::milliseconds idle_timeout = std::chrono::seconds(30);
  // How long a failing request is made again. If the endpoint has never answered, or the last
  // request ran out of time, then for two seconds at most.
  std::chrono::milliseconds retry_timeout = std::chrono::minutes(2);
};

// Its paths are URLs, s3://bucket/key. Nothing is sent until it is used. Stores with the same
// settings share their connections. Unimplemented in a build without the AWS runtime.
absl::StatusOr<std::shared_ptr<Store>> MakeS3Store(const S3Options& options = {});

}  // namespace shardkeep
