#include "shardkeep/dcp/export/selection.h"

#include <algorithm>
#include <array>
#include <set>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/dcp/export/model_part.h"
#include "shardkeep/dcp/load/loader.h"
#include "shardkeep/dcp/load/match/key_rules.h"
#include "shardkeep/dcp/load/match/saved_keys.h"

namespace shardkeep {
namespace {

// The names of the formats, in the order of the enum Format.
constexpr std::array<std::string_view, 5> kFormats = {"native", "safetensors", "hf", "torch",
                                                      "dcp"};

constexpr int64_t kLargestHuggingFaceFile = 5'000'000'000;

absl::Status CheckApplies(bool given, const char* option, Format format,
                          std::initializer_list<Format> formats) {
  if (!given || std::ranges::count(formats, format) > 0) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(option, " cannot be given for the format ", Quoted(ToString(format))));
}

class Selector {
 public:
  Selector(const LoadSource& source, const ExportRules& rules) : source_(source), rules_(rules) {
    out_.catalog.world_size = source.catalog().world_size;
    out_.catalog.quirks.free_of_pickles = source.catalog().quirks.free_of_pickles;
    out_.catalog.quirks.lacks_versions = source.catalog().quirks.lacks_versions;
  }

  absl::StatusOr<Selection> Run(const std::string& prefix) {
    const ExportOptions& options = rules_.options;
    const LoadOptions choice{.parts = options.parts, .drop = options.drop};
    SK_ASSIGN_OR_RETURN(KeyRules key_rules, KeyRules::Of(choice));
    const Catalog& offered = source_.catalog();
    SK_ASSIGN_OR_RETURN(const SavedKeys keys, SavedKeys::Make(offered, prefix, options.rename,
                                                              key_rules.Skipper(nullptr)));
    SK_RETURN_IF_ERROR(key_rules.CheckUnmatchedRules(key_rules.used(), out_.warnings));
    // A load only warns of a rename that matches no key. An export fails, because a model that is
    // published under the wrong names loads with random weights.
    if (!keys.idle_renames().empty()) {
      return absl::InvalidArgumentError(DescribeIdleRename(keys.idle_renames()[0]));
    }
    const bool takes_values =
        rules_.format != Format::kSafetensors && rules_.format != Format::kHuggingFace;
    SK_ASSIGN_OR_RETURN(const FormatQuirks unfit, ChooseSideParts(prefix, takes_values));
    for (int e = 0; e < std::ssize(offered.entries); ++e) {
      const Path& saved = offered.entries[e].path;
      if (keys.PathOf(e) == nullptr || unfit.IsSidePart(saved) ||
          (!takes_values && IsSavedAsset(offered.entries[e])))
        continue;
      Path path = keys.PathOf(e)->empty() ? Path{saved.back()} : *keys.PathOf(e);
      if (path[0].is_position()) path[0] = path[0].number();
      SK_RETURN_IF_ERROR(Take(e, std::move(path)));
    }
    if (out_.catalog.entries.empty() && !offered.entries.empty()) {
      return absl::InvalidArgumentError("the options leave nothing to write");
    }
    SK_RETURN_IF_ERROR(Within("the keys do not form one tree", MakeTree(out_.catalog.entries)));
    out_.catalog.notes = keys.notes();
    SK_RETURN_IF_ERROR(JudgeDiffering());
    return std::move(out_);
  }

 private:
  absl::Status JudgeDiffering() {
    const ExportOptions& options = rules_.options;
    const int saved_ranks = source_.catalog().world_size;
    const bool keeps_all =
        rules_.format == Format::kNative && options.world_size.value_or(saved_ranks) == saved_ranks;
    if (keeps_all || out_.differing.empty()) return absl::OkStatus();
    if (!unmarked_.empty() && options.on_differing == OnDiffering::kError) {
      return RefuseDiffering(unmarked_);
    }
    std::vector<std::string> quoted = out_.differing;
    for (std::string& key : quoted) key = Quoted(key);
    out_.warnings.push_back(absl::StrCat("the ranks have different contents under ",
                                         ListSome(quoted),
                                         ", and only the lowest rank's are kept"));
    return absl::OkStatus();
  }

  // Decides which of the source's side parts, such as a Trainer's optimizer.pt, are written.
  // Returns quirks whose `side_parts` are the parts to leave out, because the format has no place
  // for them and the caller has not asked for them.
  absl::StatusOr<FormatQuirks> ChooseSideParts(const std::string& prefix, bool takes_values) {
    const FormatQuirks& quirks = source_.catalog().quirks;
    const ExportOptions& options = rules_.options;
    FormatQuirks unfit;
    if (!prefix.empty() || !options.parts.empty()) return unfit;
    if (takes_values && options.drop.empty() && !quirks.damaged_part.empty()) {
      return absl::DataLossError(quirks.damaged_part);
    }
    std::ranges::copy(quirks.left_out, std::back_inserter(out_.warnings));
    std::vector<std::string> names;
    for (const std::string& part : quirks.side_parts) {
      // A Trainer's arguments are an opaque object, which only the native format can hold.
      const bool fits = takes_values ? rules_.format == Format::kNative || part != "training_args"
                                     : options.prefix.has_value();
      (fits ? out_.catalog.quirks : unfit).side_parts.push_back(part);
      if (!fits) names.push_back(Quoted(part));
    }
    if (!names.empty()) {
      out_.warnings.push_back(absl::StrCat("these parts are left out of the format ",
                                           Quoted(ToString(rules_.format)), ": ",
                                           absl::StrJoin(names, ", ")));
    }
    return unfit;
  }

