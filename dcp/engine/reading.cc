#include "shardkeep/dcp/engine/reading.h"

#include <algorithm>
#include <functional>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/dcp/engine/pending_save.h"
#include "shardkeep/planner/status.h"
#include "shardkeep/planner/text.h"
#include "shardkeep/storage/commit.h"

namespace shardkeep {
namespace {

constexpr int kAttempts = 4;
constexpr char kOnlyRank0[] = "rank 0";

// Callers start afresh on NotFound, so that is the answer only if no rank sees a checkpoint.
absl::Status Open(Operation& operation, const Location& location, Viewers viewers,
                  Checkpoints& checkpoints) {
  absl::StatusOr<std::unique_ptr<Checkpoint>> opened = absl::NotFoundError("");
  if (viewers != Viewers::kRank0 || operation.rank() == 0) {
    SK_RETURN_IF_ERROR(operation.Work([&] {
      opened = Checkpoint::Open(location);
      return absl::IsNotFound(opened.status()) ? absl::OkStatus() : opened.status();
    }));
  }
  const auto compare = [&](const std::vector<std::string>& ids) -> absl::StatusOr<std::string> {
    // Rank 0 speaks for ranks that see nothing, but not for one that sees something else.
    const auto agrees = [&](const std::string& id) { return id.empty() || id == ids[0]; };
    if (viewers != Viewers::kAll && opened.ok() && std::ranges::all_of(ids, agrees) &&
        (viewers == Viewers::kRank0 || std::ranges::count(ids, "") > 0)) {
      return kOnlyRank0;
    }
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
  SK_ASSIGN_OR_RETURN(const std::string answer, operation.Round(id, compare));
  checkpoints.shared = answer != kOnlyRank0;
  checkpoints.push_back(checkpoints.shared || operation.rank() == 0 ? *std::move(opened) : nullptr);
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
  SK_ASSIGN_OR_RETURN(const std::shared_ptr<Communicator> ranks, OrDefault(comm));
  // Its failure is for the next save to report.
  SK_RETURN_IF_ERROR(AwaitLastSave(*ranks).status());
  Checkpoints checkpoints;
  const auto attempt = [&](Operation& operation) -> absl::Status {
    auto all_terms = terms;
    for (const Location& location : locations) {
      std::string& path = all_terms.emplace_back("the path", "").second;
      if (viewers == Viewers::kRank0) continue;
      SK_ASSIGN_OR_RETURN(path, location.Spelling());
    }
    SK_RETURN_IF_ERROR(operation.Agree(call, all_terms));
    checkpoints.clear();
    for (const Location& location : locations) {
      if (location.Validate().ok()) operation.workers().WillRead(location.store());
      SK_RETURN_IF_ERROR(Open(operation, location, viewers, checkpoints));
    }

    absl::Status status = body(operation, checkpoints);
    for (size_t i = 0; i < locations.size(); ++i) {
      if (checkpoints[i] == nullptr) continue;
      status = ExplainDamage(*checkpoints[i], locations[i], std::move(status));
    }
    return status;
  };
  // Every rank has the same outcome of an attempt, so all go on or all stop.
  absl::Status status = absl::AbortedError("");
  for (int i = 0; i < kAttempts && absl::IsAborted(status); ++i) {
    status = Operation::Run(ranks, options, attempt);
    // A conversion that started over would fence its rival in turn.
    if (absl::StrContains(status.message(), kRivalHint)) break;
  }
  return status;
}

}  // namespace shardkeep
