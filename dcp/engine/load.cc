#include "shardkeep/dcp/engine/load.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/dcp/engine/binder.h"
#include "shardkeep/dcp/engine/reading.h"
#include "shardkeep/planner/status.h"
#include "shardkeep/planner/text.h"

namespace shardkeep {
namespace {

using Payloads = std::vector<std::string>;

constexpr char kModifiedPayload[] = "shardkeep/state_modified";

void WarnOfBorrowed(LoadContext& context) {
  if (context.borrowed.empty()) return;
  context.findings.report.warnings.push_back(
      absl::StrCat("the ranks saved different contents under ", ListSome(context.borrowed),
                   ", and the lowest rank's are loaded"));
}

// The claimed entries whose keys, over the whole job, are not the saved ones.
absl::StatusOr<std::vector<int64_t>> FindResized(Operation& operation, const Catalog& catalog,
                                                 const std::vector<Claim>& claims) {
  std::vector<int64_t> mine;
  for (const Claim& claim : claims) mine.insert(mine.end(), {claim.entry, claim.key});
  const auto compare = [&](const Payloads& payloads) -> absl::StatusOr<std::string> {
    std::map<int64_t, std::set<int64_t>> wanted;
    for (const std::string& payload : payloads) {
      SK_ASSIGN_OR_RETURN(const std::vector<int64_t> pairs, UnpackNumbers(payload));
      for (size_t i = 0; i < pairs.size(); i += 2) wanted[pairs[i]].insert(pairs[i + 1]);
    }
    std::vector<int64_t> resized;
    for (const auto& [entry, keys] : wanted) {
      const std::vector<int64_t>& saved = catalog.entries[entry].copies->keys;
      if (keys != std::set(saved.begin(), saved.end())) resized.push_back(entry);
    }
    return PackNumbers(resized);
  };
  SK_ASSIGN_OR_RETURN(const std::string answer, operation.Round(PackNumbers(mine), compare));
  return UnpackNumbers(answer);
}

class Loader {
 public:
  Loader(Operation& operation, Checkpoint& checkpoint, const Backend& backend,
         const LoadOptions& options)
      : operation_(operation),
        options_(options),
        context_{checkpoint, backend, operation.rank(), operation.size()} {}

  // Changes nothing. Succeeds only if it does on every rank.
  absl::StatusOr<LoadReport> Plan(State& state, const Location& location) {
    SK_ASSIGN_OR_RETURN(Scope scope,
                        Scope::OfCheckpoint(context_, options_.prefix, options_.rename));
    FlatState* flat = nullptr;
    SK_RETURN_IF_ERROR(operation_.Away([&]() -> absl::Status {
      SK_ASSIGN_OR_RETURN(flat, PrepareState(scope, state));
      return absl::OkStatus();
    }));
    std::vector<Claim> claims;
    SK_RETURN_IF_ERROR(operation_.Work([&]() -> absl::Status {
      SK_ASSIGN_OR_RETURN(claims, Bind(scope, *flat));
      return absl::OkStatus();
    }));
    SK_RETURN_IF_ERROR(BindClaims(claims));
    SK_RETURN_IF_ERROR(
        operation_.Work([&] { return context_.plan.CheckTies(operation_.workers()); }));
    return Judge(scope, location);
  }

  absl::Status Execute(LoadReport& report) {
    SK_RETURN_IF_ERROR(operation_.Work([&]() -> absl::Status {
      SK_ASSIGN_OR_RETURN(
          report.bytes_read,
          context_.plan.Read(context_.checkpoint, operation_.workers(), context_.backend));
      return absl::OkStatus();
    }));
    SK_RETURN_IF_ERROR(operation_.Barrier());
    SK_RETURN_IF_ERROR(operation_.Away([&] { return context_.plan.Apply(); }));
    SK_RETURN_IF_ERROR(operation_.Barrier());
    operation_.Warn(report.warnings);
    return absl::OkStatus();
  }

 private:
  absl::Status BindClaims(const std::vector<Claim>& claims) {
    const Catalog& catalog = context_.checkpoint.catalog();
    if (std::ranges::count(catalog.entries, EntryKind::kPerRank, &Entry::kind) == 0) {
      return absl::OkStatus();
    }
    SK_ASSIGN_OR_RETURN(const std::vector<int64_t> resized,
                        FindResized(operation_, catalog, claims));
    return operation_.Away([&] {
      for (const Claim& claim : claims) {
        SK_RETURN_IF_ERROR(
            BindClaim(context_, claim, std::ranges::binary_search(resized, claim.entry)));
      }
      return absl::OkStatus();
    });
  }

