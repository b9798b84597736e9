// Helpers for passing absl::Status upwards.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"

#define SK_CONCAT_TOKENS(a, b) a##b
#define SK_CONCAT(a, b) SK_CONCAT_TOKENS(a, b)

// NOLINTBEGIN(bugprone-macro-parentheses): `holder` and `target` are declared.
#define SK_RETURN_IF_ERROR_VIA(holder, expression)                       \
  do {                                                                   \
    if (absl::Status holder = (expression); !holder.ok()) return holder; \
  } while (false)
#define SK_ASSIGN_OR_RETURN_VIA(holder, target, expression) \
  auto holder = (expression);                               \
  if (!holder.ok()) return std::move(holder).status();      \
  target = *std::move(holder)
// NOLINTEND(bugprone-macro-parentheses)

#define SK_RETURN_IF_ERROR(expression) \
  SK_RETURN_IF_ERROR_VIA(SK_CONCAT(sk_status_, __COUNTER__), expression)
#define SK_ASSIGN_OR_RETURN(target, expression) \
  SK_ASSIGN_OR_RETURN_VIA(SK_CONCAT(sk_result_, __COUNTER__), target, expression)

namespace shardkeep {

// The same error, with "context: " before its message. OK stays OK.
absl::Status Within(const std::string& context, const absl::Status& status);

// Returns the error with a tag, by which code can recognise its cause without reading its message.
// Tags survive Within, and the way from one rank to the others.
absl::Status Tagged(absl::Status status, const std::string& tag);
bool HasTag(const absl::Status& status, const std::string& tag);
std::vector<std::string> TagsOf(const absl::Status& status);

// The same message under the code for damaged data. OK stays OK.
absl::Status AsDamage(const absl::Status& status);

// OK in place of NotFound.
inline absl::Status IgnoreAbsence(const absl::Status& status) {
  return absl::IsNotFound(status) ? absl::OkStatus() : status;
}

// Runs `body`, turning an exception into an error.
absl::Status Guarded(absl::FunctionRef<absl::Status()> body);

template <typename T>
absl::StatusOr<T> GuardedOr(absl::FunctionRef<absl::StatusOr<T>()> body) {
  absl::StatusOr<T> result;
  SK_RETURN_IF_ERROR(Guarded([&] {
    result = body();
    return absl::OkStatus();
  }));
  return result;
}

}  // namespace shardkeep
