// The store for Amazon S3, and for the services that speak its protocol. Location makes one with
// default options for an s3:// URL; a program calls MakeS3Store to choose others.
// docs/object-stores.md has the guarantees.
#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "shardkeep/storage/store.h"

namespace shardkeep {

// A field that is left empty is taken from the AWS_* variables and the profile, as in the AWS
// tools.
struct S3Options {
  // The address of the service, such as "http://minio:9000". If none is set anywhere, Amazon's is
  // used.
  std::string endpoint;
  std::string region;
  // The name of an AWS profile. If one is given here, its credentials and settings win over those
  // in the variables.
  std::string profile;
  std::string access_key;
  std::string secret_key;
  std::string session_token;
  // Whether to send requests unsigned, for a public bucket.
  bool anonymous = false;

  // How long a request may move no bytes before it is made again.
  std::chrono::milliseconds idle_timeout = std::chrono::seconds(30);
  // For how long a failing request is retried. The limit is two seconds at most if the endpoint has
  // never answered, or if the last request ran out of time.
  std::chrono::milliseconds retry_timeout = std::chrono::minutes(2);
};

// Returns a store whose paths are URLs, s3://bucket/key. Nothing is sent until the store is used.
// Stores with the same settings share their connections. Returns Unimplemented in a build without
// the AWS runtime.
absl::StatusOr<std::shared_ptr<Store>> MakeS3Store(const S3Options& options = {});

}  // namespace shardkeep
