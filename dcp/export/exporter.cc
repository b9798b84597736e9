#include "shardkeep/dcp/export/exporter.h"

#include <algorithm>
#include <set>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/dcp/export/published_names.h"
#include "shardkeep/dcp/save/commit_rounds.h"
#include "shardkeep/planner/relayout.h"
#include "shardkeep/proto/calls.pb.h"
#include "shardkeep/storage/destinations/export_destination.h"
#include "shardkeep/storage/foreign/export_layout.h"
#include "shardkeep/storage/foreign/hugging_face/recipe.h"

namespace shardkeep {
namespace {

class Exporter {
 public:
  Exporter(Operation& operation, const LoadSource& source, Feed& feed, const Location& destination,
           const ExportRules& rules, Timeline& timeline)
      : operation_(operation),
        source_(source),
        feed_(feed),
        destination_(destination),
        rules_(rules),
        timeline_(timeline) {}

  absl::StatusOr<SaveReport> Run() {
    SK_RETURN_IF_ERROR(operation_.Work([&] { return Select(); }));
    SK_RETURN_IF_ERROR(rules_.format == Format::kNative ? WriteNative() : WriteForeign());
    report_.path = destination_.path();
    return std::move(report_);
  }

 private:
  bool leads() const { return operation_.rank() == 0; }

  absl::Status Select() {
    SK_ASSIGN_OR_RETURN(selection_, Selection::Of(source_, rules_));
    report_.differing = selection_.differing;
    report_.warnings = selection_.warnings;
    const CheckpointReader* checkpoint = source_.checkpoint();
    if (checkpoint == nullptr) return absl::OkStatus();
    const int saved = source_.catalog().world_size;
    const int world_size = rules_.options.world_size.value_or(saved);
    const bool shard_all = checkpoint->summary().format != "native" && saved == 1 && world_size > 1;
    selection_.catalog = Relayout(selection_.catalog, world_size, shard_all);
    return absl::OkStatus();
  }

  absl::Status AddRecords(int writer, const Write& write) {
    const Entry& entry = selection_.catalog.entries[write.entry];
    LeafRef source = source_.At(selection_.origins[write.entry].entry, CopyHeldBy(entry, writer));
    if (entry.kind == EntryKind::kTensor) {
      records_.push_back({write.entry, 0, write.box, write.box.Volume() * SizeOf(entry.dtype)});
      origins_.push_back(source);
      return absl::OkStatus();
    }
    // Values and the parts of per-rank entries are copied as bytes.
    std::set<int> parts = {0};
    if (entry.kind == EntryKind::kPerRank) {
      SK_ASSIGN_OR_RETURN(const Catalog subtree, source.ReadSubtree());
      for (int k = 0; k < std::ssize(subtree.entries); ++k)
        parts.insert(source.Inside(subtree, k).part);
    }
    for (const int part : parts) {
      source.part = part;
      SK_ASSIGN_OR_RETURN(const Extent extent, source.Locate());
      records_.push_back({write.entry, part, Box(), extent.size});
      origins_.push_back(source);
    }
    return absl::OkStatus();
  }

  // Plans this process's shard files. The catalog may be for another world size than the job's, so
  // process p of n writes for the catalog's ranks p, p + n, p + 2n and so on.
  absl::Status PlanShards(std::vector<FilePlan>& shards) {
    const Catalog& catalog = selection_.catalog;
    std::vector<std::pair<int, size_t>> ends;
    for (int writer = operation_.rank(), count = WriterCount(catalog); writer < count;
         writer += operation_.size()) {
      for (const Write& write : WritesOf(catalog, writer))
        SK_RETURN_IF_ERROR(AddRecords(writer, write));
      ends.emplace_back(writer, records_.size());
    }
    size_t start = 0;
    for (const auto& [writer, stop] : ends) {
      const std::span<Record> own = std::span(records_).subspan(start, stop - start);
      std::ranges::move(PlanFiles(writer, own, rules_.max_file_size), std::back_inserter(shards));
      start = stop;
    }
    return absl::OkStatus();
  }

