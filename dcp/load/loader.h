// The steps that a load, a scatter and a reshard have in common. Only the filling differs.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "shardkeep/dcp/comm/operation.h"
#include "shardkeep/dcp/exchange/supply.h"
#include "shardkeep/dcp/load/match/matcher.h"

namespace shardkeep {

// Every function is collective.
class Loader {
 public:
  // `supply` has the origin's data if that is remote. Sets `modified` before anything changes.
  Loader(Operation& operation, const LoadSource& source, Supply& supply, const Backend& backend,
         const LoadOptions& options, bool& modified);
  Loader(const Loader&) = delete;
  Loader& operator=(const Loader&) = delete;
  ~Loader();

  // Changes nothing. `state` is null if this rank wants nothing. Errors call the origin by `name`.
  absl::StatusOr<LoadReport> Plan(State* state, const std::string& name);

  std::vector<ReadRequest>& requests() { return context_->plan.requests; }
  // This rank's tensors that the load leaves as they are, wholly or in part, as an error names
  // them.
  const std::set<std::string>& unfilled() const { return context_->unfilled; }
  // On rank 0: the size of the tensors that any rank wants a part of.
  int64_t distinct_bytes() const { return distinct_bytes_; }

  // What Plan has read from storage, without the supply.
  int64_t early_bytes() const { return early_bytes_; }

  // One of these fills the requests.
  absl::Status Read(const ReadPlan& reads);
  absl::Status Receive();

  // Assigns plain values, restores objects, and gives the warnings. Completes `report`, whose
  // record matters on rank 0 only.
  absl::Status Finish(LoadReport& report);

 private:
  absl::Status Settle(SavedSubtree& subtree, const Unsettled& rest);
  // Whether what planning needs to read comes through the supply.
  bool ReadsByExchange() const;
  absl::Status VetValues();
  absl::Status CheckTies();
  absl::StatusOr<LoadReport> Judge(SavedSubtree& subtree);
  void BeginWriting();
  absl::Status MakeCopies();
  absl::Status ShareEnding(const MatchReport& late, LoadReport& report);

  Operation& operation_;
  Supply& supply_;
  const LoadOptions& options_;
  bool& modified_;
  std::shared_ptr<LoadContext> context_;
  State* state_ = nullptr;
  std::string name_;
  int64_t distinct_bytes_ = 0;
  int64_t early_bytes_ = 0;
};

// What the ranks must agree on, as for Operation::Agree.
NamedValues TermsOf(const LoadOptions& options);

// The result of a call that uses a Loader.
absl::StatusOr<LoadReport> Outcome(const absl::Status& status, LoadReport report, bool modified);

}  // namespace shardkeep
