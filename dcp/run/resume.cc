#include "shardkeep/dcp/run/resume.h"

#include <set>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/dcp/load/load.h"
#include "shardkeep/dcp/load/loader.h"
#include "shardkeep/dcp/load/match/key_rules.h"
#include "shardkeep/dcp/run/foreign_resume.h"
#include "shardkeep/dcp/run/resume_search.h"
#include "shardkeep/dcp/tools.h"
#include "shardkeep/dcp/transfer.h"
#include "shardkeep/proto/calls.pb.h"
#include "shardkeep/storage/assets.h"
#include "shardkeep/storage/native/index.h"
#include "shardkeep/storage/run/open_checkpoint.h"

namespace shardkeep {
namespace {

// Finds out which of a state's stateful objects the load of the `initial` checkpoint takes. The
// answer decides whether training goes on from that checkpoint's step by default.
struct Taken {
  using Skip = std::function<bool(const Path&)>;

  void Visit(const State& node, const Skip& skip, Path& path, bool skipped) {
    const auto child = [&](Key key, const State& value) {
      path.push_back(std::move(key));
      Visit(value, skip, path, skipped || (skip && skip(path)));
      path.pop_back();
    };
    if (const auto* object = node.As<State::Object>(); object != nullptr && *object != nullptr) {
      drops_object |= skipped;
      scheduler |= !skipped && (*object)->IsScheduler();
    } else if (const auto* own = node.As<PerRank>()) {
      Visit(own->value(), skip, path, skipped);
    } else if (const Map* map = node.As<Map>()) {
      for (const auto& [key, value] : *map) child(key, value);
    } else if (const std::vector<State>* items = node.items()) {
      for (size_t i = 0; i < items->size(); ++i) child(i, (*items)[i]);
    }
  }

  // Whether the load takes a scheduler, and whether it skips any whole object.
  bool scheduler = false;
  bool drops_object = false;
};

// Returns whether a load with these options may leave a tensor of the state unfilled.
bool MaySkipTensors(const LoadOptions& options) {
  const std::vector<Policy> policies = PoliciesOf(options);
  return policies[0] == Policy::kReport || policies[2] == Policy::kReport ||
         !options.resize.empty();
}

// One call of ResumeRun on one rank. A resume is several operations, one after another.
class Resumption {
  using Names = std::vector<std::string>;

 public:
  Resumption(const RunContext& context, State& state, const ResumeOptions& options)
      : context_(context), state_(state), options_(options), search_(context, options) {}

  absl::StatusOr<ResumeResult> Run() {
    const absl::Status status = Steps();
    SK_RETURN_IF_ERROR(LoadResult(status, {}, attempts_.modified).status());
    return std::move(result_);
  }

 private:
  absl::Status Together(absl::FunctionRef<absl::Status(Operation&)> body) const {
    return Operation::Run(context_.options.comm, context_.log.run(), body);
  }

  // Collective. Runs `make` on rank 0, in an operation of its own, and returns its result on every
  // rank.
  template <typename Answer>
  absl::StatusOr<Answer> Ask(absl::FunctionRef<absl::StatusOr<Answer>()> make) const {
    const auto ask = [&](Operation& operation) { return operation.Announce(make); };
    return Operation::RunWithResult<Answer>(context_.options.comm, context_.log.run(), ask);
  }

  absl::Status Steps() {
    SK_RETURN_IF_ERROR(Together([&](Operation& operation) { return Begin(operation); }));
    SK_RETURN_IF_ERROR(TryRun());
    SK_ASSIGN_OR_RETURN(const auto findings, Ask<proto::TierFindings>([&] {
                          return search_.TierFindings(result_.source == ResumeSource::kRun);
                        }));
    SK_RETURN_IF_ERROR(Complete());
    return SettleTier(findings);
  }

  // Collective. Tells the result and the local tier what the search has found of that tier.
  absl::Status SettleTier(const proto::TierFindings& findings) {
    if (findings.has_lost_step()) result_.lost_step = findings.lost_step();
    Names& warnings = result_.report.warnings;
    warnings.insert(warnings.end(), findings.warnings().begin(), findings.warnings().end());
    if (context_.tier == nullptr) return absl::OkStatus();
    const Names unpromoted(findings.unpromoted().begin(), findings.unpromoted().end());
    SK_ASSIGN_OR_RETURN(const Names more,
                        context_.tier->Resumed({result_.step, findings.loaded(), unpromoted,
                                                findings.takes_over(), options_.step.has_value()}));
    for (const std::string& warning : more) context_.log.Warn(warnings.emplace_back(warning));
    return absl::OkStatus();
  }

