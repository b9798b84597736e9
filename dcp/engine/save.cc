// Save.
#include <algorithm>

#include "absl/strings/str_cat.h"
#include "shardkeep/dcp/checkpoint.h"
#include "shardkeep/dcp/comm/session.h"
#include "shardkeep/dcp/engine/publication.h"
#include "shardkeep/dcp/engine/save_plan.h"
#include "shardkeep/dcp/engine/snapshot.h"
#include "shardkeep/planner/status.h"
#include "shardkeep/planner/text.h"

namespace shardkeep {
namespace {

using Payloads = std::vector<std::string>;

// For each entry: its number, how many fingerprints it has, and those.
absl::StatusOr<Fingerprints> UnpackFingerprints(const std::string& payload) {
  SK_ASSIGN_OR_RETURN(const std::vector<int64_t> numbers, UnpackNumbers(payload));
  Fingerprints prints;
  for (auto at = numbers.begin(); at != numbers.end(); at += 2 + at[1]) {
    prints[static_cast<int>(at[0])].assign(at + 2, at + 2 + at[1]);
  }
  return prints;
}

class Saver {
 public:
  Saver(Operation& operation, const SaveOptions& options)
      : operation_(operation), options_(options) {}

  absl::Status Run(const State& state, const Location& location, SaveReport& report) {
    if (options_.max_file_size < 1) {
      return absl::InvalidArgumentError("`max_file_size` must be positive");
    }
    SK_ASSIGN_OR_RETURN(const std::string path, Spelling(location));
    SK_ASSIGN_OR_RETURN(const Snapshot snapshot,
                        Snapshot::Take(state, operation_.rank(), operation_.size()));
    specs_ = snapshot.Specs();
    Description description = DescribeLeaves(specs_);
    SK_RETURN_IF_ERROR(operation_.Agree(
        "Save", {{"the path", path},
                 {"`overwrite`", absl::StrCat(options_.overwrite)},
                 {"`replica_check`", absl::StrCat(static_cast<int>(options_.replica_check))},
                 {"`fail_on_differing`", absl::StrCat(options_.fail_on_differing)}}));
    SK_ASSIGN_OR_RETURN(Publication publication,
                        Publication::Begin(operation_, location, options_.overwrite));

    SK_RETURN_IF_ERROR(FindPlan(std::move(description)));
    if (!plan_->contested.empty()) SK_RETURN_IF_ERROR(CompareReplicas(snapshot));
    if (plan_->id == 0) plan_->id = publication.save_id();
    ReportDiffering(report);

    const auto output = snapshot.Prepare(plan_->writes, plan_->leaf_of_entry);
    std::vector<FilePlan> files =
        PlanFiles(operation_.rank(), output->records, options_.max_file_size);
    return publication.Finish(plan_->encoded, files, output->source, report);
  }

 private:
  // The cached plan if every rank can use it; otherwise a new one, with no copies differing.
  absl::Status FindPlan(Description description) {
    plan_ = operation_.session().plan;
    const bool usable = plan_ != nullptr && plan_->id != 0 &&
                        plan_->description.common == description.common &&
                        plan_->description.particulars == description.particulars;
    const auto compare = [](const Payloads& ids) {
      return std::ranges::count(ids, ids[0]) == std::ssize(ids) ? ids[0] : "";
    };
    SK_ASSIGN_OR_RETURN(const std::string shared,
                        operation_.Round(usable ? absl::StrCat(plan_->id) : "", compare));
    if (!shared.empty()) return absl::OkStatus();

    plan_ = operation_.session().plan = std::make_shared<SavePlan>();
    plan_->description = std::move(description);
    Payloads particulars;
    const auto keep = [&](const Payloads& all) {
      particulars = all;
      return std::string();
    };
    SK_RETURN_IF_ERROR(operation_.Round(plan_->description.particulars, keep).status());
    const auto merge = [&](const Grouped<std::string>& common) -> absl::StatusOr<std::string> {
      SK_ASSIGN_OR_RETURN(plan_->survey, Survey::Merge(common, particulars));
      std::vector<int64_t> contested;
      for (int e = 0; e < std::ssize(plan_->survey.items); ++e) {
        if (plan_->survey.contested(e)) contested.push_back(e);
      }
      return PackStrings({EncodeCatalog(ChooseWriters(plan_->survey, {})), PackNumbers(contested)});
    };
    SK_ASSIGN_OR_RETURN(const std::string answer,
                        operation_.DistinctRound(plan_->description.common, merge));
    SK_ASSIGN_OR_RETURN(Payloads parts, UnpackStrings(answer));
    SK_ASSIGN_OR_RETURN(plan_->contested, UnpackNumbers(parts.at(1)));
    return Adopt(std::move(parts[0]));
  }

