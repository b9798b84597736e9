#include "shardkeep/dcp/engine/loader.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/dcp/checkpoint.h"
#include "shardkeep/dcp/exchange/exchange.h"
#include "shardkeep/dcp/pipeline/reader.h"
#include "shardkeep/planner/status.h"
#include "shardkeep/planner/text.h"

namespace shardkeep {
namespace {

using Payloads = std::vector<std::string>;

constexpr char kModifiedPayload[] = "shardkeep/state_modified";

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

int64_t UsedBytes(const Catalog& catalog, const std::string& marks) {
  std::vector<bool> counted(marks.size(), false);
  int64_t bytes = 0;
  for (int e = 0; e < std::ssize(marks); ++e) {
    if ((marks[e] & kUsed) == 0 || counted[catalog.StoredAs(e)]) continue;
    counted[catalog.StoredAs(e)] = true;
    bytes += catalog.entries[e].bytes() * std::ssize(catalog.entries[e].copies->layouts);
  }
  return bytes;
}

absl::Status Untied(const Comparison& tie) {
  return absl::FailedPreconditionError(
      absl::StrCat(Quoted(tie.first.leaf->path), " and ", Quoted(tie.second.leaf->path),
                   " are one tensor in the state, but were saved with different values"));
}

}  // namespace

Loader::Loader(Operation& operation, const Origin& origin, Supply& supply, const Backend& backend,
               const LoadOptions& options, bool& modified)
    : operation_(operation),
      supply_(supply),
      options_(options),
      modified_(modified),
      context_(std::make_shared<LoadContext>(
          LoadContext{origin, backend, operation.rank(), operation.size()})) {}

Loader::~Loader() {
  if (!operation_.abandoned() || state_ == nullptr) return;
  operation_.RetainIfAbandoned(context_);
  operation_.RetainIfAbandoned(std::make_shared<State>(*state_));
}

absl::StatusOr<LoadReport> Loader::Plan(State* state, const std::string& name) {
  state_ = state;
  SK_ASSIGN_OR_RETURN(Scope scope, Scope::OfOrigin(*context_, options_.prefix, options_.rename));
  std::vector<Claim> claims;
  if (state != nullptr) {
    FlatState* flat = nullptr;
    SK_RETURN_IF_ERROR(operation_.Away([&]() -> absl::Status {
      SK_ASSIGN_OR_RETURN(flat, PrepareState(scope, *state));
      return absl::OkStatus();
    }));
    SK_RETURN_IF_ERROR(operation_.Work([&]() -> absl::Status {
      SK_ASSIGN_OR_RETURN(claims, Bind(scope, *flat));
      return absl::OkStatus();
    }));
  }
  SK_RETURN_IF_ERROR(BindClaims(claims));
  SK_RETURN_IF_ERROR(CheckTies());
  return Judge(scope, name);
}

absl::Status Loader::BindClaims(const std::vector<Claim>& claims) {
  const Catalog& catalog = context_->origin.catalog();
  if (std::ranges::count(catalog.entries, EntryKind::kPerRank, &Entry::kind) == 0) {
    return absl::OkStatus();
  }
  SK_ASSIGN_OR_RETURN(const std::vector<int64_t> resized, FindResized(operation_, catalog, claims));
  return operation_.Away([&] {
    for (const Claim& claim : claims) {
      SK_RETURN_IF_ERROR(
          BindClaim(*context_, claim, std::ranges::binary_search(resized, claim.entry)));
    }
    return absl::OkStatus();
  });
}

absl::Status Loader::CheckTies() {
  const std::vector<Comparison>& ties = context_->plan.ties;
  for (const Comparison& tie : ties) {
    if (tie.first.leaf->dtype != tie.second.leaf->dtype) return Untied(tie);
  }
  std::vector<int64_t> differences;
  if (context_->origin.checkpoint() == nullptr || options_.mode == LoadMode::kExchange) {
    const auto fetch = [&](std::span<ReadRequest> wanted) {
      return Exchange(operation_, supply_, wanted, nullptr, [] {});
    };
    SK_ASSIGN_OR_RETURN(differences, FirstDifferences(ties, operation_, fetch));
  } else if (!ties.empty()) {
    SK_RETURN_IF_ERROR(operation_.Work([&]() -> absl::Status {
      SK_ASSIGN_OR_RETURN(differences, FirstDifferences(ties, operation_.workers()));
      return absl::OkStatus();
    }));
  }
  for (size_t i = 0; i < ties.size(); ++i) {
    if (differences[i] != kNoDifference) return Untied(ties[i]);
  }
  return absl::OkStatus();
}

absl::StatusOr<LoadReport> Loader::Judge(Scope& scope, const std::string& name) {
  context_->WarnOfBorrowed();
  context_->findings.marks = scope.marks();
  const auto judge = [&](const Grouped<std::string>& ranks) -> absl::StatusOr<std::string> {
    Findings all;
    for (const std::string& encoded : ranks.distinct) SK_RETURN_IF_ERROR(all.Merge(encoded));
    distinct_bytes_ = UsedBytes(scope.catalog(), all.marks);
    all.AddUnexpected(scope.keys(), std::exchange(all.marks, {}), nullptr);
    SK_RETURN_IF_ERROR(Within(name + " does not match the state", all.Enforce(options_)));
    return all.Encode();
  };
  SK_ASSIGN_OR_RETURN(const std::string answer,
                      operation_.DistinctRound(context_->findings.Encode(), judge));
  Findings all;
  SK_RETURN_IF_ERROR(all.Merge(answer));
  return std::move(all.report);
}

void Loader::BeginWriting() {
  modified_ = true;
  for (const Array* target : context_->plan.targets) target->MarkChanged();
}

absl::Status Loader::Read(const ReadPlan& reads) {
  BeginWriting();
  operation_.workers().Expect(reads.bytes);
  return operation_.Work([&] {
    return ReadInParallel(*context_->origin.checkpoint(), reads, operation_.workers(),
                          &context_->backend);
  });
}

absl::Status Loader::Receive() {
  return Exchange(operation_, supply_, requests(), &context_->backend, [&] { BeginWriting(); });
}

absl::Status Loader::Finish(const LoadReport& report) {
  SK_RETURN_IF_ERROR(context_->plan.DecodeValues());
  SK_RETURN_IF_ERROR(operation_.Barrier());
  SK_RETURN_IF_ERROR(operation_.Away([&] { return context_->plan.Apply(); }));
  SK_RETURN_IF_ERROR(operation_.Barrier());
  operation_.Warn(report.warnings);
  return absl::OkStatus();
}

std::vector<std::pair<std::string, std::string>> TermsOf(const LoadOptions& options) {
  std::string renames;
  for (const auto& [saved, wanted] : options.rename) {
    absl::StrAppend(&renames, saved, " -> ", wanted, "; ");
  }
  std::string policies;
  for (const Policy policy : PoliciesOf(options)) {
    policies += policy == Policy::kError ? "error; " : "report; ";
  }
  return {{"`prefix`", options.prefix}, {"`rename`", renames}, {"the policies", policies}};
}

absl::StatusOr<LoadReport> Outcome(const absl::Status& status, LoadReport report, bool modified) {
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

}  // namespace shardkeep