  // Collective. Does what is left after the search: loads `initial` and what was supplied, and
  // calls `on_state_read`.
  absl::Status Complete() {
    if (result_.source == ResumeSource::kFresh && options_.initial) {
      SK_RETURN_IF_ERROR(Within("the initial checkpoint",
                                TakeOver(*options_.initial, options_.initial_rules, false)));
      result_.source = ResumeSource::kInitial;
    }
    SK_RETURN_IF_ERROR(Within("what `on_load_start` has supplied", LoadSupplied()));
    if (result_.source == ResumeSource::kFresh) return absl::OkStatus();

    SK_ASSIGN_OR_RETURN(const Label label, Conclude());
    const bool goes_on =
        result_.source == ResumeSource::kRun || options_.initial_step.value_or(initial_goes_on_);
    if (goes_on) {
      result_.step = label.step;
      result_.epoch = label.epoch;
      result_.tag = label.tag;
      result_.metrics = label.metrics;
    }
    return Together([&](Operation& operation) {
      const auto& on_read = context_.options.callbacks.on_state_read;
      if (on_read) {
        const absl::Status status = operation.Away([&] { return on_read(state_, extras_); });
        SK_RETURN_IF_ERROR(Within("`on_state_read`", AsUserError(status)));
      }
      return operation.Barrier();
    });
  }

  // Collective. Calls `on_load_start`, checks that the ranks agree on the options, and gathers what
  // the later steps need to know of all ranks' states.
  absl::Status Begin(Operation& operation) {
    if (const auto& on_start = context_.options.callbacks.on_load_start) {
      SK_RETURN_IF_ERROR(
          Within("`on_load_start`", AsUserError(Guarded([&] { return on_start(supplied_); }))));
    }
    NamedValues terms = {
        {"the step", options_.step ? absl::StrCat(*options_.step) : ""},
        {"`initial_step`", options_.initial_step ? absl::StrCat(*options_.initial_step) : ""},
        {"whether there is an `initial`", absl::StrCat(options_.initial.has_value())},
        {"`from_run`", ""}};
    if (options_.from_run) {
      SK_ASSIGN_OR_RETURN(terms.back().second, options_.from_run->Spelling());
    }
    SK_RETURN_IF_ERROR(operation.Agree("Resume", terms));
    const LoadOptions choice{.parts = options_.initial_rules.parts,
                             .drop = options_.initial_rules.drop};
    SK_ASSIGN_OR_RETURN(KeyRules rules, KeyRules::Of(choice));
    Taken taken;
    Path path;
    taken.Visit(state_, rules.Skipper(nullptr), path, false);
    SK_ASSIGN_OR_RETURN(const std::vector<int64_t> any,
                        operation.Greatest({taken.scheduler ? 1 : 0, taken.drops_object ? 1 : 0,
                                            context_.options.callbacks.on_state_read ? 1 : 0}));
    initial_goes_on_ = any.at(0) != 0 || (choice.parts.empty() && any.at(1) == 0);
    wants_extras_ = any.at(2) != 0;
    Names parts;
    if (const Map* map = state_.As<Map>()) {
      for (const auto& [key, value] : *map) {
        if (IsUsualPart(key.Text())) parts.push_back(key.Text());
      }
    }
    SK_ASSIGN_OR_RETURN(parts_, Unite(operation, parts));
    Names names;
    for (const auto& [key, value] : supplied_) names.push_back(key.Text());
    SK_ASSIGN_OR_RETURN(supplied_names_, Unite(operation, names));
    if (context_.tier == nullptr) return absl::OkStatus();
    SK_ASSIGN_OR_RETURN(std::vector<CheckpointInfo> local, context_.tier->Survey(operation));
    search_.SetLocal(std::move(local));
    return absl::OkStatus();
  }

  // Collective. Returns the union of the ranks' `names`.
  static absl::StatusOr<std::set<std::string>> Unite(Operation& operation, const Names& names) {
    const auto join = [](const Grouped<Names>& lists) {
      Names joined;
      for (const Names& list : lists.distinct)
        joined.insert(joined.end(), list.begin(), list.end());
      return joined;
    };
    SK_ASSIGN_OR_RETURN(const Names all, operation.DistinctRound<Names>(names, join));
    return std::set(all.begin(), all.end());
  }

  // Collective. Fills the parts of the state that `on_load_start` has supplied.
  absl::Status LoadSupplied() {
    if (supplied_names_.empty()) return absl::OkStatus();
    const LoadOptions options{.parts = {supplied_names_.begin(), supplied_names_.end()},
                              .vet = options_.load.vet,
                              .on_loaded = options_.load.on_loaded,
                              .comm = context_.options.comm,
                              .run = context_.log.run()};
    SK_ASSIGN_OR_RETURN(const LoadReport report, Reshard(state_, supplied_, options));
    if (report.unexpected.empty()) return absl::OkStatus();
    return absl::FailedPreconditionError("the state has no " + Quoted(report.unexpected[0]));
  }

