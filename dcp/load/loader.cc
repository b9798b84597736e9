#include "shardkeep/dcp/load/loader.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/dcp/checkpoint.h"
#include "shardkeep/dcp/comm/session.h"
#include "shardkeep/dcp/exchange/exchange.h"
#include "shardkeep/dcp/pipeline/copier.h"
#include "shardkeep/dcp/pipeline/reader.h"
#include "shardkeep/proto/calls.pb.h"
#include "shardkeep/storage/native/footer.h"
#include "shardkeep/storage/native/index.h"

namespace shardkeep {
namespace {

constexpr char kModifiedTag[] = "shardkeep/state_modified";

// Collective. Finds the per-rank entries for which the job's keys are not the saved keys, and
// whether any rank would take spare keys: saved keys that its state has no leaf for.
absl::StatusOr<proto::ClaimVerdict> CompareClaims(Operation& operation, const Catalog& catalog,
                                                  const Unsettled& rest) {
  proto::Claims mine;
  mine.set_has_spares(!rest.spares.empty());
  for (const PerRankClaim& claim : rest.claims) {
    mine.add_entries(claim.entry);
    mine.add_keys(claim.key);
    mine.add_key_counts(claim.plain.contains(claim.key) ? std::ssize(claim.plain) : -1);
  }
  return operation.Round<proto::ClaimVerdict>(mine, [&](const std::vector<proto::Claims>& all) {
    std::map<int, std::set<int64_t>> wanted;
    std::map<int, std::set<int64_t>> counts;
    for (const proto::Claims& claims : all) {
      for (int i = 0; i < claims.entries_size(); ++i) {
        wanted[claims.entries(i)].insert(claims.keys(i));
        counts[claims.entries(i)].insert(claims.key_counts(i));
      }
    }
    proto::ClaimVerdict verdict;
    verdict.set_any_spares(std::ranges::any_of(all, &proto::Claims::has_spares));
    for (const auto& [entry, keys] : wanted) {
      const std::vector<int64_t>& saved = catalog.entries[entry].copies->keys;
      const bool same = catalog.entries[entry].kind == EntryKind::kPerRank
                            ? keys == std::set(saved.begin(), saved.end())
                            : counts[entry] == std::set<int64_t>{std::ssize(keys)};
      if (!same) verdict.add_resized(entry);
    }
    return verdict;
  });
}

// Returns the size of all copies of the tensors that `marks` shows as used. Tied tensors count
// once.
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

// Returns the keys of `map`, and of the maps in it, as a text that the ranks can compare.
std::string NamesIn(const Map& map) {
  std::string names;
  for (const auto& [key, value] : map) {
    const Map* inner = value.As<Map>();
    absl::StrAppend(&names, key.Text(), inner == nullptr ? "" : " {" + NamesIn(*inner) + "}", "; ");
  }
  return names;
}

// The check of pickled and opaque values for a load whose options have no `vet`.
absl::Status RefuseOpaque(const Typed& value) {
  if (value.type != "opaque" || value.parts.empty()) return absl::OkStatus();
  return absl::UnimplementedError(
      absl::StrCat("it has an object of the class ", ToString(value.parts[0]),
                   ", which cannot be loaded without running its code. Leave it out with `drop`"));
}

// Returns about how many bytes of `flat` one of `ranks` ranks would write in a save.
int64_t ShareOf(const FlatState& flat, int ranks) {
  int64_t share = 0;
  for (const Leaf& leaf : flat.leaves) {
    if (leaf.tied_to >= 0) continue;
    int64_t copies = leaf.sharding == nullptr && flat.inside == nullptr ? ranks : 1;
    if (const MeshLayout* layout =
            leaf.sharding == nullptr ? nullptr : leaf.sharding->mesh_layout()) {
      copies = layout->mesh.size() / Volume(layout->AxesOf(Placement::Kind::kShard));
    }
    share += kPieceAlignment;
    for (const Region& region : leaf.regions) share += region.bytes() / copies;
  }
  return share;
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
    SK_ASSIGN_OR_RETURN(rest, operation_.WorkWithResult([&] { return Match(subtree, *flat); }));
  }
  SK_RETURN_IF_ERROR(Settle(subtree, rest));
  SK_RETURN_IF_ERROR(CheckTies());
  SK_ASSIGN_OR_RETURN(LoadReport report, Judge(subtree));
  if (!subtree.catalog().quirks.free_of_pickles) SK_RETURN_IF_ERROR(VetValues());
  return report;
}

bool Loader::ReadsByExchange() const {
  return context_->source.checkpoint() == nullptr || options_.mode == LoadMode::kExchange;
}

// A job that has only NCCL cannot pass even plain values through host memory.
absl::Status Loader::Fetch(std::span<ReadRequest> wanted) {
  return Exchange(operation_, supply_, wanted, nullptr, [] {}, AnyDevice(requests()));
}

absl::Status Loader::VetValues() {
  std::vector<ReadRequest> wanted;
  const auto is_value = [](const ReadRequest& request) { return request.bytes != nullptr; };
  std::ranges::copy_if(requests(), std::back_inserter(wanted), is_value);
  std::erase_if(requests(), is_value);
  if (ReadsByExchange()) {
    SK_RETURN_IF_ERROR(Fetch(wanted));
  } else if (!wanted.empty()) {
    SK_RETURN_IF_ERROR(operation_.Work([&]() -> absl::Status {
      CheckpointReader& checkpoint = *context_->source.checkpoint();
      SK_ASSIGN_OR_RETURN(const ReadPlan reads, PlanReads(checkpoint, wanted));
      early_bytes_ = reads.bytes;
      operation_.workers().Expect(reads.bytes);
      return ReadInParallel(checkpoint, reads, operation_.workers(), nullptr);
    }));
  }
  const LoadPlan::Vet vet = options_.vet ? options_.vet : RefuseOpaque;
  return operation_.Away([&] { return context_->plan.DecodeValues(vet); });
}

absl::Status Loader::Settle(SavedSubtree& subtree, const Unsettled& rest) {
  SK_ASSIGN_OR_RETURN(const auto verdict, CompareClaims(operation_, subtree.catalog(), rest));
  if (verdict.any_spares()) {
    const auto combine = [](const std::vector<std::string>& parts) {
      std::string all;
      for (const std::string& marks : parts) AddBits(marks, all);
      return all;
    };
    SK_ASSIGN_OR_RETURN(const std::string marks,
                        operation_.MergingRound<std::string>(
                            subtree.marks(), combine, [](const std::string& all) { return all; }));
    SK_RETURN_IF_ERROR(TakeSpare(subtree, rest.spares, marks));
  }
  if (rest.claims.empty()) return absl::OkStatus();
  return operation_.Away([&] {
    for (const PerRankClaim& claim : rest.claims) {
      SK_RETURN_IF_ERROR(
          MatchClaim(*context_, claim, std::ranges::binary_search(verdict.resized(), claim.entry)));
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
    const auto fetch = [&](std::span<ReadRequest> wanted) { return Fetch(wanted); };
    SK_ASSIGN_OR_RETURN(differences, FirstDifferences(ties, operation_, fetch));
  } else if (!ties.empty()) {
    const auto compare = [&] { return FirstDifferences(ties, operation_.workers()); };
    SK_ASSIGN_OR_RETURN(differences, operation_.WorkWithResult(compare));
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
  const auto judge = [&](const std::string& of_job) -> absl::StatusOr<std::string> {
    MatchReport all;
    SK_RETURN_IF_ERROR(all.Merge(of_job));
    SK_RETURN_IF_ERROR(context_->rules.CheckUnmatchedRules(all.used_rules, all.report.warnings));
    distinct_bytes_ = UsedBytes(subtree.catalog(), all.marks);
    const bool takes_any =
        !options_.overrides.empty() ||
        std::ranges::any_of(all.marks, [](char mark) { return (mark & kTaken) != 0; });
    all.AddUnexpected(subtree.keys(), std::exchange(all.marks, {}), nullptr);
    // The missing keys may be in a part of the checkpoint that could not be read.
    if (const FormatQuirks& quirks = subtree.catalog().quirks; !all.report.missing.empty()) {
      if (!quirks.damaged_part.empty()) return absl::DataLossError(quirks.damaged_part);
      std::ranges::copy(quirks.left_out, std::back_inserter(all.report.warnings));
    }
    SK_RETURN_IF_ERROR(Within(name_ + " does not match the state",
                              all.Enforce(options_, takes_any, subtree.catalog().quirks)));
    return all.Encode();
  };
  SK_ASSIGN_OR_RETURN(
      const std::string answer,
      operation_.MergingRound<std::string>(context_->matches.Encode(), MatchReport::Join, judge));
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
      SK_RETURN_IF_ERROR(
          copier.Copy(copies[i].to.box, copies[i].from, copies[i].to, copies[i].key));
      return copier.Finish();
    });
  });
}

