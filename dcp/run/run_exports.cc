#include "shardkeep/dcp/run/run_exports.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "shardkeep/dcp/comm/operation.h"
#include "shardkeep/dcp/export/selection.h"
#include "shardkeep/storage/destinations/export_destination.h"

namespace shardkeep {

RunExports::RunExports(ExportOptions rules, RunLog& log, const Lineage& lineage)
    : rules_(std::move(rules)), log_(log), lineage_(lineage) {
  rules_.format = rules_.format.value_or(Format::kHuggingFace);
  rules_.overwrite = true;
}

absl::StatusOr<NamedValues> RunExports::Terms() const {
  SK_RETURN_IF_ERROR(CheckForConversion(rules_));
  SK_ASSIGN_OR_RETURN(ExportRules rules, ExportRules::Of(rules_, PathOf(0), Format::kHuggingFace));
  return std::move(rules.terms);
}

Location RunExports::PathOf(int64_t step, const std::string& suffix) const {
  const char* extension = rules_.format == Format::kSafetensors ? ".safetensors"
                          : rules_.format == Format::kTorch     ? ".pt"
                                                                : "";
  return root() / absl::StrFormat("export-%09d%s%s", step, suffix, extension);
}

absl::StatusOr<std::string> RunExports::NameOf(int64_t step) const {
  for (int number = 1;; ++number) {
    const Location path = PathOf(step, number > 1 ? absl::StrCat("-", number) : "");
    const absl::Status found = lineage_.HasUnrelatedFrom(step)
                                   ? path.store().Stat(path.path()).status()
                                   : absl::NotFoundError("");
    SK_RETURN_IF_ERROR(IgnoreAbsence(found));
    if (!found.ok()) return path.Name();
  }
}

absl::Status RunExports::Export(int64_t step, const std::string& path,
                                const std::shared_ptr<Communicator>& comm) const {
  ExportOptions options = rules_;
  options.comm = comm;
  options.run = log_.run();
  const auto choose_name = [&](Operation& operation) {
    return operation.Announce<std::string>([&] { return NameOf(step); });
  };
  SK_ASSIGN_OR_RETURN(const std::string name,
                      Operation::RunWithResult<std::string>(comm, options.run, choose_name));
  const absl::StatusOr<SaveReport> report = Convert(root().At(path), root() / name, options);
  if (report.ok()) {
    log_.Log(absl::StrCat("exported step ", step, " as ", Quoted(report->path), ": ",
                          Describe(report->timing)));
  }
  // A step may be saved twice, which must not end the run.
  if (HasTag(report.status(), kCannotSwapTag)) {
    log_.Warn(
        absl::StrCat("the earlier export of step ", step, " stays: ", report.status().message()));
    return absl::OkStatus();
  }
  return Within(absl::StrCat("step ", step, " is saved, but its export failed"), report.status());
}

}  // namespace shardkeep