  absl::Status Take(int e, Path path) {
    Entry entry = source_.catalog().entries[e];
    entry.path = std::move(path);
    if (entry.differs()) out_.differing.push_back(Dotted(entry.path));
    if (entry.differs() && !IsInterchangeable(entry)) unmarked_.push_back(Quoted(entry.path));
    if (rules_.format != Format::kNative && entry.kind == EntryKind::kPerRank)
      return TakeEachKey(e, entry);
    if (rules_.format != Format::kNative && entry.differs()) {
      entry.copies = Only(entry.copies->layouts[0]);
    }
    Add(std::move(entry), source_.At(e, 0));
    return absl::OkStatus();
  }

  // Adds the per-rank entry `e` as a map from each key to that key's subtree.
  absl::Status TakeEachKey(int e, const Entry& holder) {
    std::set<int64_t> taken;
    for (int copy = 0; copy < std::ssize(holder.copies->keys); ++copy) {
      const int64_t key = holder.copies->keys[copy];
      if (!taken.insert(key).second) continue;
      const LeafRef stored = source_.At(e, copy);
      SK_ASSIGN_OR_RETURN(out_.subtrees.emplace_back(), source_.SubtreeOf(stored));
      const Catalog& subtree = out_.subtrees.back();
      const auto copies = Only(holder.copies->layouts[copy]);
      for (int k = 0; k < std::ssize(subtree.entries); ++k) {
        Entry entry = subtree.entries[k];
        entry.path.insert(entry.path.begin(), key);
        entry.path.insert(entry.path.begin(), holder.path.begin(), holder.path.end());
        entry.copies = copies;
        Add(std::move(entry), stored.Inside(subtree, k));
      }
    }
    return absl::OkStatus();
  }

  static std::shared_ptr<const Copies> Only(const Layout& layout) {
    return std::make_shared<const Copies>(Copies{{layout}, {}});
  }

  void Add(Entry entry, const LeafRef& stored) {
    std::vector<Entry>& entries = out_.catalog.entries;
    const auto [first, added] = first_of_.try_emplace(
        {source_.catalog().StoredAs(stored.entry), stored.copy, stored.part}, entries.size());
    entry.tied_to = added ? -1 : first->second;
    // A step counter keeps its dtype, because a narrow float cannot count far.
    const bool is_counter = entry.shape.empty() && ("." + Dotted(entry.path)).ends_with(".step");
    if (!added) {
      entry.dtype = entries[first->second].dtype;
    } else if (entry.kind == EntryKind::kTensor && IsOrdinaryFloat(entry.dtype) && !is_counter) {
      entry.dtype = rules_.options.dtype.value_or(entry.dtype);
    }
    entries.push_back(std::move(entry));
    out_.origins.push_back(stored);
  }

  const LoadSource& source_;
  const ExportRules& rules_;
  Selection out_;
  // The quoted names of the entries whose copies differ and are not interchangeable.
  std::vector<std::string> unmarked_;
  // The first selected entry that has some stored data, by the source's entry, copy and part. Later
  // entries with the same data are tied to that one.
  absl::flat_hash_map<std::tuple<int, int, int>, int> first_of_;
};

}  // namespace

std::string ToString(Format format) { return std::string(kFormats[static_cast<size_t>(format)]); }

std::optional<Format> FormatNamed(std::string_view name) {
  const auto* found = std::ranges::find(kFormats, name);
  if (found == kFormats.end()) return std::nullopt;
  return static_cast<Format>(found - kFormats.begin());
}

Format FormatOf(const Location& destination, Format otherwise) {
  const std::string& path = destination.path();
  if (path.ends_with(".safetensors")) return Format::kSafetensors;
  const bool pickled = path.ends_with(".pt") || path.ends_with(".pth") || path.ends_with(".bin");
  return pickled ? Format::kTorch : otherwise;
}