absl::Status Loader::ShareEnding(const MatchReport& late, LoadReport& report) {
  using proto::LoadEnding;
  const auto combine = [&](const std::vector<LoadEnding>& endings) -> absl::StatusOr<LoadEnding> {
    LoadEnding of_job;
    MatchReport all;
    for (const LoadEnding& ending : endings) {
      of_job.set_bytes_read(of_job.bytes_read() + ending.bytes_read());
      SK_RETURN_IF_ERROR(all.Merge(ending.late_report()));
    }
    SK_RETURN_IF_ERROR(
        Within(name_ + " does not match the state", all.Enforce(options_, true, {})));
    of_job.set_late_report(all.Encode());
    if (report.label) of_job.set_record(EncodeRunRecord(RunRecord{*report.label, 1}));
    return of_job;
  };
  LoadEnding mine;
  mine.set_bytes_read(report.bytes_read);
  mine.set_late_report(late.Encode());
  SK_ASSIGN_OR_RETURN(const LoadEnding answer, operation_.Round<LoadEnding>(mine, combine));
  report.timing.job_bytes = answer.bytes_read();
  SK_ASSIGN_OR_RETURN(const std::optional<RunRecord> record, DecodeRunRecord(answer.record()));
  if (record) report.label = record->label;
  MatchReport all{.report = std::move(report)};
  const absl::Status merged = all.Merge(answer.late_report());
  report = std::move(all.report);
  return merged;
}

