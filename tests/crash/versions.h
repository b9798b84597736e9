// The numbered states that the tests in tests/crash save. Their elements show which version a
// checkpoint holds, and whether it is whole.
#pragma once

#include "shardkeep/base/status.h"
#include "support/job.h"

namespace shardkeep::testing {

// The length of "w", chosen so that each rank writes several sectors.
inline constexpr int64_t kElements = 600;

// Returns a rank's part of a version. In version n, "w" holds 1000 n, 1000 n + 1, ... and "v" holds
// the first three of those numbers. Saved versions start at 1.
inline State Version(int64_t version, int rank, int ranks) {
  const double base = 1000 * static_cast<double>(version);
  return Map{{"w", Counting(Rows({kElements}, ranks), rank, base)},
             {"v", Counting(Rows({3}, ranks), rank, base)}};
}

// Returns a tensor that no version changes, and that is large enough for checkpoints to share.
inline State Frozen() { return Counting(Rows({17'000}, 1), 0).array(); }

inline bool Holds(State& state, int64_t version, int rank, int ranks) {
  State wanted = Version(version, rank, ranks);
  return NumbersOf(state["w"]) == NumbersOf(wanted["w"]) &&
         NumbersOf(state["v"]) == NumbersOf(wanted["v"]);
}

inline const RunOptions& Quietly() {
  static const RunOptions run{.threads = 1, .on_warning = [](const std::string&) {}};
  return run;
}

// Returns the version of the checkpoint at `location`, or an error if the checkpoint cannot be
// read, lacks a tensor or mixes versions.
inline absl::StatusOr<int64_t> VersionAt(const Location& location) {
  SK_ASSIGN_OR_RETURN(State state, Read(location, {.run = Quietly()}));
  if (state.Find({"w"}) == nullptr || state.Find({"v"}) == nullptr) {
    return absl::InternalError("it loads with a tensor missing");
  }
  const auto version = static_cast<int64_t>(NumbersOf(state["w"]).at(0) / 1000);
  const bool has_thawed =
      state.Find({"frozen"}) != nullptr && NumbersOf(state["frozen"]) != NumbersOf(Frozen());
  if (Holds(state, version, 0, 1) && !has_thawed) return version;
  return absl::InternalError("it loads as a mixture");
}

}  // namespace shardkeep::testing
