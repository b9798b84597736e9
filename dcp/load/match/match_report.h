// How the ranks' states compare with a checkpoint, and whether the load may go on.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/load/match/saved_keys.h"
#include "shardkeep/dcp/options.h"

namespace shardkeep {

// What a rank does with a saved entry. The bits of all ranks are combined.
inline constexpr char kUsed = 1;
// It lies inside a stateful object or beside wanted tensors, where it may not go unused.
inline constexpr char kIntrudes = 2;
// It is used, and fits what it is wanted as.
inline constexpr char kTaken = 4;
// An object takes it if no rank uses it.
inline constexpr char kSpare = 8;

// Sets in `bytes` the bits of `more`.
void AddBits(const std::string& more, std::string& bytes);

struct MatchReport {
  // A byte of those bits for each entry of the checkpoint.
  std::string marks;
  // As in KeyRules.
  std::string used_rules;
  LoadReport report;
  // The unexpected keys that are marked with kIntrudes.
  std::vector<std::string> intruders;

  std::string Encode() const;
  // Adds another rank's findings, leaving out repeats.
  absl::Status Merge(std::string_view encoded);

  // Adds the entries that `entry_marks` shows to be unused. `base` is where the keys lie, or null.
  void AddUnexpected(const SavedKeys& keys, const std::string& entry_marks, const Path* base);

  // FailedPrecondition, with every reason, if the policies forbid the load. Whatever they say, a
  // load that wants something must take something.
  absl::Status Enforce(const LoadOptions& options, bool takes_any,
                       const FormatQuirks& quirks) const;
};

// The policies for missing, unexpected and mismatched keys, with `strict` filled in.
std::vector<Policy> PoliciesOf(const LoadOptions& options);

}  // namespace shardkeep