absl::Status Loader::Finish(LoadReport& report) {
  Session& session = operation_.session();
  session.loaded_share = 0;
  session.loaded_device = AnyDevice(requests());
  for (const FlatState& flat : context_->plan.states)
    session.loaded_share += ShareOf(flat, operation_.size());
  SK_RETURN_IF_ERROR(MakeCopies());
  SK_RETURN_IF_ERROR(context_->plan.DecodeValues());
  SK_RETURN_IF_ERROR(operation_.Barrier());
  MatchReport late;
  SK_RETURN_IF_ERROR(operation_.Away([&] {
    SK_RETURN_IF_ERROR(context_->plan.Apply(context_->rules, late));
    if (!options_.on_loaded || state_ == nullptr) return absl::OkStatus();
    return AsUserError(options_.on_loaded(*state_));
  }));
  SK_RETURN_IF_ERROR(ShareEnding(late, report));
  operation_.Warn(report.warnings);
  return absl::OkStatus();
}

NamedValues TermsOf(const LoadOptions& options) {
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

absl::StatusOr<LoadReport> LoadResult(const absl::Status& status, LoadReport report,
                                      bool modified) {
  if (status.ok()) return report;
  if (!modified) return status;
  // Callers take NotFound to mean that they may start afresh, which is wrong once the state has
  // been partly overwritten.
  return Tagged({absl::IsNotFound(status) ? absl::StatusCode::kAborted : status.code(),
                 absl::StrCat(status.message(), ". The state may be partly overwritten")},
                kModifiedTag);
}

bool StateModified(const absl::Status& status) { return HasTag(status, kModifiedTag); }

}  // namespace shardkeep
