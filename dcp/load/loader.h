// The steps that Load, Scatter and Reshard have in common: matching the state with the load's
// source, filling the tensors, and restoring values and objects. Only the filling differs between
// those calls. load.cc and transfer.cc run a Loader.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "shardkeep/dcp/comm/operation.h"
#include "shardkeep/dcp/exchange/supply.h"
#include "shardkeep/dcp/load/match/matcher.h"

namespace shardkeep {

// One rank's part of a load. The caller calls Plan, then either Read or Receive, and then Finish.
// Every rank must make the same calls.
class Loader {
 public:
  // `supply` delivers the data of `source` wherever this rank does not read the files itself.
  // `modified` is set to true before the first write into the state. All arguments must outlive the
  // Loader.
  Loader(Operation& operation, const LoadSource& source, Supply& supply, const Backend& backend,
         const LoadOptions& options, bool& modified);
  Loader(const Loader&) = delete;
  Loader& operator=(const Loader&) = delete;
  ~Loader();

  // Matches `state` with the source, lists the requests, and applies the load's policies. Returns
  // the report of the whole job so far, and does not change the state. `state` is null if this rank
  // wants nothing. `name` is what error messages call the source.
  absl::StatusOr<LoadReport> Plan(State* state, const std::string& name);

  // Returns the requests that Plan has listed, which Read or Receive is to fill.
  std::vector<ReadRequest>& requests() { return context_->plan.requests; }
  // Returns this rank's tensors and PerRanks that the load leaves wholly or partly unfilled. Each
  // is a quoted name for an error message, followed for a resized tensor by "beyond" and the saved
  // shape.
  const std::set<std::string>& unfilled() const { return context_->unfilled; }
  // Returns the total size of the saved tensors that any rank wants a part of. Valid only on rank
  // 0, after Plan.
  int64_t distinct_bytes() const { return distinct_bytes_; }

  // Returns the bytes of plain values that Plan has read straight from storage. Bytes that came
  // through the supply are not included.
  int64_t early_bytes() const { return early_bytes_; }

  // Fills the requests from this rank's own reads. `reads` is what PlanReads made of requests().
  absl::Status Read(const ReadPlan& reads);
  // Fills this rank's requests in an exchange, with data that other ranks read from files or hold
  // in memory.
  absl::Status Receive();

  // Copies overrides and padding, assigns plain values, restores stateful objects, and issues the
  // warnings. Completes `report` with what all ranks have found. Every rank's report gets the label
  // that rank 0 passes in.
  absl::Status Finish(LoadReport& report);

 private:
  // Matches what depends on the other ranks' states: PerRanks, and the saved keys that a map or an
  // object takes although it has no leaf for them.
  absl::Status Settle(SavedSubtree& subtree, const Unsettled& rest);
  // Returns whether the data that Plan needs comes through the supply, rather than from this rank's
  // own reads.
  bool ReadsByExchange() const;
  // Collective. Fills requests that Plan needs, and that are none of the state's, in an exchange.
  absl::Status Fetch(std::span<ReadRequest> wanted);
  // Reads and decodes the plain values ahead of the tensors, and passes the pickled and opaque ones
  // to LoadOptions::vet. A refused value thus leaves the state as it was.
  absl::Status VetValues();
  // Fails if two keys are one tensor in the state, but were saved with different contents.
  absl::Status CheckTies();
  // Merges the ranks' match reports on rank 0, applies the policies, and returns the job's report.
  absl::StatusOr<LoadReport> Judge(SavedSubtree& subtree);
  void BeginWriting();
  // Carries out LoadPlan::copies.
  absl::Status MakeCopies();
  // Runs the last round, which adds to `report` the job's byte count, the label, and every rank's
  // `late` report from LoadPlan::Apply. The policies apply to the late reports too.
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

// Returns the options that must be equal on all ranks, as terms for Operation::Agree. `mode` is not
// among them.
NamedValues TermsOf(const LoadOptions& options);

// Returns the result of a call that used a Loader: `report` if `status` is OK, and otherwise the
// error. If the state was `modified`, the error says so in its message and to StateModified, and
// NotFound becomes Aborted.
absl::StatusOr<LoadReport> LoadResult(const absl::Status& status, LoadReport report, bool modified);

}  // namespace shardkeep
