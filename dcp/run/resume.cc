#include "shardkeep/dcp/run/resume.h"

#include <algorithm>
#include <ranges>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "shardkeep/dcp/engine/key_rules.h"
#include "shardkeep/dcp/engine/load.h"
#include "shardkeep/dcp/engine/loader.h"
#include "shardkeep/dcp/run/takeover.h"
#include "shardkeep/planner/status.h"
#include "shardkeep/planner/text.h"
#include "shardkeep/storage/formats/hugging_face.h"
#include "shardkeep/storage/formats/other_runs.h"

namespace shardkeep {
namespace {

using Payloads = std::vector<std::string>;

// What the options of the initial load take of a state's objects.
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

  bool scheduler = false;
  bool drops_object = false;
};

// Rank 0's side: it lists the folders anew for each attempt, since another job may be pruning.
class Search {
 public:
  Search(const RunContext& context, const ResumeOptions& options)
      : context_(context), options_(options) {
    if (options.from_run) other_.emplace(*options.from_run);
  }

  // Which folder ("own" or "other") and which checkpoint there, or nothing if there is none.
  absl::StatusOr<Payloads> Next() {
    for (RunFolder* folder : {&context_.folder, other_ ? &*other_ : nullptr}) {
      // Going back to `from_run` would silently give up all of this run's progress.
      if (folder == nullptr || (!IsOwn(folder) && own_is_damaged_)) continue;
      // A folder that the caller named for reading must be there.
      SK_ASSIGN_OR_RETURN(const std::vector<CheckpointInfo> all,
                          IsOwn(folder) ? folder->ListIfThere() : folder->List());
      std::vector<const CheckpointInfo*> wanted;
      for (const CheckpointInfo& info : all) {
        if (info.condition == Condition::kUnfinished || tried_.contains(PathOf(*folder, info)) ||
            info.label.step != options_.step.value_or(info.label.step)) {
          continue;
        }
        wanted.push_back(&info);
        // Without its index, there is no telling whether it was the newest.
        if (info.sequence == 0) PassOver(*folder, info, info.damage);
      }
      if (wanted.empty() || wanted.back()->sequence == 0) continue;
      current_ = {folder, *wanted.back()};
      return Payloads{IsOwn(folder) ? "own" : "other", wanted.back()->name};
    }
    if (!damage_.empty()) {
      return absl::DataLossError("every checkpoint to resume from is damaged: " +
                                 ListSome(damage_));
    }
    if (!options_.step) return Payloads();
    return absl::NotFoundError(absl::StrCat("the run ", Quoted(context_.folder.root().path()),
                                            " has no checkpoint of step ", *options_.step,
                                            ". One of another tool must be given as `initial`"));
  }

  // After the load of the last answer has failed. OK if there is a reason to try another.
  absl::Status Failed(const absl::Status& failure) {
    auto& [folder, info] = current_;
    SK_ASSIGN_OR_RETURN(const std::vector<CheckpointInfo> all, folder->ListIfThere());
    const auto now = std::ranges::find(all, info.name, &CheckpointInfo::name);
    if (now == all.end() || now->condition == Condition::kUnfinished) {
      tried_.insert(PathOf(*folder, info));
      return absl::OkStatus();
    }
    if (!absl::IsDataLoss(failure)) return failure;
    PassOver(*folder, info, std::string(failure.message()));
    Mark(true);
    return absl::OkStatus();
  }

  void Succeeded() {
    if (current_.second.condition == Condition::kDamaged) Mark(false);
    context_.lineage.name = current_.second.name;
    context_.lineage.sequence = std::max(context_.lineage.sequence, current_.second.sequence);
  }

  const Payloads& warnings() const { return warnings_; }

 private:
  bool IsOwn(const RunFolder* folder) const { return folder == &context_.folder; }

  static std::string PathOf(const RunFolder& folder, const CheckpointInfo& info) {
    return (folder.root() / info.name).path();
  }

