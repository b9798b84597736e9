// Save.
#include "absl/strings/str_cat.h"
#include "shardkeep/dcp/checkpoint.h"
#include "shardkeep/dcp/comm/session.h"
#include "shardkeep/dcp/engine/publication.h"
#include "shardkeep/dcp/engine/save_plan.h"
#include "shardkeep/dcp/engine/snapshot.h"
#include "shardkeep/planner/status.h"

namespace shardkeep {
namespace {

void ReportDiffering(const SavePlan& plan, SaveReport& report) {
  if (plan.differing.empty()) return;
  for (const Entry& entry : plan.catalog.entries) {
    if (entry.differs()) report.differing.push_back(Dotted(entry.path));
  }
  report.warnings.push_back(plan.DescribeDiffering(plan.differing) +
                            ". Every copy is saved, but another world size loads only the first");
}

absl::Status SaveIn(Operation& operation, const State& state, const Location& location,
                    const SaveOptions& options, SaveReport& report) {
  if (options.max_file_size < 1) {
    return absl::InvalidArgumentError("`max_file_size` must be positive");
  }
  SK_ASSIGN_OR_RETURN(const std::string path, Spelling(location));
  SK_ASSIGN_OR_RETURN(const Snapshot snapshot,
                      Snapshot::Take(state, operation.rank(), operation.size()));
  const ReplicaRules rules{options.replica_check, options.fail_on_differing};
  auto terms = rules.Terms();
  terms.insert(terms.begin(),
               {{"the path", path}, {"`overwrite`", absl::StrCat(options.overwrite)}});
  SK_RETURN_IF_ERROR(operation.Agree("Save", terms));
  SK_ASSIGN_OR_RETURN(Publication publication,
                      Publication::Begin(operation, location, options.overwrite));

  SK_RETURN_IF_ERROR(AgreeOnPlan(operation, snapshot, rules, operation.session().save_plan));
  const SavePlan& plan = *operation.session().save_plan;
  ReportDiffering(plan, report);

  const auto output = snapshot.Prepare(plan.writes, plan.leaf_of_entry);
  std::vector<FilePlan> files = PlanFiles(operation.rank(), output->records, options.max_file_size);
  return publication.Finish(plan.encoded, files, output->source, report);
}

}  // namespace

absl::StatusOr<SaveReport> Save(const State& state, const Location& location,
                                const SaveOptions& options) {
  SaveReport report;
  SK_RETURN_IF_ERROR(Operation::Run(options.comm, options.run, [&](Operation& operation) {
    return SaveIn(operation, state, location, options, report);
  }));
  return report;
}

}  // namespace shardkeep
