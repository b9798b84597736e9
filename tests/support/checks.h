// Assertions on absl::Status, and a folder that cleans up after itself.
#pragma once

#include <catch2/catch_test_macros.hpp>
#include <filesystem>
#include <initializer_list>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace shardkeep::testing {

using Code = absl::StatusCode;

void RequireOk(const absl::Status& status);

template <typename T>
T Ok(absl::StatusOr<T> result) {
  RequireOk(result.status());
  return *std::move(result);
}

// The error has this code, and its message has all of these words.
void CheckError(const absl::Status& status, Code code,
                std::initializer_list<std::string> words = {});

class TempFolder {
 public:
  TempFolder();
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;
  ~TempFolder();

  std::string operator/(const std::string& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

std::string FileContents(const std::string& path);
void WriteContents(const std::string& path, const std::string& contents);
// The paths in a folder, sorted; none if there is no such folder.
std::vector<std::string> FilesIn(const std::string& folder);

}  // namespace shardkeep::testing
