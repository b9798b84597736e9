// Convert.
#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "shardkeep/dcp/engine/publication.h"
#include "shardkeep/dcp/engine/reading.h"
#include "shardkeep/dcp/engine/stored.h"
#include "shardkeep/dcp/engine/timeline.h"
#include "shardkeep/dcp/pipeline/reader.h"
#include "shardkeep/dcp/tools.h"
#include "shardkeep/planner/relayout.h"
#include "shardkeep/planner/status.h"
#include "shardkeep/planner/text.h"

namespace shardkeep {
namespace {

// The files that one process writes, on behalf of some ranks of the new catalog.
class Conversion {
 public:
  Conversion(Checkpoint& source, const Catalog& target) : source_(source), target_(target) {}

  absl::Status Plan(int process, int processes) {
    int writers = target_.world_size;
    for (const Entry& entry : target_.entries) {
      writers = std::max(writers, entry.copies->layouts.back().lowest_rank() + 1);
    }
    std::vector<std::pair<int, size_t>> starts;
    for (int writer = process; writer < writers; writer += processes) {
      starts.emplace_back(writer, records_.size());
      for (const Write& write : WritesOf(target_, writer)) SK_RETURN_IF_ERROR(Add(writer, write));
    }
    for (size_t i = 0; i < starts.size(); ++i) {
      const auto [writer, start] = starts[i];
      const size_t stop = i + 1 < starts.size() ? starts[i + 1].second : records_.size();
      for (const FilePlan& file :
           PlanFiles(writer, std::span(records_).subspan(start, stop - start),
                     SaveOptions().max_file_size)) {
        files_.push_back(file);
      }
    }
    return absl::OkStatus();
  }

  std::span<FilePlan> files() { return files_; }

  absl::Status Fill(std::span<const Fragment> fragments) const {
    std::vector<ReadRequest> requests;
    for (const auto& [record, bytes, out] : fragments) {
      const Stored& origin = origins_[record - records_.data()];
      if (origin.leaf->kind == EntryKind::kTensor) {
        const int64_t size = SizeOf(origin.leaf->dtype);
        SK_RETURN_IF_ERROR(origin.RequestElements(
            record->box, {bytes.start / size, bytes.stop / size}, out, requests));
      } else {
        SK_ASSIGN_OR_RETURN(const Extent extent, origin.Locate());
        requests.push_back(ReadRequest::Raw(
            origin.entry, {extent.file, extent.offset + bytes.start, bytes.size()}, out));
      }
    }
    return ReadHere(source_, requests);
  }

 private:
  absl::Status Add(int writer, const Write& write) {
    const Entry& entry = target_.entries[write.entry];
    Stored origin = Stored::Of(source_, write.entry, CopyHeldBy(entry, writer));
    if (entry.kind == EntryKind::kTensor) {
      records_.push_back({write.entry, 0, write.box, write.box.Volume() * SizeOf(entry.dtype)});
      origins_.push_back(origin);
      return absl::OkStatus();
    }
    // Values and the parts of per-rank entries are copied as bytes.
    std::set<int> parts = {0};
    if (entry.kind == EntryKind::kPerRank) {
      SK_ASSIGN_OR_RETURN(const Catalog subtree, origin.ReadSubtree());
      for (int k = 0; k < std::ssize(subtree.entries); ++k)
        parts.insert(origin.Inside(subtree, k).part);
    }
    for (const int part : parts) {
      origin.part = part;
      SK_ASSIGN_OR_RETURN(const Extent extent, origin.Locate());
      records_.push_back({write.entry, part, Box(), extent.size});
      origins_.push_back(origin);
    }
    return absl::OkStatus();
  }

  Checkpoint& source_;
  const Catalog& target_;
  std::vector<Record> records_;
  std::vector<Stored> origins_;
  std::vector<FilePlan> files_;
};

SaveReport ReportDiffering(const Catalog& source, const Catalog& target) {
  SaveReport report;
  std::vector<std::string> dropped;
  for (size_t e = 0; e < source.entries.size(); ++e) {
    if (!source.entries[e].differs()) continue;
    report.differing.push_back(Dotted(source.entries[e].path));
    if (!target.entries[e].differs()) dropped.push_back(Quoted(source.entries[e].path));
  }
  if (!dropped.empty()) {
    report.warnings.push_back(absl::StrCat("the ranks saved different contents under ",
                                           ListSome(dropped),
                                           ", and only the lowest rank's are kept"));
  }
  return report;
}

}  // namespace

absl::StatusOr<SaveReport> Convert(const Location& source, const Location& destination,
                                   const ConvertOptions& options) {
  SaveReport report;
  Timeline timeline("plan");
  const auto convert = [&](Operation& operation, Checkpoints& checkpoints) -> absl::Status {
    Checkpoint& from = *checkpoints[0];
    const int world_size = options.world_size.value_or(from.catalog().world_size);
    if (world_size < 1 || world_size > kMaxRanks) {
      return absl::InvalidArgumentError(
          absl::StrCat("the world size must be from 1 to ", kMaxRanks));
    }
    const std::unique_ptr<Destination> folder = InFolder(destination, options.overwrite);
    SK_ASSIGN_OR_RETURN(auto terms, folder->Terms());
    terms.emplace_back("the world size", absl::StrCat(world_size));
    SK_RETURN_IF_ERROR(operation.Agree("Convert", terms));
    SK_ASSIGN_OR_RETURN(Publication publication, Publication::Begin(operation, *folder));

    const bool shard_all =
        from.summary().format != "native" && from.catalog().world_size == 1 && world_size > 1;
    const Catalog target = Relayout(from.catalog(), world_size, shard_all);
    Conversion conversion(from, target);
    SK_RETURN_IF_ERROR(
        operation.Work([&] { return conversion.Plan(operation.rank(), operation.size()); }));
    report = ReportDiffering(from.catalog(), target);
    const auto fill = [&](std::span<const Fragment> fragments, Reuse /*reuse*/) {
      // The publication reports a failure at once, so the question must be asked here.
      return ExplainDamage(from, source, conversion.Fill(fragments));
    };
    timeline.Enter("write");
    const Source pieces{fill, true};
    ShardWriter writer = publication.WriterOf(conversion.files(), pieces);
    const auto write = [&] { return operation.Work([&] { return writer.WriteAll(); }); };
    return publication.Finish({.catalog = EncodeCatalog(target), .run = from.summary().run}, writer,
                              write, report);
  };
  SK_RETURN_IF_ERROR((Reading{"Convert", {source}}.Run(options.comm, options.run, convert)));
  timeline.Finish(report.timing);
  return report;
}

}  // namespace shardkeep