  void PassOver(const RunFolder& folder, const CheckpointInfo& info, const std::string& damage) {
    tried_.insert(PathOf(folder, info));
    damage_.push_back(damage);
    own_is_damaged_ |= IsOwn(&folder);
    Warn(absl::StrCat("THE CHECKPOINT OF STEP ", info.label.step,
                      " IS DAMAGED, and is passed over: ", damage));
  }

  void Mark(bool damaged) {
    if (!IsOwn(current_.first)) return;
    const absl::Status marked = context_.folder.SetDamaged(current_.second.name, damaged);
    if (!marked.ok()) Warn(absl::StrCat("the mark of damage is out of date: ", marked.message()));
  }

  void Warn(std::string warning) {
    context_.journal.Warn(warning);
    warnings_.push_back(std::move(warning));
  }

  const RunContext& context_;
  const ResumeOptions& options_;
  std::optional<RunFolder> other_;
  std::set<std::string> tried_;
  std::pair<RunFolder*, CheckpointInfo> current_;
  Payloads damage_;
  bool own_is_damaged_ = false;
  Payloads warnings_;
};

class Resumption {
 public:
  Resumption(const RunContext& context, State& state, const ResumeOptions& options)
      : context_(context), state_(state), options_(options), search_(context, options) {}

  absl::StatusOr<ResumeResult> Run() {
    const absl::Status status = Steps();
    SK_RETURN_IF_ERROR(Outcome(status, {}, modified_).status());
    return std::move(result_);
  }

 private:
  absl::Status Together(absl::FunctionRef<absl::Status(Operation&)> body) const {
    return Operation::Run(context_.options.comm, context_.journal.run(), body);
  }

  // Every rank gets what rank 0's `make` returns.
  absl::StatusOr<Payloads> Ask(absl::FunctionRef<absl::StatusOr<Payloads>()> make) const {
    std::string answer;
    const auto pack = [&]() -> absl::StatusOr<std::string> {
      SK_ASSIGN_OR_RETURN(const Payloads items, make());
      return PackStrings(items);
    };
    SK_RETURN_IF_ERROR(Together([&](Operation& operation) {
      SK_ASSIGN_OR_RETURN(answer, operation.Announce(pack));
      return absl::OkStatus();
    }));
    return UnpackStrings(answer);
  }

  absl::Status Steps() {
    SK_RETURN_IF_ERROR(Together([&](Operation& operation) { return Begin(operation); }));
    SK_RETURN_IF_ERROR(TryRun());
    if (result_.source == ResumeSource::kFresh && modified_) {
      return absl::AbortedError("the checkpoint was removed while it was being read");
    }
    if (result_.source == ResumeSource::kFresh) SK_RETURN_IF_ERROR(TryOtherRuns());
    if (result_.source == ResumeSource::kFresh && options_.initial) {
      SK_RETURN_IF_ERROR(
          Within("the initial checkpoint", TakeOver(*options_.initial, options_.initial_rules)));
      result_.source = ResumeSource::kInitial;
    }
    if (result_.source == ResumeSource::kFresh) return absl::OkStatus();

    const bool goes_on =
        result_.source == ResumeSource::kRun || options_.initial_step.value_or(initial_goes_on_);
    if (goes_on) {
      const Label label = result_.report.label.value_or(guessed_);
      result_.step = label.step;
      result_.epoch = label.epoch;
      result_.tag = label.tag;
      result_.metrics = label.metrics;
    }
    return Together([&](Operation& operation) {
      const auto& on_read = context_.options.callbacks.on_state_read;
      if (on_read) {
        SK_RETURN_IF_ERROR(Within("`on_state_read`", FromObject(operation.Away([&] {
                                    return on_read(state_, extras_);
                                  }))));
      }
      return operation.Barrier();
    });
  }

