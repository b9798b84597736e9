#include "shardkeep/storage/location.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/planner/status.h"
#include "shardkeep/planner/text.h"
#include "shardkeep/storage/posix_store.h"

namespace shardkeep {
namespace {

bool IsUrl(std::string_view path) {
  const size_t end = path.find("://");
  return end != std::string_view::npos && end > 0 &&
         std::ranges::all_of(path.substr(0, end),
                             [](char c) { return absl::ascii_isalnum(c) || c == '+' || c == '-'; });
}

}  // namespace

Location::Location(std::string path) : Location(MakePosixStore(), std::move(path)) {}

Location::Location(std::shared_ptr<Store> store, std::string path)
    : store_(std::move(store)), path_(std::move(path)) {}

absl::Status Location::Validate() const {
  if (store_ == nullptr) return absl::InvalidArgumentError("the location has no store");
  if (path_.empty()) return absl::InvalidArgumentError("the path is empty");
  if (path_.find('\0') != std::string::npos) {
    return absl::InvalidArgumentError(absl::StrCat("the path ", Quoted(path_), " has a NUL byte"));
  }
  if (IsUrl(path_)) {
    return absl::UnimplementedError(
        absl::StrCat(Quoted(path_), " is a URL; only paths of a file system are supported"));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> Location::Spelling() const {
  SK_RETURN_IF_ERROR(Validate());
  return store_->Normalize(path_);
}

Location Location::operator/(std::string_view name) const {
  if (path_ == ".") return {store_, std::string(name)};
  std::string path = path_;
  if (!path.ends_with('/')) path += '/';
  path += name;
  return {store_, std::move(path)};
}

Location Location::Parent() const {
  const std::string parent = std::filesystem::path(path_).parent_path();
  return {store_, parent.empty() ? "." : parent};
}

std::string Location::Name() const { return std::filesystem::path(path_).filename(); }

}  // namespace shardkeep
