// A path in a store.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "shardkeep/storage/store.h"

namespace shardkeep {

class Location {
 public:
  // A path of the file system, perhaps after file://. A relative path is made absolute here, so a
  // later change of the working folder does not move it. Or an s3:// URL, in the store that the
  // environment now describes: see s3_store.h.
  Location(std::string path);
  Location(const char* path) : Location(std::string(path == nullptr ? "" : path)) {}
  Location(const std::filesystem::path& path) : Location(path.string()) {}

  Location(std::shared_ptr<Store> store, std::string path);

  // Refuses an empty path, a NUL byte, and a URL that is not for its store.
  absl::Status Validate() const;
  // Internal. Validates it, and gives the one spelling by which ranks compare it.
  absl::StatusOr<std::string> Spelling() const;
  // Internal. The same place, by a path without symbolic links.
  Location Resolved() const;
  // Internal. The same place, by a path that ends in its name: without a final slash or dots.
  Location Normalized() const;

  Store& store() const { return *store_; }
  const std::string& path() const { return path_; }

  Location operator/(std::string_view name) const;
  // Another path of the same store.
  Location At(std::string path) const;
  Location Parent() const;
  // The last component of the path.
  std::string Name() const;

 private:
  std::shared_ptr<Store> store_;
  std::string path_;
  // Why the path has no store.
  absl::Status fault_;
};

// Internal. "s3" for s3://bucket/key. Empty if it is no URL.
std::string_view SchemeOf(std::string_view path);

}  // namespace shardkeep
