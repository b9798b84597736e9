// Defines Convert, which dcp/export.h declares for users, the Checkpointer, the Python binding and
// the command line. A conversion is an export whose source is a checkpoint's files.
#include "shardkeep/base/status.h"
#include "shardkeep/dcp/export/exporter.h"
#include "shardkeep/dcp/load/source/open_checkpoints.h"
#include "shardkeep/dcp/pipeline/reader.h"

namespace shardkeep {
namespace {

// The Feed of a conversion: each rank reads what it writes, a buffer at a time.
class FileFeed final : public Feed {
 public:
  FileFeed(Operation& operation, CheckpointReader& checkpoint, const Location& location)
      : operation_(operation), checkpoint_(checkpoint), location_(location) {}

  absl::Status Fetch(std::vector<ReadRequest>& requests) override {
    return operation_.Work([&] { return ReadHere(checkpoint_, requests); });
  }

  // CommitRounds tells all ranks of a failure at once, so whether the source was replaced must be
  // checked here.
  absl::Status Fill(std::vector<ReadRequest> requests) override {
    return ExplainDamage(checkpoint_, location_, ReadHere(checkpoint_, requests, &caster()));
  }

  absl::Status Drive(FileWriter& writer) override {
    SK_RETURN_IF_ERROR(operation_.Work([&] { return writer.WriteAll(); }));
    return ConfirmReads(operation_, checkpoint_, true);
  }

 private:
  Operation& operation_;
  CheckpointReader& checkpoint_;
  const Location& location_;
};

}  // namespace

absl::StatusOr<SaveReport> Convert(const Location& source, const Location& destination,
                                   const ExportOptions& options) {
  SaveReport report;
  Timeline timeline("plan");
  const auto convert = [&](Operation& operation, Checkpoints& checkpoints) -> absl::Status {
    SK_RETURN_IF_ERROR(CheckForConversion(options));
    SK_ASSIGN_OR_RETURN(const ExportRules rules,
                        ExportRules::Of(options, destination, Format::kNative));
    SK_RETURN_IF_ERROR(operation.Agree("Convert", rules.terms));
    FileFeed feed(operation, *checkpoints[0], source);
    SK_ASSIGN_OR_RETURN(report, WriteExport(operation, LoadSource(*checkpoints[0]), feed,
                                            destination, rules, timeline));
    return absl::OkStatus();
  };
  SK_RETURN_IF_ERROR((ReadingCall{"Convert", {source}}.Run(options.comm, options.run, convert)));
  timeline.Finish(report.timing);
  return report;
}

}  // namespace shardkeep