  absl::Status Begin(Operation& operation) {
    if (const auto& on_start = context_.options.callbacks.on_load_start) {
      SK_RETURN_IF_ERROR(Within("`on_load_start`", FromObject(Guarded(on_start))));
    }
    std::vector<std::pair<std::string, std::string>> terms = {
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
    Payloads parts;
    if (const Map* map = state_.As<Map>()) {
      for (const auto& [key, value] : *map) {
        if (IsUsualPart(key.Text())) parts.push_back(key.Text());
      }
    }
    const auto unite = [](const Grouped<std::string>& lists) {
      return absl::StrJoin(lists.distinct, "");
    };
    SK_ASSIGN_OR_RETURN(const std::string united,
                        operation.DistinctRound(PackStrings(parts), unite));
    SK_ASSIGN_OR_RETURN(parts, UnpackStrings(united));
    parts_.insert(parts.begin(), parts.end());
    return absl::OkStatus();
  }

  absl::Status TryRun() {
    absl::Status failure;
    do {
      SK_ASSIGN_OR_RETURN(const Payloads choice, Ask([&]() -> absl::StatusOr<Payloads> {
                            if (!failure.ok()) SK_RETURN_IF_ERROR(search_.Failed(failure));
                            return search_.Next();
                          }));
      if (choice.empty()) return absl::OkStatus();
      const Location& root = context_.folder.root();
      failure = Load((choice[0] == "own" ? root : options_.from_run.value_or(root)) / choice[1],
                     options_.load);
      // The others are what a checkpoint gives that is pruned meanwhile.
    } while (absl::IsDataLoss(failure) || absl::IsNotFound(failure) || absl::IsAborted(failure) ||
             absl::IsUnavailable(failure));
    SK_RETURN_IF_ERROR(failure);
    SK_ASSIGN_OR_RETURN(const Payloads warnings, Ask([&] {
                          search_.Succeeded();
                          return search_.warnings();
                        }));
    Payloads& all = result_.report.warnings;
    all.insert(all.begin(), warnings.begin(), warnings.end());
    result_.source = ResumeSource::kRun;
    return absl::OkStatus();
  }

  // A folder without a checkpoint of ours may be another trainer's run.
  absl::Status TryOtherRuns() {
    const Location* const own = &context_.folder.root();
    for (const Location* root : {own, options_.from_run ? &*options_.from_run : nullptr}) {
      if (root == nullptr) continue;
      SK_ASSIGN_OR_RETURN(const Payloads found, Ask([&] { return LookIn(*root, root == own); }));
      if (found.empty()) continue;
      const auto under = [](const Location& folder, const std::string& name) {
        return name.empty() ? folder : folder / name;
      };
      SK_RETURN_IF_ERROR(TakeOver(under(*root, found[0]), options_.load, true));
      result_.path = under(under(*root, found[0]), found[1]).path();
      result_.source = ResumeSource::kRun;
      break;
    }
    return absl::OkStatus();
  }

  // The subfolder that has a run, and the name of its newest checkpoint. Either may be empty.
  absl::StatusOr<Payloads> LookIn(const Location& root, bool is_own) const {
    SK_ASSIGN_OR_RETURN(const Payloads names, NamesIn(root));
    SK_ASSIGN_OR_RETURN(std::optional<std::string> newest, FindNewest(root, names));
    if (newest) return Payloads{"", *newest};
    // Weights alone in the job's own folder are as likely its base model, or an export.
    const auto is_state = [&](const std::string& name) {
      return MarksCheckpoint(name) && !(is_own && IsHuggingFaceWeights(name));
    };
    SK_ASSIGN_OR_RETURN(const bool is_of_parts, IsOfParts(root, names));
    if (is_of_parts || std::ranges::any_of(names, is_state)) return Payloads{"", ""};

    if (std::ranges::binary_search(names, kUsualSubfolder)) {
      const Location inner = root / kUsualSubfolder;
      SK_ASSIGN_OR_RETURN(const Payloads inner_names, NamesIn(inner));
      SK_ASSIGN_OR_RETURN(newest, FindNewest(inner, inner_names));
      if (std::ranges::any_of(inner_names, IsRunEntry)) {
        SK_ASSIGN_OR_RETURN(const std::vector<CheckpointInfo> all, ListCheckpoints(inner));
        for (const CheckpointInfo& info : all) {
          if (info.condition != Condition::kUnfinished) newest = info.name;
        }
      }
      if (newest) return Payloads{kUsualSubfolder, *newest};
    }
    const auto stranger = std::ranges::find_if(names, [](const std::string& name) {
      return name.ends_with(".pt") || name.ends_with(".pth") || name.ends_with(".ckpt");
    });
    if (stranger != names.end()) {
      context_.journal.Warn(absl::StrCat(Quoted(root.path()),
                                         " has no run to resume, though it has ", Quoted(*stranger),
                                         ". To start from such a file, give it as `initial`"));
    }
    return Payloads();
  }

  // Loads what may be another tool's checkpoint.
  absl::Status TakeOver(const Location& location, LoadOptions options, bool as_run = false) {
    const auto survey = [&]() -> absl::StatusOr<Payloads> {
      SK_ASSIGN_OR_RETURN(const auto checkpoint, Checkpoint::Open(location));
      const bool foreign = checkpoint->summary().format != "native";
      RunRecord record{.sequence = 1};
      if (foreign || as_run) {
        SK_ASSIGN_OR_RETURN(record.label, GuessLabel(*checkpoint));
      }
      Payloads answer = {EncodeRunRecord(record)};
      if (!foreign || !options.prefix.empty() || !options.rename.empty()) return answer;
      for (const auto& [saved, wanted] : MatchParts(checkpoint->catalog(), parts_)) {
        answer.insert(answer.end(), {saved, wanted});
      }
      return answer;
    };
    SK_ASSIGN_OR_RETURN(const Payloads answer, Ask(survey));
    SK_ASSIGN_OR_RETURN(const std::optional<RunRecord> record, DecodeRunRecord(answer.at(0)));
    guessed_ = record.value_or(RunRecord()).label;
    for (size_t i = 1; i < answer.size(); i += 2)
      options.rename.emplace_back(answer[i], answer[i + 1]);
    return Load(location, options);
  }

  absl::StatusOr<LoadReport> LoadInto(State& state, const Location& location, LoadOptions options) {
    options.comm = context_.options.comm;
    options.run = context_.journal.run();
    return LoadWith(context_.backend, state, location, options, modified_);
  }

  absl::Status Load(const Location& location, const LoadOptions& options) {
    SK_ASSIGN_OR_RETURN(result_.report, LoadInto(state_, location, options));
    result_.path = location.path();
    extras_ = Map();
    std::erase_if(result_.report.unexpected,
                  [](const std::string& key) { return IsWithin(key, kAssetsKey); });
    const auto is_extra = [](const std::string& key) { return IsWithin(key, kExtrasKey); };
    if (std::erase_if(result_.report.unexpected, is_extra) == 0 || !wants_extras_) {
      return absl::OkStatus();
    }
    State holder = Map{{kExtrasKey, Map()}};
    SK_RETURN_IF_ERROR(LoadInto(holder, location, {.mode = options.mode}).status());
    if (Map* extras = holder[kExtrasKey].As<Map>()) extras_ = std::move(*extras);
    return absl::OkStatus();
  }

  const RunContext& context_;
  State& state_;
  const ResumeOptions& options_;
  Search search_;
  ResumeResult result_;
  // The usual ones among the top-level keys of all ranks' states.
  std::set<std::string> parts_;
  // For a checkpoint that has none.
  Label guessed_;
  Map extras_;
  bool initial_goes_on_ = false;
  bool wants_extras_ = false;
  bool modified_ = false;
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
