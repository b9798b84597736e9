// Helpers for passing absl::Status upwards.
#pragma once

#include <string>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"

#define SK_RETURN_IF_ERROR(expression)                            \
  do {                                                            \
    if (absl::Status sk_status = (expression); !sk_status.ok()) { \
      return sk_status;                                           \
    }                                                             \
  } while (false)

#define SK_CONCAT_TOKENS(a, b) a##b
#define SK_CONCAT(a, b) SK_CONCAT_TOKENS(a, b)
// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define SK_ASSIGN_OR_RETURN_VIA(holder, target, expression) \
  auto holder = (expression);                               \
  if (!holder.ok()) return std::move(holder).status();      \
  target = *std::move(holder)
// NOLINTEND(bugprone-macro-parentheses)
#define SK_ASSIGN_OR_RETURN(target, expression) \
  SK_ASSIGN_OR_RETURN_VIA(SK_CONCAT(sk_result_, __COUNTER__), target, expression)

namespace shardkeep {

// The same error, with "context: " before its message. OK stays OK.
absl::Status Within(const std::string& context, const absl::Status& status);

// The same message under the code for damaged data. OK stays OK.
absl::Status AsDamage(const absl::Status& status);

// Runs `body`, turning an exception into an error.
absl::Status Guarded(absl::FunctionRef<absl::Status()> body);

}  // namespace shardkeep
