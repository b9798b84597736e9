// A path together with the store that holds it. The public calls, such as Save and Load, take a
// Location, to which a string converts, and storage/ passes one wherever it names a file or folder.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "shardkeep/storage/store.h"

namespace shardkeep {

class Location {
 public:
  // Makes a location from a path of the file system, perhaps after file://, or from an s3:// URL. A
  // relative path is made absolute here, so a later change of the working folder does not move it.
  // An s3:// URL gets the store that the environment describes at this moment: see s3_store.h. A
  // bad path is reported by Validate.
  Location(std::string path);
  Location(const char* path) : Location(std::string(path == nullptr ? "" : path)) {}
  Location(const std::filesystem::path& path) : Location(path.string()) {}

  Location(std::shared_ptr<Store> store, std::string path);

  // Returns an error for an empty path, a NUL byte, a URL that is not for the location's store, or
  // a store that could not be made.
  absl::Status Validate() const;
  // Internal. Validates the location, and returns the normalized path by which ranks compare it.
  absl::StatusOr<std::string> Spelling() const;
  // Internal. Returns the same place, by a path without symbolic links.
  Location Resolved() const;
  // Internal. Returns the same place, by a path that ends in its name, and not in a slash, "." or
  // "..".
  Location Normalized() const;

  Store& store() const { return *store_; }
  const std::string& path() const { return path_; }

  Location operator/(std::string_view name) const;
  // Returns the location of `path` in the same store.
  Location At(std::string path) const;
  Location Parent() const;
  // Returns the last component of the path, which is empty if the path ends in a slash.
  std::string Name() const;

 private:
  std::shared_ptr<Store> store_;
  std::string path_;
  // The error, if the constructor could not make the store or make the path absolute.
  absl::Status fault_;
};

// Internal. Returns the scheme of a URL, such as "s3" for s3://bucket/key. Empty if `path` is no
// URL.
std::string_view SchemeOf(std::string_view path);

}  // namespace shardkeep