  // Collective. Tries the checkpoints that rank 0's search chooses, until one loads or none is
  // left. Sets `result_.source` to kRun if one loads.
  absl::Status TryRun() {
    absl::Status failure;
    const auto choose = [&]() -> absl::StatusOr<proto::ResumeChoice> {
      if (!failure.ok()) SK_RETURN_IF_ERROR(search_.Failed(failure));
      SK_ASSIGN_OR_RETURN(const std::optional<ResumeSearch::Choice> next, search_.Next());
      proto::ResumeChoice choice;
      if (!next) return choice;
      choice.set_name(next->info.name);
      choice.set_is_own(next->is_own);
      choice.set_is_foreign(next->info.sequence == 0);
      choice.set_is_marked_damaged(next->info.condition == Condition::kDamaged);
      choice.set_is_local(next->info.local);
      return choice;
    };
    do {
      SK_ASSIGN_OR_RETURN(const auto choice, Ask<proto::ResumeChoice>(choose));
      if (choice.name().empty()) return absl::OkStatus();
      failure = LoadChoice(choice);
      // DataLoss means damage. The other three codes can come from a checkpoint that is pruned
      // during the load.
    } while (absl::IsDataLoss(failure) || absl::IsNotFound(failure) || absl::IsAborted(failure) ||
             absl::IsUnavailable(failure));
    SK_RETURN_IF_ERROR(failure);
    result_.source = ResumeSource::kRun;
    return absl::OkStatus();
  }

  absl::Status LoadChoice(const proto::ResumeChoice& choice) {
    if (choice.is_local()) return LoadLocal(choice.name(), choice.is_marked_damaged());
    const Location& root = context_.lineage.run().root();
    const Location chosen =
        MemberOf(choice.is_own() ? root : options_.from_run.value_or(root), choice.name());
    return choice.is_foreign() ? TakeOver(chosen, options_.load, true)
                               : LoadOwn(chosen, choice.is_marked_damaged());
  }

  // Collective. Loads a checkpoint of the local tier. With `check`, only from sound copies.
  absl::Status LoadLocal(const std::string& name, bool check) {
    const auto find = [&](Operation& operation) {
      return context_.tier->Find(operation, name, check);
    };
    SK_ASSIGN_OR_RETURN(const auto spread, Operation::RunWithResult<SpreadCheckpoint>(
                                               context_.options.comm, context_.log.run(), find));
    attempts_.wants_progress = false;
    SK_RETURN_IF_ERROR(Load(spread, spread.folder, options_.load));
    result_.local = true;
    return absl::OkStatus();
  }

  // Collective. Loads a checkpoint that a Checkpointer saved. One that `is_marked` as damaged may
  // be verified first, so that a failed load cannot spoil tensors which the load of an older
  // checkpoint would leave alone.
  absl::Status LoadOwn(const Location& location, bool is_marked) {
    if (is_marked && MaySkipTensors(options_.load) && options_.load.mode != LoadMode::kRank0) {
      SK_ASSIGN_OR_RETURN(const VerifyReport report,
                          Verify(location, {context_.options.comm, context_.log.run()}));
      if (!report.damage.empty()) return absl::DataLossError(report.damage[0]);
    }
    attempts_.wants_progress = false;
    return Load(location, options_.load);
  }

  // Collective. Loads what may be another tool's checkpoint, renaming its parts to those of the
  // state. `of_run` says that the search chose `location` from a run. Without it, `location` may
  // itself be a run folder, whose newest checkpoint is loaded.
  absl::Status TakeOver(const Location& location, LoadOptions options, bool of_run) {
    const auto survey = [&]() -> absl::StatusOr<proto::ForeignLoad> {
      using enum IfRun;
      SK_ASSIGN_OR_RETURN(const auto checkpoint,
                          OpenCheckpoint(location, of_run ? kIgnore : kOpenNewest));
      const CheckpointReader::Summary& summary = checkpoint->summary();
      const bool foreign = summary.format != "native" ||
                           (!summary.run && (of_run || !summary.member.empty())) ||
                           !summary.catalog.quirks.side_parts.empty();
      attempts_.wants_progress = foreign;
      proto::ForeignLoad answer;
      answer.set_member(summary.member);
      if (!foreign || !options.prefix.empty() || !options.rename.empty()) return answer;
      for (const auto& [saved, wanted] : MatchParts(summary, parts_)) {
        answer.add_saved_names(saved);
        answer.add_wanted_names(wanted);
      }
      return answer;
    };
    SK_ASSIGN_OR_RETURN(const auto answer, Ask<proto::ForeignLoad>(survey));
    for (int i = 0; i < answer.saved_names_size(); ++i)
      options.rename.emplace_back(answer.saved_names(i), answer.wanted_names(i));
    const Location chosen = answer.member().empty() ? location : location.At(answer.member());
    absl::Status status = Load(chosen, options);
    if (answer.saved_names().empty() || !HasTag(status, kNoMatchTag)) return status;
    // The renames were a guess. The state may have the saved names, as {"model", "lm_head"} does.
    options.rename.clear();
    const absl::Status unrenamed = Load(chosen, options);
    return HasTag(unrenamed, kNoMatchTag) ? status : unrenamed;
  }

