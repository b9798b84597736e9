// Macros and functions that pass an absl::Status up to the caller, add context to it, and turn
// exceptions into statuses. Every layer, from planner/ to the command line, uses them.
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

// SK_RETURN_IF_ERROR returns from the enclosing function if a Status is an error.
// SK_ASSIGN_OR_RETURN does so for a StatusOr, and otherwise moves its value to `target`, which may
// be a declaration. SK_ASSIGN_OR_RETURN is several statements, so it needs braces under an `if`.
#define SK_RETURN_IF_ERROR(expression) \
  SK_RETURN_IF_ERROR_VIA(SK_CONCAT(sk_status_, __COUNTER__), expression)
#define SK_ASSIGN_OR_RETURN(target, expression) \
  SK_ASSIGN_OR_RETURN_VIA(SK_CONCAT(sk_result_, __COUNTER__), target, expression)

namespace shardkeep {

// Returns `status` with "context: " before its message. The code and tags are kept, and OK stays
// OK.
absl::Status Within(const std::string& context, const absl::Status& status);

// Returns the error with a tag, by which code can recognise its cause without reading its message.
// Tags are kept by Within, and when one rank's error is sent to the other ranks.
absl::Status Tagged(absl::Status status, const std::string& tag);
bool HasTag(const absl::Status& status, const std::string& tag);
std::vector<std::string> TagsOf(const absl::Status& status);

// Returns a DataLoss error, the code for damaged data, with the message of `status`. OK stays OK.
absl::Status AsDamage(const absl::Status& status);

// Returns OK if `status` is NotFound, and otherwise `status`.
inline absl::Status IgnoreAbsence(const absl::Status& status) {
  return absl::IsNotFound(status) ? absl::OkStatus() : status;
}

// Runs `body` and returns its status. An exception becomes an error: ResourceExhausted for a lack
// of memory or threads, and otherwise Unknown.
absl::Status Guarded(absl::FunctionRef<absl::Status()> body);

// Runs `body` and returns its value or error. An exception becomes an error, as in Guarded.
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