  absl::Status WriteNative() {
    const ExportOptions& options = rules_.options;
    const Location& from = source_.checkpoint()->summary().folder;
    const std::unique_ptr<Destination> folder =
        InFolder(destination_,
                 {.overwrite = options.overwrite,
                  .in_place = from.Resolved().Spelling() == destination_.Resolved().Spelling(),
                  .lossless = !options.prefix && options.parts.empty() && options.drop.empty() &&
                              options.rename.empty() && !options.dtype});
    SK_ASSIGN_OR_RETURN(CommitRounds commit, CommitRounds::Begin(operation_, *folder));
    std::vector<FilePlan> shards;
    SK_RETURN_IF_ERROR(operation_.Work([&] { return PlanShards(shards); }));
    FileWriter& writer = commit.WriterOf(shards, record_source_);
    return Finish(
        commit, writer,
        {.catalog = EncodeCatalog(selection_.catalog), .run = source_.checkpoint()->summary().run});
  }

  // Collective. Returns on rank 0 the encoding of each plain value in `wanted`, and an empty string
  // for each other leaf. Returns an empty list on the other ranks.
  absl::StatusOr<std::vector<std::string>> FetchValues(const std::vector<LeafRef>& wanted) {
    const auto values = std::make_shared<std::vector<std::string>>(leads() ? wanted.size() : 0);
    const absl::Cleanup retain = [&] { operation_.RetainIfAbandoned(values); };
    std::vector<ReadRequest> requests;
    SK_RETURN_IF_ERROR(operation_.Work([&] {
      for (size_t i = 0; i < values->size(); ++i) {
        if (wanted[i].leaf->kind != EntryKind::kValue) continue;
        SK_RETURN_IF_ERROR(wanted[i].RequestBytes((*values)[i], requests));
      }
      return absl::OkStatus();
    }));
    SK_RETURN_IF_ERROR(feed_.Fetch(requests));
    return std::move(*values);
  }

  bool IsFromHuggingFace() const {
    return source_.checkpoint() != nullptr && source_.checkpoint()->summary().format == "hf";
  }

  // Collective. Returns the assets of a Hugging Face folder. Where names collide, the assets in the
  // options win over the source's, and the source's win over those already at the destination.
  // Ranks other than 0 get only the assets that decide the layout.
  absl::StatusOr<Assets> GatherAssets(Arrival arrival) {
    std::vector<LeafRef> saved;
    for (int e = 0; e < std::ssize(source_.catalog().entries); ++e) {
      if (IsSavedAsset(source_.catalog().entries[e])) saved.push_back(source_.At(e, 0));
    }
    SK_ASSIGN_OR_RETURN(const std::vector<std::string> values, FetchValues(saved));
    Assets assets = leads() ? rules_.options.assets : Assets();
    const auto gather = [&]() -> absl::StatusOr<proto::LayoutAssets> {
      for (size_t i = 0; i < saved.size(); ++i) {
        SK_ASSIGN_OR_RETURN(const State value, saved[i].Decode(values[i]));
        const std::string* text =
            value.As<Bytes>() != nullptr ? &value.As<Bytes>()->data : value.As<std::string>();
        if (text != nullptr) assets.emplace(saved[i].leaf->path[1].Text(), *text);
      }
      SK_RETURN_IF_ERROR(
          Within(absl::StrCat("the text and bytes under the key '", kAssetsKey, "' become files"),
                 CheckAssets(assets)));
      const auto add = [&](absl::StatusOr<Assets> found) {
        if (found.ok()) assets.merge(*found);
        return IgnoreAbsence(found.status());
      };
      if (IsFromHuggingFace()) {
        SK_RETURN_IF_ERROR(add(ReadAssets(source_.checkpoint()->summary().folder)));
      }
      if (arrival != Arrival::kNewFolder) {
        SK_RETURN_IF_ERROR(add(ReadConfigAndTokenizer(destination_)));
      }
      proto::LayoutAssets answer;
      for (const char* name : {kConfigName, kAdapterConfigName, kRecipeName}) {
        if (!assets.contains(name)) continue;
        answer.add_names(name);
        answer.add_contents(assets[name]);
      }
      return answer;
    };
    SK_ASSIGN_OR_RETURN(const auto shared, operation_.Announce<proto::LayoutAssets>(gather));
    for (int i = 0; i < shared.names_size(); ++i) assets[shared.names(i)] = shared.contents(i);
    return assets;
  }

