#include "shardkeep/base/status.h"

#include <exception>
#include <new>
#include <system_error>

#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"

namespace shardkeep {

absl::Status Within(const std::string& context, const absl::Status& status) {
  if (status.ok()) return status;
  absl::Status longer(status.code(), absl::StrCat(context, ": ", status.message()));
  for (const std::string& tag : TagsOf(status)) longer = Tagged(std::move(longer), tag);
  return longer;
}

absl::Status Tagged(absl::Status status, const std::string& tag) {
  status.SetPayload(tag, absl::Cord());
  return status;
}

bool HasTag(const absl::Status& status, const std::string& tag) {
  return status.GetPayload(tag).has_value();
}

std::vector<std::string> TagsOf(const absl::Status& status) {
  std::vector<std::string> tags;
  status.ForEachPayload([&](auto tag, const absl::Cord& /*empty*/) { tags.emplace_back(tag); });
  return tags;
}

absl::Status AsDamage(const absl::Status& status) {
  return status.ok() ? status : absl::DataLossError(status.message());
}

absl::Status Guarded(absl::FunctionRef<absl::Status()> body) {
  try {
    return body();
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("out of memory");
  } catch (const std::system_error& error) {
    if (error.code() != std::errc::resource_unavailable_try_again) {
      return absl::UnknownError(error.what());
    }
    return absl::ResourceExhaustedError(
        "cannot start a thread. Raise the limit on processes and threads (`ulimit -u`, or the "
        "container's limit on pids), or run fewer, such as data-loader workers");
  } catch (const std::exception& error) {
    return absl::UnknownError(error.what());
  } catch (...) {
    return absl::UnknownError("an exception of unknown type was thrown");
  }
}

}  // namespace shardkeep
