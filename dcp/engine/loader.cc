#include "shardkeep/dcp/engine/loader.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "shardkeep/dcp/checkpoint.h"
#include "shardkeep/dcp/exchange/exchange.h"
#include "shardkeep/dcp/pipeline/copier.h"
#include "shardkeep/dcp/pipeline/reader.h"
#include "shardkeep/planner/status.h"
#include "shardkeep/planner/text.h"
#include "shardkeep/storage/bytes.h"
#include "shardkeep/storage/index.h"

namespace shardkeep {
namespace {

using Payloads = std::vector<std::string>;

constexpr char kModifiedPayload[] = "shardkeep/state_modified";

// The claimed entries whose keys, over the whole job, are not the saved ones.
absl::StatusOr<std::vector<int64_t>> FindResized(Operation& operation, const Catalog& catalog,
                                                 const std::vector<Claim>& claims) {
  std::vector<int64_t> mine;
  // The entry, the key, and for a plain claim how many keys there are, or -1 if not this one.
  for (const Claim& claim : claims) {
    const int64_t count = claim.plain.contains(claim.key) ? std::ssize(claim.plain) : -1;
    mine.insert(mine.end(), {claim.entry, claim.key, count});
  }
  const auto compare = [&](const Payloads& payloads) -> absl::StatusOr<std::string> {
    std::map<int64_t, std::set<int64_t>> wanted;
    std::map<int64_t, std::set<int64_t>> counts;
    for (const std::string& payload : payloads) {
      SK_ASSIGN_OR_RETURN(const std::vector<int64_t> rows, UnpackNumbers(payload));
      for (size_t i = 0; i < rows.size(); i += 3) {
        wanted[rows[i]].insert(rows[i + 1]);
        counts[rows[i]].insert(rows[i + 2]);
      }
    }
    std::vector<int64_t> resized;
    for (const auto& [entry, keys] : wanted) {
      const std::vector<int64_t>& saved = catalog.entries[entry].copies->keys;
      const bool same = catalog.entries[entry].kind == EntryKind::kPerRank
                            ? keys == std::set(saved.begin(), saved.end())
                            : counts[entry] == std::set<int64_t>{std::ssize(keys)};
      if (!same) resized.push_back(entry);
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

std::string NamesIn(const Map& map) {
  std::string names;
  for (const auto& [key, value] : map) {
    const Map* inner = value.As<Map>();
    absl::StrAppend(&names, key.Text(), inner == nullptr ? "" : " {" + NamesIn(*inner) + "}", "; ");
  }
  return names;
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
  SK_ASSIGN_OR_RETURN(context_->rules, KeyRules::Of(options_));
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
  SK_ASSIGN_OR_RETURN(const std::vector<int64_t> resized, FindResized(operation_, catalog, claims));
  if (claims.empty()) return absl::OkStatus();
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
    const Entry& first = *tie.first.leaf;
    const Entry& second = *tie.second.leaf;
    if (first.dtype != second.dtype || first.shape != second.shape) return Untied(tie);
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
  context_->findings.used_rules = context_->rules.used();
  const auto judge = [&](const Grouped<std::string>& ranks) -> absl::StatusOr<std::string> {
    Findings all;
    for (const std::string& encoded : ranks.distinct) SK_RETURN_IF_ERROR(all.Merge(encoded));
    SK_RETURN_IF_ERROR(context_->rules.JudgeIdle(all.used_rules, all.report.warnings));
    distinct_bytes_ = UsedBytes(scope.catalog(), all.marks);
    const bool takes_any =
        !options_.overrides.empty() ||
        std::ranges::any_of(all.marks, [](char mark) { return (mark & kTaken) != 0; });
    all.AddUnexpected(scope.keys(), std::exchange(all.marks, {}), nullptr);
    // What is missing may be in a part that could not be read.
    if (const Habits& habits = scope.catalog().habits; !all.report.missing.empty()) {
      if (!habits.damaged_part.empty()) return absl::DataLossError(habits.damaged_part);
      std::ranges::copy(habits.left_out, std::back_inserter(all.report.warnings));
    }
    SK_RETURN_IF_ERROR(Within(name + " does not match the state",
                              all.Enforce(options_, takes_any, scope.catalog().habits)));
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

absl::Status Loader::MakeCopies() {
  const std::vector<LoadPlan::Copy>& copies = context_->plan.copies;
  if (copies.empty()) return absl::OkStatus();
  return operation_.Work([&] {
    return operation_.workers().ForEach(std::ssize(copies), 1, [&](int64_t i) {
      Copier copier(&context_->backend);
      SK_RETURN_IF_ERROR(copier.Copy(copies[i].to.box, copies[i].from, copies[i].to));
      return copier.Finish();
    });
  });
}

// A rank sends its bytes and its late warnings. The answer has the job's, and rank 0's label.
absl::Status Loader::ShareEnding(Payloads warnings, LoadReport& report) {
  const auto combine = [&](const Payloads& endings) -> absl::StatusOr<std::string> {
    int64_t bytes = 0;
    std::set<std::string> distinct;
    for (const std::string& ending : endings) {
      SK_ASSIGN_OR_RETURN(const Payloads parts, UnpackStrings(ending));
      bytes += static_cast<int64_t>(Fixed64(parts.back()));
      distinct.insert(parts.begin(), parts.end() - 1);
    }
    std::optional<RunRecord> record;
    if (report.label) record = {.label = *report.label, .sequence = 1};
    Payloads answer = {"", EncodeRunRecord(record)};
    AppendFixed64(bytes, answer[0]);
    answer.insert(answer.end(), distinct.begin(), distinct.end());
    return PackStrings(answer);
  };
  AppendFixed64(report.bytes_read, warnings.emplace_back());
  SK_ASSIGN_OR_RETURN(const std::string answer, operation_.Round(PackStrings(warnings), combine));
  SK_ASSIGN_OR_RETURN(const Payloads parts, UnpackStrings(answer));
  report.timing.job_bytes = static_cast<int64_t>(Fixed64(parts.at(0)));
  SK_ASSIGN_OR_RETURN(const std::optional<RunRecord> record, DecodeRunRecord(parts.at(1)));
  if (record) report.label = record->label;
  report.warnings.insert(report.warnings.end(), parts.begin() + 2, parts.end());
  return absl::OkStatus();
}

absl::Status Loader::Finish(LoadReport& report) {
  SK_RETURN_IF_ERROR(MakeCopies());
  SK_RETURN_IF_ERROR(context_->plan.DecodeValues());
  SK_RETURN_IF_ERROR(context_->plan.RefuseOpaque());
  SK_RETURN_IF_ERROR(operation_.Barrier());
  Payloads warnings;
  SK_RETURN_IF_ERROR(operation_.Away([&] {
    SK_RETURN_IF_ERROR(context_->plan.Apply(context_->rules, warnings));
    if (!options_.on_loaded || state_ == nullptr) return absl::OkStatus();
    return FromObject(options_.on_loaded(*state_));
  }));
  SK_RETURN_IF_ERROR(ShareEnding(std::move(warnings), report));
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
  return {{"`prefix`", options.prefix},
          {"`rename`", renames},
          {"the policies", policies},
          {"`parts`", absl::StrJoin(options.parts, "; ")},
          {"`drop`", absl::StrJoin(options.drop, "; ")},
          {"`overrides`", NamesIn(options.overrides)},
          {"`ignore_trailing_ones`", absl::StrCat(options.ignore_trailing_ones)},
          {"`resize`", absl::StrJoin(options.resize, "; ")},
          {"`padding`", options.padding == Padding::kKeep ? "keep" : "zeros"}};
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
