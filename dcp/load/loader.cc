#include "shardkeep/dcp/load/loader.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "shardkeep/base/bytes.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/dcp/checkpoint.h"
#include "shardkeep/dcp/exchange/exchange.h"
#include "shardkeep/dcp/pipeline/copier.h"
#include "shardkeep/dcp/pipeline/reader.h"
#include "shardkeep/storage/native/index.h"

namespace shardkeep {
namespace {

using Payloads = std::vector<std::string>;

constexpr char kModifiedPayload[] = "shardkeep/state_modified";

// Stands among the entries for the fact that some rank has spare keys.
constexpr int64_t kAnySpare = -1;

// In increasing order: the claimed entries whose keys, over the whole job, are not the saved ones,
// and perhaps kAnySpare.
absl::StatusOr<std::vector<int64_t>> FindResized(Operation& operation, const Catalog& catalog,
                                                 const Unsettled& rest) {
  std::vector<int64_t> mine;
  if (!rest.spares.empty()) mine = {kAnySpare, 0, 0};
  // The entry, the key, and for a plain claim how many keys there are, or -1 if not this one.
  for (const PerRankClaim& claim : rest.claims) {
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
    if (wanted.erase(kAnySpare) > 0) resized.push_back(kAnySpare);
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

Loader::Loader(Operation& operation, const LoadSource& source, Supply& supply,
               const Backend& backend, const LoadOptions& options, bool& modified)
    : operation_(operation),
      supply_(supply),
      options_(options),
      modified_(modified),
      context_(std::make_shared<LoadContext>(LoadContext{
          source, backend, operation.rank(), operation.size(), false, options.on_differing})) {}

Loader::~Loader() {
  if (!operation_.abandoned() || state_ == nullptr) return;
  operation_.RetainIfAbandoned(context_);
  operation_.RetainIfAbandoned(std::make_shared<State>(*state_));
}

absl::StatusOr<LoadReport> Loader::Plan(State* state, const std::string& name) {
  state_ = state;
  name_ = name;
  SK_ASSIGN_OR_RETURN(context_->rules, KeyRules::Of(options_));
  SK_ASSIGN_OR_RETURN(SavedSubtree subtree,
                      SavedSubtree::OfSource(*context_, options_.prefix, options_.rename));
  Unsettled rest;
  if (state != nullptr) {
    FlatState* flat = nullptr;
    SK_RETURN_IF_ERROR(operation_.Away([&]() -> absl::Status {
      SK_ASSIGN_OR_RETURN(flat, PrepareState(subtree, *state));
      return absl::OkStatus();
    }));
    SK_RETURN_IF_ERROR(operation_.Work([&]() -> absl::Status {
      SK_ASSIGN_OR_RETURN(rest, Match(subtree, *flat));
      return absl::OkStatus();
    }));
  }
  SK_RETURN_IF_ERROR(Settle(subtree, rest));
  SK_RETURN_IF_ERROR(CheckTies());
  SK_ASSIGN_OR_RETURN(LoadReport report, Judge(subtree));
  if (!subtree.catalog().habits.free_of_pickles) SK_RETURN_IF_ERROR(VetValues());
  return report;
}

bool Loader::ReadsByExchange() const {
  return context_->source.checkpoint() == nullptr || options_.mode == LoadMode::kExchange;
}

// Reads the plain values ahead of the tensors, so that a refusal of one leaves the state as it was.
absl::Status Loader::VetValues() {
  std::vector<ReadRequest> wanted;
  const auto is_value = [](const ReadRequest& request) { return request.bytes != nullptr; };
  std::ranges::copy_if(requests(), std::back_inserter(wanted), is_value);
  std::erase_if(requests(), is_value);
  if (ReadsByExchange()) {
    SK_RETURN_IF_ERROR(Exchange(operation_, supply_, wanted, nullptr, [] {}));
  } else if (!wanted.empty()) {
    SK_RETURN_IF_ERROR(operation_.Work([&]() -> absl::Status {
      CheckpointReader& checkpoint = *context_->source.checkpoint();
      SK_ASSIGN_OR_RETURN(const ReadPlan reads, PlanReads(checkpoint, wanted));
      early_bytes_ = reads.bytes;
      operation_.workers().Expect(reads.bytes);
      return ReadInParallel(checkpoint, reads, operation_.workers(), nullptr);
    }));
  }
  return operation_.Away([&] { return context_->plan.DecodeValues(LoadPlan::VetOf(options_)); });
}

absl::Status Loader::Settle(SavedSubtree& subtree, const Unsettled& rest) {
  SK_ASSIGN_OR_RETURN(const std::vector<int64_t> resized,
                      FindResized(operation_, subtree.catalog(), rest));
  if (std::ranges::binary_search(resized, kAnySpare)) {
    const auto combine = [](const Grouped<std::string>& ranks) {
      std::string all;
      for (const std::string& marks : ranks.distinct) AddBits(marks, all);
      return all;
    };
    SK_ASSIGN_OR_RETURN(const std::string marks,
                        operation_.DistinctRound(subtree.marks(), combine));
    SK_RETURN_IF_ERROR(TakeSpare(subtree, rest.spares, marks));
  }
  if (rest.claims.empty()) return absl::OkStatus();
  return operation_.Away([&] {
    for (const PerRankClaim& claim : rest.claims) {
      SK_RETURN_IF_ERROR(
          MatchClaim(*context_, claim, std::ranges::binary_search(resized, claim.entry)));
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
  if (ReadsByExchange()) {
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

absl::StatusOr<LoadReport> Loader::Judge(SavedSubtree& subtree) {
  SK_RETURN_IF_ERROR(context_->JudgeBorrowed());
  context_->matches.marks = subtree.marks();
  context_->matches.used_rules = context_->rules.used();
  const auto judge = [&](const Grouped<std::string>& ranks) -> absl::StatusOr<std::string> {
    MatchReport all;
    for (const std::string& encoded : ranks.distinct) SK_RETURN_IF_ERROR(all.Merge(encoded));
    SK_RETURN_IF_ERROR(context_->rules.JudgeIdle(all.used_rules, all.report.warnings));
    distinct_bytes_ = UsedBytes(subtree.catalog(), all.marks);
    const bool takes_any =
        !options_.overrides.empty() ||
        std::ranges::any_of(all.marks, [](char mark) { return (mark & kTaken) != 0; });
    all.AddUnexpected(subtree.keys(), std::exchange(all.marks, {}), nullptr);
    // What is missing may be in a part that could not be read.
    if (const Habits& habits = subtree.catalog().habits; !all.report.missing.empty()) {
      if (!habits.damaged_part.empty()) return absl::DataLossError(habits.damaged_part);
      std::ranges::copy(habits.left_out, std::back_inserter(all.report.warnings));
    }
    SK_RETURN_IF_ERROR(Within(name_ + " does not match the state",
                              all.Enforce(options_, takes_any, subtree.catalog().habits)));
    return all.Encode();
  };
  SK_ASSIGN_OR_RETURN(const std::string answer,
                      operation_.DistinctRound(context_->matches.Encode(), judge));
  MatchReport all;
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
    return ReadInParallel(*context_->source.checkpoint(), reads, operation_.workers(),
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
      SK_RETURN_IF_ERROR(copier.CheckCasts(copies[i].key, copies[i].to.dtype));
      return copier.Finish();
    });
  });
}

// A rank sends its bytes and its late findings. The answer has the job's, and rank 0's label.
absl::Status Loader::ShareEnding(const MatchReport& late, LoadReport& report) {
  const auto combine = [&](const Payloads& endings) -> absl::StatusOr<std::string> {
    int64_t bytes = 0;
    MatchReport all;
    for (const std::string& ending : endings) {
      SK_ASSIGN_OR_RETURN(const Payloads parts, UnpackStrings(ending));
      bytes += static_cast<int64_t>(Fixed64(parts.at(0)));
      SK_RETURN_IF_ERROR(all.Merge(parts.at(1)));
    }
    SK_RETURN_IF_ERROR(
        Within(name_ + " does not match the state", all.Enforce(options_, true, {})));
    std::optional<RunRecord> record;
    if (report.label) record = {.label = *report.label, .sequence = 1};
    Payloads answer = {"", all.Encode(), EncodeRunRecord(record)};
    AppendFixed64(bytes, answer[0]);
    return PackStrings(answer);
  };
  Payloads mine = {"", late.Encode()};
  AppendFixed64(report.bytes_read, mine[0]);
  SK_ASSIGN_OR_RETURN(const std::string answer, operation_.Round(PackStrings(mine), combine));
  SK_ASSIGN_OR_RETURN(const Payloads parts, UnpackStrings(answer));
  report.timing.job_bytes = static_cast<int64_t>(Fixed64(parts.at(0)));
  SK_ASSIGN_OR_RETURN(const std::optional<RunRecord> record, DecodeRunRecord(parts.at(2)));
  if (record) report.label = record->label;
  MatchReport all{.report = std::move(report)};
  const absl::Status merged = all.Merge(parts.at(1));
  report = std::move(all.report);
  return merged;
}

absl::Status Loader::Finish(LoadReport& report) {
  SK_RETURN_IF_ERROR(MakeCopies());
  SK_RETURN_IF_ERROR(context_->plan.DecodeValues());
  SK_RETURN_IF_ERROR(operation_.Barrier());
  MatchReport late;
  SK_RETURN_IF_ERROR(operation_.Away([&] {
    SK_RETURN_IF_ERROR(context_->plan.Apply(context_->rules, late));
    if (!options_.on_loaded || state_ == nullptr) return absl::OkStatus();
    return FromObject(options_.on_loaded(*state_));
  }));
  SK_RETURN_IF_ERROR(ShareEnding(late, report));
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
          {"`padding`", options.padding == Padding::kKeep ? "keep" : "zeros"},
          {"`on_differing`", options.on_differing == OnDiffering::kError ? "error" : "first"}};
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