  absl::Status Adopt(std::string catalog) {
    plan_->id = 0;
    return operation_.Work(
        [&] { return plan_->Adopt(std::move(catalog), specs_, operation_.rank()); });
  }

  absl::StatusOr<std::string> PackFingerprints(const Snapshot& snapshot) {
    std::vector<int64_t> held = plan_->contested;
    std::erase_if(held, [&](int64_t entry) { return plan_->leaf_of_entry[entry] < 0; });
    std::vector<Fingerprints::mapped_type> prints(held.size());
    SK_RETURN_IF_ERROR(operation_.Work([&] {
      return operation_.workers().ForEach(std::ssize(held), 0, [&](int64_t i) {
        prints[i] = snapshot.Fingerprint(plan_->leaf_of_entry[held[i]], options_.replica_check);
        return absl::OkStatus();
      });
    }));
    std::vector<int64_t> numbers;
    for (size_t i = 0; i < held.size(); ++i) {
      numbers.push_back(held[i]);
      numbers.push_back(std::ssize(prints[i]));
      numbers.insert(numbers.end(), prints[i].begin(), prints[i].end());
    }
    return PackNumbers(numbers);
  }

  // Changes the plan if other entries differ than it expects.
  absl::Status CompareReplicas(const Snapshot& snapshot) {
    const auto compare = [&](const Grouped<std::string>& packed) -> absl::StatusOr<std::string> {
      Grouped<Fingerprints> prints{.group_of = packed.group_of};
      for (const std::string& payload : packed.distinct) {
        SK_ASSIGN_OR_RETURN(prints.distinct.emplace_back(), UnpackFingerprints(payload));
      }
      SK_ASSIGN_OR_RETURN(const std::vector<int> differing, plan_->survey.FindDiffering(prints));
      if (options_.fail_on_differing && !differing.empty()) {
        return absl::InvalidArgumentError(DescribeDiffering(differing));
      }
      if (differing == plan_->differing) return "";
      return EncodeCatalog(ChooseWriters(plan_->survey, differing));
    };
    SK_ASSIGN_OR_RETURN(std::string payload, PackFingerprints(snapshot));
    SK_ASSIGN_OR_RETURN(std::string catalog, operation_.DistinctRound(std::move(payload), compare));
    return catalog.empty() ? absl::OkStatus() : Adopt(std::move(catalog));
  }

  std::string DescribeDiffering(const std::vector<int>& entries) const {
    Payloads keys;
    for (const int e : entries) keys.push_back(Quoted(plan_->catalog.entries[e].path));
    return absl::StrCat(
        "the ranks hold different contents under ", ListSome(keys),
        ". Describe shards with a DTensor, and wrap each rank's own state in PerRank");
  }

  void ReportDiffering(SaveReport& report) const {
    if (plan_->differing.empty()) return;
    for (const Entry& entry : plan_->catalog.entries) {
      if (entry.differs()) report.differing.push_back(Dotted(entry.path));
    }
    report.warnings.push_back(DescribeDiffering(plan_->differing) +
                              ". Every copy is saved, but another world size loads only the first");
  }

  Operation& operation_;
  const SaveOptions& options_;
  std::vector<LeafSpec> specs_;
  std::shared_ptr<SavePlan> plan_;
};

}  // namespace

absl::StatusOr<SaveReport> Save(const State& state, const Location& location,
                                const SaveOptions& options) {
  SaveReport report;
  SK_RETURN_IF_ERROR(Operation::Run(options.comm, options.run, [&](Operation& operation) {
    return Saver(operation, options).Run(state, location, report);
  }));
  return report;
}

}  // namespace shardkeep
