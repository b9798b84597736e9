// How the ranks' states compare with a checkpoint, and whether the load may go on. The matcher
// fills a MatchReport on each rank, and Loader merges the reports on rank 0 and enforces the
// policies.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "shardkeep/dcp/load/match/saved_keys.h"
#include "shardkeep/dcp/options.h"

namespace shardkeep {

// The tag of the error of a load in which no key matches.
inline constexpr char kNoMatchTag[] = "shardkeep/no_match";

// An entry's "mark" is a byte of the four bits below, which say what a rank does with the entry.
// The marks of all ranks are combined by bitwise OR.
//
// The state has a place for the entry, whether or not the entry fits there.
inline constexpr char kUsed = 1;
// The entry lies inside a stateful object or beside wanted tensors. If no rank uses it, it is an
// "intruder", to which LoadOptions::on_unexpected applies.
inline constexpr char kIntrudes = 2;
// The entry is used and fits, so it is really loaded. Not set for a plain value that a stateful
// object is handed without having asked for it.
inline constexpr char kTaken = 4;
// A stateful object takes the entry if no rank uses it. See spare_keys.h.
inline constexpr char kSpare = 8;

// ORs `more` into `bytes`, which is first lengthened with zeros if it is the shorter.
void AddBits(const std::string& more, std::string& bytes);

// What one rank found in matching its state or, after Merge, what several ranks found.
struct MatchReport {
  // The mark of each entry of the catalog.
  std::string marks;
  // A byte for each key rule, which is nonzero if the rule has matched. See KeyRules::used.
  std::string used_rules;
  LoadReport report;
  // The keys in `report.unexpected` to which LoadOptions::on_unexpected applies.
  std::vector<std::string> intruders;

  std::string Encode() const;
  // Adds another rank's report, as Encode returned it, and leaves out repeats.
  absl::Status Merge(std::string_view encoded);
  // Merges several results of Encode into one.
  static absl::StatusOr<std::string> Join(const std::vector<std::string>& reports);

  // Lists as unexpected the entries that `entry_marks` shows to be unused, apart from those that
  // `keys` hides. `base` is the path of the PerRank that holds the keys, or null.
  void AddUnexpected(const SavedKeys& keys, const std::string& entry_marks, const Path* base);

  // Returns FailedPrecondition, with every reason, if the policies of `options` forbid the load.
  // `takes_any` says whether the job loads anything at all. If it does not, a missing or mismatched
  // key is an error whatever the policies say.
  absl::Status Enforce(const LoadOptions& options, bool takes_any,
                       const FormatQuirks& quirks) const;
};

// Returns the policies for missing, unexpected and mismatched keys, in that order. `options.strict`
// decides each policy that is not set.
std::vector<Policy> PoliciesOf(const LoadOptions& options);

}  // namespace shardkeep
