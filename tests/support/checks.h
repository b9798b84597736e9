// Assertions on absl::Status, a temporary folder, and helpers that read and write whole files.
// Every C++ test uses them, directly or through support/job.h. The assertions are Catch2's, so call
// them on the test's own thread only.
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

// Returns the value of `result`, or fails the test if `result` is an error.
template <typename T>
T Ok(absl::StatusOr<T> result) {
  RequireOk(result.status());
  return *std::move(result);
}

// Checks that `status` has the code `code`, and that its message contains all of `words`.
void CheckError(const absl::Status& status, Code code,
                std::initializer_list<std::string> words = {});

// A unique, empty folder that is removed, with all that is in it, when the object is destroyed.
class TempFolder {
 public:
  explicit TempFolder(const std::filesystem::path& parent);
  TempFolder() : TempFolder(std::filesystem::temp_directory_path()) {}
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;
  ~TempFolder();

  std::string operator/(const std::string& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

std::string FileContents(const std::string& path);
void WriteContents(const std::string& path, const std::string& contents);
// Returns the paths in a folder, sorted, or an empty list if there is no such folder.
std::vector<std::string> FilesIn(const std::string& folder);

}  // namespace shardkeep::testing