  absl::StatusOr<LoadReport> Judge(Scope& scope, const Location& location) {
    WarnOfBorrowed(context_);
    context_.findings.marks = scope.marks();
    const auto judge = [&](const Grouped<std::string>& ranks) -> absl::StatusOr<std::string> {
      Findings all;
      for (const std::string& encoded : ranks.distinct) SK_RETURN_IF_ERROR(all.Merge(encoded));
      all.AddUnexpected(scope.keys(), std::exchange(all.marks, {}), nullptr);
      SK_RETURN_IF_ERROR(
          Within(Quoted(location.path()) + " does not match the state", all.Enforce(options_)));
      return all.Encode();
    };
    SK_ASSIGN_OR_RETURN(const std::string answer,
                        operation_.DistinctRound(context_.findings.Encode(), judge));
    Findings all;
    SK_RETURN_IF_ERROR(all.Merge(answer));
    return std::move(all.report);
  }

  Operation& operation_;
  const LoadOptions& options_;
  LoadContext context_;
};

Reading ReadingFor(const Location& location, const LoadOptions& options) {
  Reading reading{
      "Load", {location}, {{"`prefix`", options.prefix}, {"`rename`", ""}, {"the policies", ""}}};
  for (const auto& [saved, wanted] : options.rename) {
    absl::StrAppend(&reading.terms[1].second, saved, " -> ", wanted, "; ");
  }
  for (const Policy policy : PoliciesOf(options)) {
    reading.terms[2].second += policy == Policy::kError ? "error; " : "report; ";
  }
  return reading;
}

absl::StatusOr<std::vector<SavedKeys::Below>> Select(SavedKeys& saved, const Payloads& names) {
  if (names.empty()) return saved.Subtree({});
  std::set<int> chosen;
  for (const std::string& name : names) {
    const std::vector<SavedKeys::Below> found = saved.SubtreeNamed(name);
    if (found.empty())
      return absl::FailedPreconditionError("nothing is saved under " + Quoted(name));
    for (const SavedKeys::Below& below : found) chosen.insert(below.entry);
  }
  std::vector<SavedKeys::Below> entries;
  for (const int entry : chosen) {
    // The steps down to a chosen name become keys of maps, since a list cannot skip positions.
    size_t kept = 0;
    Path path = *saved.PathOf(entry);
    for (const std::string& name : names) {
      if (const auto rest = StripPrefix(path, name)) kept = std::max(kept, rest->size());
    }
    for (Key& key : std::span(path).first(path.size() - kept)) {
      if (key.is_position()) key = key.number();
    }
    entries.push_back({entry, std::move(path)});
  }
  return entries;
}

}  // namespace

absl::StatusOr<LoadReport> LoadWith(const Backend& backend, State& state, const Location& location,
                                    const LoadOptions& options) {
  LoadReport report;
  bool modified = false;
  const auto load = [&](Operation& operation, Checkpoints& checkpoints) {
    Loader loader(operation, *checkpoints[0], backend, options);
    SK_ASSIGN_OR_RETURN(report, loader.Plan(state, location));
    modified = true;
    return loader.Execute(report);
  };
  absl::Status status = ReadingFor(location, options).Run(options.comm, options.run, load);
  if (status.ok()) return report;
  if (!modified) return status;
  // The checkpoint was there a moment ago, so the caller must not start afresh.
  absl::Status marked(absl::IsNotFound(status) ? absl::StatusCode::kAborted : status.code(),
                      absl::StrCat(status.message(), ". The state may be partly overwritten"));
  marked.SetPayload(kModifiedPayload, absl::Cord());
  return marked;
}

bool StateModified(const absl::Status& status) {
  return status.GetPayload(kModifiedPayload).has_value();
}

absl::StatusOr<State> ReadWith(const Backend& backend, const Location& location,
                               const ReadOptions& options) {
  State state;
  const auto read = [&](Operation& operation, Checkpoints& checkpoints) {
    LoadContext context{.checkpoint = *checkpoints[0], .backend = backend, .reading = true};
    state = Map();
    SK_RETURN_IF_ERROR(operation.Work([&]() -> absl::Status {
      SK_ASSIGN_OR_RETURN(Scope scope, Scope::OfCheckpoint(context, "", {}));
      SK_ASSIGN_OR_RETURN(const auto entries, Select(scope.keys(), options.keys));
      if (!entries.empty()) SK_RETURN_IF_ERROR(scope.Grow(entries, state));
      return context.plan.Read(context.checkpoint, operation.workers(), backend).status();
    }));
    WarnOfBorrowed(context);
    operation.Warn(context.findings.report.warnings);
    return absl::OkStatus();
  };
  SK_RETURN_IF_ERROR((Reading{"Read", {location}}.Run(Communicator::Single(), options.run, read)));
  return state;
}

}  // namespace shardkeep