  absl::StatusOr<Outputs> LayOut(Arrival arrival) {
    const Format format = rules_.format;
    Contents contents{.catalog = selection_.catalog,
                      .max_file_size = rules_.max_file_size,
                      .process = operation_.rank(),
                      .processes = operation_.size()};
    if (format == Format::kHuggingFace) {
      SK_ASSIGN_OR_RETURN(contents.assets, GatherAssets(arrival));
    } else if (format != Format::kSafetensors) {
      SK_ASSIGN_OR_RETURN(contents.values, FetchValues(selection_.origins));
    }
    const auto lay_out = format == Format::kSafetensors   ? LayOutSafetensors
                         : format == Format::kHuggingFace ? LayOutHuggingFace
                         : format == Format::kTorch       ? LayOutTorchFile
                                                          : LayOutDcp;
    Outputs outputs;
    SK_RETURN_IF_ERROR(operation_.Work([&]() -> absl::Status {
      if (format == Format::kHuggingFace || format == Format::kSafetensors) {
        SK_RETURN_IF_ERROR(RefuseObjectsOfTensors(selection_.catalog, format));
      }
      if (format == Format::kHuggingFace) {
        SK_RETURN_IF_ERROR(
            UsePublishedNames(rules_.options, IsFromHuggingFace(), selection_, contents));
      }
      return lay_out(contents, outputs);
    }));
    SK_ASSIGN_OR_RETURN(const std::vector<std::string> warnings,
                        operation_.Collect(leads() ? outputs.warnings : Warnings()));
    report_.warnings.insert(report_.warnings.end(), warnings.begin(), warnings.end());
    return outputs;
  }

  absl::Status WriteForeign() {
    const bool overwrite = rules_.options.overwrite;
    const auto choose = [&]() -> absl::StatusOr<int64_t> {
      const bool is_folder = rules_.format == Format::kHuggingFace || rules_.format == Format::kDcp;
      SK_ASSIGN_OR_RETURN(const Arrival arrival, ChooseArrival(destination_, is_folder, overwrite));
      return static_cast<int64_t>(arrival);
    };
    SK_ASSIGN_OR_RETURN(const int64_t choice, operation_.Announce<int64_t>(choose));
    const auto arrival = static_cast<Arrival>(choice);
    SK_ASSIGN_OR_RETURN(const auto target, AsExport(destination_, arrival, overwrite));
    SK_ASSIGN_OR_RETURN(Outputs outputs, LayOut(arrival));
    SK_ASSIGN_OR_RETURN(CommitRounds commit, CommitRounds::Begin(operation_, *target));
    FileWriter& writer = commit.WriterOf(std::move(outputs.files), record_source_);
    return Finish(commit, writer, {});
  }

  absl::Status Fill(std::span<const Fragment> fragments) const {
    std::vector<ReadRequest> requests;
    for (const auto& [record, bytes, out] : fragments) {
      const bool is_native = rules_.format == Format::kNative;
      const LeafRef& source =
          is_native ? origins_[record - records_.data()] : selection_.origins[record->entry];
      if (const Entry& entry = selection_.catalog.entries[record->entry];
          entry.kind == EntryKind::kTensor) {
        const int64_t size = SizeOf(entry.dtype);
        const Range elements{bytes.start / size, bytes.stop / size};
        SK_RETURN_IF_ERROR(
            is_native
                ? source.RequestElements(record->box, elements, entry.dtype, out, requests)
                : selection_.RequestElements(record->entry, record->box, elements, out, requests));
      } else {
        SK_ASSIGN_OR_RETURN(const Extent extent, source.Locate());
        requests.push_back(ReadRequest::Raw(
            source.entry, {extent.file, extent.offset + bytes.start, bytes.size()}, out));
      }
    }
    return feed_.Fill(std::move(requests));
  }

  absl::Status Finish(CommitRounds& commit, FileWriter& writer, Index index) {
    timeline_.Enter("write");
    const auto write = [&]() -> absl::Status {
      SK_RETURN_IF_ERROR(feed_.Drive(writer));
      timeline_.Enter("commit");
      return absl::OkStatus();
    };
    return commit.Finish(std::move(index), write, report_);
  }

  Operation& operation_;
  const LoadSource& source_;
  Feed& feed_;
  const Location& destination_;
  const ExportRules& rules_;
  Timeline& timeline_;
  const RecordSource record_source_{
      [this](std::span<const Fragment> some, Reuse /*reuse*/) { return Fill(some); },
      source_.checkpoint() != nullptr};
  Selection selection_;
  // For the native format: the records that this process writes, and where the data of each comes
  // from.
  std::vector<Record> records_;
  std::vector<LeafRef> origins_;
  SaveReport report_;
};

}  // namespace

absl::StatusOr<SaveReport> WriteExport(Operation& operation, const LoadSource& source, Feed& feed,
                                       const Location& destination, const ExportRules& rules,
                                       Timeline& timeline) {
  return Exporter(operation, source, feed, destination, rules, timeline).Run();
}

}  // namespace shardkeep
