// Defines Location of storage/location.h, whose constructor picks the store for a path.
#include "shardkeep/storage/location.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/storage/posix_store.h"
#include "shardkeep/storage/s3_store.h"

namespace shardkeep {

std::string_view SchemeOf(std::string_view path) {
  const std::string_view scheme = path.substr(0, path.find("://"));
  const auto fits = [](char c) {
    return absl::ascii_isalnum(c) || std::string_view("+-_:").find(c) != std::string_view::npos;
  };
  return scheme.size() < path.size() && std::ranges::all_of(scheme, fits) ? scheme : "";
}

Location::Location(std::string path) : Location(MakePosixStore(), std::move(path)) {
  const std::string scheme(SchemeOf(path_));
  if (scheme == "file") {
    path_.erase(0, std::string_view("file://").size());
  } else if (scheme == "s3") {
    absl::StatusOr<std::shared_ptr<Store>> store = MakeS3Store();
    fault_ = store.status();
    if (store.ok()) store_ = *std::move(store);
    return;
  }
  // An invalid path is not made absolute, so that the error shows it as it was given.
  if (path_.starts_with('/') || !Validate().ok()) return;
  std::error_code error;
  std::filesystem::path absolute = std::filesystem::current_path(error);
  if (error) {
    fault_ = absl::InvalidArgumentError(absl::StrCat(
        Quoted(path_), " is relative, and the working folder is unknown: ", error.message()));
    return;
  }
  for (const std::filesystem::path& step : std::filesystem::path(path_)) {
    if (step != ".") absolute /= step;
  }
  path_ = absolute;
}

Location::Location(std::shared_ptr<Store> store, std::string path)
    : store_(std::move(store)), path_(std::move(path)) {}

absl::Status Location::Validate() const {
  SK_RETURN_IF_ERROR(fault_);
  if (store_ == nullptr) return absl::InvalidArgumentError("the location has no store");
  if (path_.empty()) return absl::InvalidArgumentError("the path is empty");
  if (path_.find('\0') != std::string::npos) {
    return absl::InvalidArgumentError(absl::StrCat("the path ", Quoted(path_), " has a NUL byte"));
  }
  return store_->Validate(path_);
}

absl::StatusOr<std::string> Location::Spelling() const {
  SK_RETURN_IF_ERROR(Validate());
  return store_->Normalize(path_);
}

Location Location::Resolved() const { return Validate().ok() ? At(store_->Resolve(path_)) : *this; }

Location Location::Normalized() const {
  std::string path = path_;
  while (path.size() > 1 && path.ends_with('/')) path.pop_back();
  const Location trimmed = At(std::move(path));
  const bool ends_in_dots = trimmed.Name() == "." || trimmed.Name() == "..";
  return ends_in_dots ? At(store_->Normalize(trimmed.path())) : trimmed;
}

Location Location::At(std::string path) const {
  Location other(store_, std::move(path));
  other.fault_ = fault_;
  return other;
}

Location Location::operator/(std::string_view name) const {
  if (path_ == ".") return At(std::string(name));
  std::string path = path_;
  if (!path.ends_with('/')) path += '/';
  path += name;
  return At(std::move(path));
}

Location Location::Parent() const {
  const std::string parent = std::filesystem::path(path_).parent_path();
  return At(parent.empty() ? "." : parent);
}

std::string Location::Name() const { return std::filesystem::path(path_).filename(); }

}  // namespace shardkeep
