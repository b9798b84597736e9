// Where a store sends its requests, and as whom: the options, the AWS_* variables and the profile.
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

struct Settings {
  // "https://host:port". Empty for Amazon's.
  std::string endpoint;
  std::string region;
  // Whether a bucket is a part of the host's name, where it can be.
  bool bucket_in_host = false;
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
  // 0 for no limit.
  int64_t most_attempts = 0;

  auto operator<=>(const Settings&) const = default;
};

absl::StatusOr<Settings> Resolve(const S3Options& options);

// Whether it can be a part of a host's name.
bool IsRegion(const std::string& name);

}  // namespace shardkeep::s3
