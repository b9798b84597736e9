// Works out where an S3 store sends its requests, and as whom, from S3Options, the AWS_* variables
// and the profile. MakeS3Store calls Resolve, and Client and Transport use the result.
#pragma once

#include <chrono>
#include <compare>
#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "shardkeep/storage/s3_store.h"

namespace shardkeep::s3 {

// Where credentials come from. If that source fails, no other takes its place.
enum class Identity : uint8_t {
  kAnonymous,
  kKeys,
  kProfile,
  kWebIdentity,
  // The role of the container, or else of the machine.
  kMachine,
};

// The complete settings of a store. Stores with equal settings are shared.
struct Settings {
  // The service's address, as "https://host:port". Empty for Amazon's.
  std::string endpoint;
  std::string region;
  // Whether the bucket's name goes into the host's name, where it can, and not into the path.
  bool bucket_in_host = false;
  // The path of a file of trusted certificates. Empty for the system's.
  std::string ca_bundle;

  Identity identity = Identity::kMachine;
  std::string access_key;
  std::string secret_key;
  std::string session_token;
  std::string profile;
  std::string config_file;
  std::string credentials_file;

  std::chrono::milliseconds idle_timeout{};
  std::chrono::milliseconds retry_timeout{};
  // The most attempts at one request, or 0 for no limit.
  int64_t most_attempts = 0;

  auto operator<=>(const Settings&) const = default;
};

// Returns `options` completed from the variables and the profile, or InvalidArgument if the result
// is unusable.
absl::StatusOr<Settings> Resolve(const S3Options& options);

// Returns whether `name` is acceptable as a region, which becomes a part of a host's name.
bool IsRegion(const std::string& name);

}  // namespace shardkeep::s3