  // Collective, after a successful load. Returns the label of the loaded checkpoint, and adds rank
  // 0's warnings to every rank's report.
  absl::StatusOr<Label> Conclude() {
    const auto conclude = [&] {
      const Progress& progress = attempts_.progress.progress;
      if (result_.source == ResumeSource::kRun) {
        search_.Succeeded();
        if (attempts_.wants_progress && !progress.step && !progress.epoch) {
          search_.Warn(Quoted(result_.path) +
                       " records neither a step nor an epoch, so the step is 0");
        }
      }
      proto::ResumeEnding answer;
      answer.set_record(EncodeRunRecord(RunRecord{attempts_.progress.label(), 1}));
      for (const std::string& warning : search_.warnings()) answer.add_warnings(warning);
      return answer;
    };
    SK_ASSIGN_OR_RETURN(const auto answer, Ask<proto::ResumeEnding>(conclude));
    Names& warnings = result_.report.warnings;
    warnings.insert(warnings.begin(), answer.warnings().begin(), answer.warnings().end());
    SK_ASSIGN_OR_RETURN(const std::optional<RunRecord> record, DecodeRunRecord(answer.record()));
    return result_.report.label.value_or(record.value_or(RunRecord()).label);
  }

  template <typename Source>
  absl::StatusOr<LoadReport> LoadInto(State& state, const Source& source, LoadOptions options) {
    options.comm = context_.options.comm;
    options.run = context_.log.run();
    return TryLoad(state, source, options, attempts_);
  }

  // Collective. Loads the state, without the parts that `on_load_start` has supplied. Then loads
  // the saved extras, if there are any and a rank has `on_state_read`.
  absl::Status Load(const Location& location, const LoadOptions& options) {
    return Load(location, location, options);
  }
  // `source` is `location`, or the SpreadCheckpoint that this node has a part of there.
  template <typename Source>
  absl::Status Load(const Source& source, const Location& location, LoadOptions options) {
    options.drop.insert(options.drop.end(), supplied_names_.begin(), supplied_names_.end());
    SK_ASSIGN_OR_RETURN(result_.report, LoadInto(state_, source, options));
    result_.path = location.path();
    extras_ = Map();
    std::erase_if(result_.report.unexpected,
                  [](const std::string& key) { return IsWithin(key, kAssetsKey); });
    const auto is_extra = [](const std::string& key) { return IsWithin(key, kExtrasKey); };
    if (std::erase_if(result_.report.unexpected, is_extra) == 0 || !wants_extras_) {
      return absl::OkStatus();
    }
    State holder = Map{{kExtrasKey, Map()}};
    SK_RETURN_IF_ERROR(
        LoadInto(holder, source,
                 {.mode = options.mode, .on_differing = options.on_differing, .vet = options.vet})
            .status());
    if (Map* extras = holder[kExtrasKey].As<Map>()) extras_ = std::move(*extras);
    return absl::OkStatus();
  }

  const RunContext& context_;
  State& state_;
  const ResumeOptions& options_;
  ResumeSearch search_;
  ResumeResult result_;
  // The top-level keys of all ranks' states for which IsUsualPart is true.
  std::set<std::string> parts_;
  // The extras that `on_state_captured` saved, for `on_state_read`.
  Map extras_;
  // The parts that `on_load_start` has supplied on this rank, and the names of those on all ranks.
  Map supplied_;
  std::set<std::string> supplied_names_;
  // The default of `initial_step`: whether to go on from the step of the `initial` checkpoint.
  bool initial_goes_on_ = false;
  bool wants_extras_ = false;
  LoadAttempts attempts_{.chosen = true};
};

}  // namespace

std::string ToString(ResumeSource source) {
  if (source == ResumeSource::kRun) return "run";
  return source == ResumeSource::kInitial ? "initial" : "fresh";
}

absl::StatusOr<ResumeResult> ResumeRun(const RunContext& context, State& state,
                                       const ResumeOptions& options) {
  return Resumption(context, state, options).Run();
}

}  // namespace shardkeep