absl::StatusOr<ExportRules> ExportRules::Of(const ExportOptions& options,
                                            const Location& destination, Format otherwise) {
  using enum Format;
  SK_ASSIGN_OR_RETURN(const std::string path, destination.Spelling());
  SK_RETURN_IF_ERROR(destination.store().Require(Need::kDurableWrites, destination.path()));
  const Format format = options.format.value_or(FormatOf(destination, otherwise));
  SK_RETURN_IF_ERROR(
      CheckApplies(options.world_size.has_value(), "a world size", format, {kNative, kDcp}));
  SK_RETURN_IF_ERROR(CheckApplies(options.max_file_size.has_value(), "a file size", format,
                                  {kNative, kHuggingFace}));
  SK_RETURN_IF_ERROR(CheckApplies(!options.assets.empty(), "assets", format, {kHuggingFace}));
  SK_RETURN_IF_ERROR(CheckAssets(options.assets));
  if (const int ranks = options.world_size.value_or(1); ranks < 1 || ranks > kMaxRanks) {
    return absl::InvalidArgumentError(absl::StrCat("the world size must be from 1 to ", kMaxRanks));
  }
  if (options.max_file_size.value_or(1) < 1) {
    return absl::InvalidArgumentError("`max_file_size` must be positive");
  }
  if (options.dtype && !IsOrdinaryFloat(*options.dtype)) {
    return absl::InvalidArgumentError(
        "the dtype must be float16, bfloat16, float32 or float64, not " + ToString(*options.dtype));
  }
  ExportRules rules{options, format,
                    options.max_file_size.value_or(format == kNative ? SaveOptions().max_file_size
                                                                     : kLargestHuggingFaceFile),
                    TermsOf({.prefix = options.prefix.value_or(""),
                             .rename = options.rename,
                             .parts = options.parts,
                             .drop = options.drop,
                             .on_differing = options.on_differing})};
  rules.terms.insert(rules.terms.end(),
                     {{"the destination", path},
                      {"the format", ToString(format)},
                      {"whether there is a prefix", absl::StrCat(options.prefix.has_value())},
                      {"the dtype", options.dtype ? ToString(*options.dtype) : ""},
                      {"`max_file_size`", absl::StrCat(rules.max_file_size)},
                      {"the world size", absl::StrCat(options.world_size.value_or(0))},
                      {"`overwrite`", absl::StrCat(options.overwrite)}});
  return rules;
}

absl::StatusOr<Selection> Selection::Of(const LoadSource& source, const ExportRules& rules) {
  if (rules.options.prefix || rules.format != Format::kHuggingFace) {
    return Selector(source, rules).Run(rules.options.prefix.value_or(""));
  }
  SK_ASSIGN_OR_RETURN(const std::string part, FindModelPart(source.catalog()));
  absl::StatusOr<Selection> selection = Selector(source, rules).Run(part);
  if (selection.ok() || part.empty()) return selection;
  return Within("with " + Quoted(part) + " taken as the prefix", selection.status());
}

absl::Status Selection::RequestElements(int entry, const Box& box, Range elements, std::byte* out,
                                        std::vector<ReadRequest>& requests) const {
  const DType dtype = catalog.entries[entry].dtype;
  const auto found = excerpts.find(entry);
  if (found == excerpts.end()) {
    return origins[entry].RequestElements(box, elements, dtype, out, requests);
  }
  for (const Box& run : FlatRangeBoxes(box, elements)) {
    const Region packed = Region::Packed(run, out, dtype);
    for (const Excerpt& excerpt : found->second) {
      const std::optional<Box> common = Intersect(run, excerpt.box);
      if (!common) continue;
      // Describe the target memory as a box of the source tensor.
      const Dims ones(excerpt.start.size(), 1);
      Region into{Box{excerpt.start, ones}, packed.At(common->offset), dtype, ones};
      for (size_t d = 0; d < excerpt.dims.size(); ++d) {
        const int64_t along = excerpt.dims[d];
        if (along < 0) continue;
        into.box.offset[along] += common->offset[d] - excerpt.box.offset[d];
        into.box.shape[along] = common->shape[d];
        into.strides[along] = packed.strides[d];
      }
      SK_RETURN_IF_ERROR(excerpt.source.Request(into, false, requests));
    }
    out += packed.bytes();
  }
  return absl::OkStatus();
}

absl::Status RefuseObjectsOfTensors(const Catalog& catalog, Format format) {
  std::vector<std::string> names;
  for (const Entry& entry : catalog.entries) {
    const Path& path = entry.path;
    if (entry.kind == EntryKind::kValue && path.size() > 1 && path.back() == Key(kClassKey)) {
      names.push_back(Quoted(Path(path.begin(), path.end() - 1)));
    }
  }
  if (names.empty()) return absl::OkStatus();
  return absl::UnimplementedError(absl::StrCat(
      "the format ", Quoted(ToString(format)), " has no place for an object that is made of ",
      "tensors, as a quantized or sparse tensor is: ", ListSome(names),
      ". Make it a plain tensor first, or `drop` its key '", kClassKey, "' to write its parts"));
}

absl::Status CheckForConversion(const ExportOptions& options) {
  if (!options.fail_on_differing && options.replica_check == ExportOptions().replica_check) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      "`replica_check` and `fail_on_differing` are for a live state, not for a conversion");
}

}  // namespace shardkeep
