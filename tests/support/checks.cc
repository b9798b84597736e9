#include "support/checks.h"

#include <ftw.h>

#include <algorithm>
#include <cstdio>
#include <fstream>
#include <iterator>

#include "shardkeep/base/random_id.h"

namespace shardkeep::testing {

namespace fs = std::filesystem;

void RequireOk(const absl::Status& status) {
  INFO(status.ToString());
  REQUIRE(status.ok());
}

void CheckError(const absl::Status& status, Code code, std::initializer_list<std::string> words) {
  INFO(status.ToString());
  CHECK(absl::StatusCodeToString(status.code()) == absl::StatusCodeToString(code));
  for (const std::string& word : words) {
    CAPTURE(word);
    CHECK(std::string(status.message()).find(word) != std::string::npos);
  }
}

TempFolder::TempFolder(const fs::path& parent)
    : path_(parent / ("shardkeep-" + IdText(RandomId()))) {
  fs::create_directory(path_);
}

TempFolder::~TempFolder() {
  // pip's LibTorch 2.11 exports a std::filesystem::remove_all of its own, which crashes.
  const auto remove = [](const char* path, const struct stat*, int, FTW*) {
    return ::remove(path);
  };
  ::nftw(path_.c_str(), remove, 16, FTW_DEPTH | FTW_PHYS);
}

std::string FileContents(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  REQUIRE(file.is_open());
  return {std::istreambuf_iterator(file), {}};
}

void WriteContents(const std::string& path, const std::string& contents) {
  fs::create_directories(fs::path(path).parent_path());
  std::ofstream file(path, std::ios::binary);
  REQUIRE((file << contents).flush().good());
}

std::vector<std::string> FilesIn(const std::string& folder) {
  std::vector<std::string> paths;
  if (!fs::exists(folder)) return paths;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder))
    paths.push_back(entry.path());
  std::ranges::sort(paths);
  return paths;
}

}  // namespace shardkeep::testing
