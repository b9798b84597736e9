#include "shardkeep/dcp/engine/reading.h"

#include <algorithm>
#include <functional>

#include "absl/strings/str_cat.h"
#include "shardkeep/dcp/engine/publication.h"
#include "shardkeep/planner/status.h"
#include "shardkeep/planner/text.h"

namespace shardkeep {
namespace {

constexpr int kAttempts = 4;

// Callers start afresh on NotFound, so that is the answer only if no rank sees a checkpoint.
absl::Status Open(Operation& operation, const Location& location, Checkpoints& checkpoints) {
  absl::StatusOr<std::unique_ptr<Checkpoint>> opened;
  SK_RETURN_IF_ERROR(operation.Work([&] {
    opened = Checkpoint::Open(location);
    return absl::IsNotFound(opened.status()) ? absl::OkStatus() : opened.status();
  }));
  const auto compare = [&](const std::vector<std::string>& ids) -> absl::StatusOr<std::string> {
    const auto other = std::ranges::adjacent_find(ids, std::not_equal_to());
    if (other != ids.end()) {
      return absl::AbortedError(absl::StrCat(
          "ranks 0 and ", other - ids.begin() + 1, " do not see the same checkpoint at ",
          Quoted(location.path()), ": it is being replaced, or the path is not shared"));
    }
    if (!opened.ok()) return opened.status();
    return "";
  };
  const std::string id = opened.ok() ? absl::StrCat((*opened)->summary().id) : "";
  SK_RETURN_IF_ERROR(operation.Round(id, compare).status());
  checkpoints.push_back(*std::move(opened));
  return absl::OkStatus();
}

}  // namespace

absl::Status ExplainDamage(const Checkpoint& checkpoint, const Location& location,
                           absl::Status status) {
  // On NFS, a file that another client has removed is "stale" rather than absent.
  if (!absl::IsDataLoss(status) && !absl::IsUnavailable(status)) return status;
  const auto current = Checkpoint::Open(location);
  if (!current.ok() || (*current)->summary().id == checkpoint.summary().id) return status;
  return absl::AbortedError(Quoted(location.path()) + " was replaced while it was being read");
}

absl::Status Reading::Run(const std::shared_ptr<Communicator>& comm, const RunOptions& options,
                          absl::FunctionRef<absl::Status(Operation&, Checkpoints&)> body) const {
  Checkpoints checkpoints;
  const auto attempt = [&](Operation& operation) -> absl::Status {
    auto all_terms = terms;
    for (const Location& location : locations) {
      SK_ASSIGN_OR_RETURN(std::string path, Spelling(location));
      all_terms.emplace_back("the path", std::move(path));
    }
    SK_RETURN_IF_ERROR(operation.Agree(call, all_terms));
    checkpoints.clear();
    for (const Location& location : locations)
      SK_RETURN_IF_ERROR(Open(operation, location, checkpoints));

    absl::Status status = body(operation, checkpoints);
    for (size_t i = 0; i < locations.size(); ++i) {
      status = ExplainDamage(*checkpoints[i], locations[i], std::move(status));
    }
    return status;
  };
  // Every rank has the same outcome of an attempt, so all go on or all stop.
  absl::Status status = absl::AbortedError("");
  for (int i = 0; i < kAttempts && absl::IsAborted(status); ++i) {
    status = Operation::Run(comm, options, attempt);
  }
  return status;
}

}  // namespace shardkeep
