#include "shardkeep/cli/listing.h"

#include <algorithm>
#include <array>
#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "shardkeep/base/text.h"
#include "shardkeep/dcp/load/source/leaf_ref.h"
#include "shardkeep/planner/path_tree.h"

namespace shardkeep::cli {
namespace {

constexpr int64_t kLargestShownValue = 64 << 10;
constexpr size_t kValueWidth = 72;
constexpr size_t kWidestColumn = 60;

// Returns the width of UTF-8 text on a terminal, counting one cell for each character.
size_t Width(const std::string& text) {
  return std::ranges::count_if(text, [](unsigned char c) { return (c & 0xC0) != 0x80; });
}

class TreePrinter {
 public:
  TreePrinter(const Listing& listing, const InspectScope& scope)
      : listing_(listing),
        listed_(listing.inspection.listed),
        catalog_(listing.checkpoint.catalog()),
        has_totals_(scope.depth || !scope.keys.empty()) {
    for (size_t k = 0; k < listed_.size(); ++k) {
      // A depth counts the parts of a dotted name, even those within one key of a state_dict.
      const std::vector<std::string> parts = absl::StrSplit(listed_[k].key, '.');
      const Path path = scope.depth ? Path(parts.begin(), parts.end())
                                    : catalog_.entries[listed_[k].entries[0]].path;
      keys_at_[tree_.Insert(path)].push_back(k);
    }
    AddChildren(PathTree::kRoot, "");
  }

  std::string Text() const {
    std::array<size_t, 3> widths{};
    for (const Row& row : rows_) {
      for (size_t c = 0; c + 1 < row.size(); ++c) {
        widths[c] = std::clamp(Width(row[c]), widths[c], kWidestColumn);
      }
    }
    std::string text;
    for (const Row& row : rows_) {
      for (size_t c = 0; c + 1 < row.size(); ++c) {
        const std::string padding(widths[c] - std::min(widths[c], Width(row[c])), ' ');
        absl::StrAppend(&text, c == 2 ? padding + row[c] : row[c] + padding, "  ");
      }
      text += row.back();
      text.resize(text.find_last_not_of(' ') + 1);
      text += '\n';
    }
    return text;
  }

 private:
  // The cells of one line. A tensor has its name, type, size, and its layout or its statistics. A
  // group has its counts in place of a type. Any other leaf has its name and one description.
  using Row = std::vector<std::string>;

  const std::vector<size_t>& KeysAt(int node) const {
    static const std::vector<size_t> none;
    const auto found = keys_at_.find(node);
    return found == keys_at_.end() ? none : found->second;
  }

  void AddChildren(int node, const std::string& indent) {
    const PathTree::Children& children = tree_[node].children;
    for (const int child : children) {
      // A name may be that of keys and of a group too, and then has several rows.
      size_t rows_left = KeysAt(child).size() + (tree_[child].children.empty() ? 0 : 1);
      std::string name;
      std::string deeper;
      const auto begin_row = [&] {
        const bool last = --rows_left == 0 && child == children.back();
        name = absl::StrCat(indent, last ? "└─ " : "├─ ", Printable(tree_[child].key.Text()));
        deeper = indent + (last ? "   " : "│  ");
      };
      for (const size_t k : KeysAt(child)) {
        begin_row();
        AddKey(listed_[k], name, deeper);
      }
      if (tree_[child].children.empty()) continue;
      begin_row();
      if (const std::optional<State> values = Folded(child)) {
        rows_.push_back({name, ToString(*values)});
        continue;
      }
      std::vector<int> entries;
      if (has_totals_) CollectEntries(child, entries);
      rows_.push_back(has_totals_ ? GroupRow(name, entries) : Row{name});
      AddChildren(child, deeper);
    }
  }

  void CollectEntries(int node, std::vector<int>& entries) const {
    for (const int child : tree_[node].children) {
      for (const size_t k : KeysAt(child))
        std::ranges::copy(listed_[k].entries, std::back_inserter(entries));
      CollectEntries(child, entries);
    }
  }

  Row GroupRow(const std::string& name, const std::vector<int>& entries) const {
    const auto [tensors, values, bytes, stats] = listing_.inspection.TotalsOf(entries);
    return {name,
            absl::StrCat(tensors > 0 ? Counted(tensors, "tensor") : "",
                         tensors > 0 && values > 0 ? ", " : "",
                         values > 0 ? Counted(values, "value") : ""),
            tensors > 0 || bytes > 0 ? HumanBytes(bytes) : "", stats ? Describe(*stats) : ""};
  }

  void AddKey(const ListedKey& key, const std::string& name, const std::string& indent) {
    if (key.is_group) return rows_.push_back(GroupRow(name, key.entries));
    AddLeaf(key.entries[0], rows_.emplace_back(Row{name}));
    const std::span<const TensorStats> parts = listing_.inspection.PartsOf(key.entries[0]);
    for (const TensorStats& part : parts) {
      rows_.push_back({absl::StrCat(indent, &part == &parts.back() ? "└─ " : "├─ ",
                                    Printable(part.key.substr(key.key.size()))),
                       "", "", Describe(part.stats)});
    }
  }

  // Returns the node's children as one map if they are just a few short plain values, which read
  // better on one line.
  std::optional<State> Folded(int node) const {
    Map map;
    for (const int child : tree_[node].children) {
      if (KeysAt(child).size() != 1 || !tree_[child].children.empty()) return std::nullopt;
      const int entry = listed_[KeysAt(child)[0]].entries[0];
      if (!listing_.values[entry] || catalog_.entries[entry].differs()) return std::nullopt;
      map[tree_[child].key] = listing_.values[entry].value_or(State());
    }
    State folded = std::move(map);
    if (Width(ToString(folded)) > 2 * kValueWidth) return std::nullopt;
    return folded;
  }

  void AddLeaf(int e, Row& row) const {
    const Entry& entry = catalog_.entries[e];
    const std::string placing = Placing(listing_.checkpoint, e);
    if (entry.kind == EntryKind::kTensor) {
      row.insert(row.end(), {Describe(entry), HumanBytes(entry.bytes()), placing});
      const std::vector<TensorStats>& stats = listing_.inspection.stats[e];
      if (stats.empty() || entry.differs()) return;
      row.back() = Describe(stats[0].stats) + (entry.tied_to >= 0 ? "  (" + placing + ")" : "");
    } else if (entry.kind == EntryKind::kPerRank) {
      const int64_t bytes = listing_.inspection.TotalsOf({e}).bytes;
      if (bytes > 0) row.insert(row.end(), {"", HumanBytes(bytes)});
      row.push_back("per rank: " + placing);
    } else {
      const std::optional<State>& value = listing_.values[e];
      row.push_back(value ? Shortened(ToString(*value), kValueWidth) : Describe(entry));
      if (entry.differs()) absl::StrAppend(&row.back(), "  (", placing, ")");
    }
  }

  const Listing& listing_;
  const std::vector<ListedKey>& listed_;
  const Catalog& catalog_;
  // Whether the nodes above the keys show the sums of what lies under them.
  bool has_totals_;
  PathTree tree_;
  // The positions in `listed_` of the keys at a node. Different paths may have one dotted name.
  std::map<int, std::vector<size_t>> keys_at_;
  std::vector<Row> rows_;
};

}  // namespace

Listing Listing::Of(const Inspection& inspection) {
  CheckpointReader& checkpoint = *inspection.checkpoint;
  const std::vector<Entry>& entries = checkpoint.catalog().entries;
  Listing listing{inspection, checkpoint, std::vector<std::optional<State>>(entries.size())};
  std::vector<LeafRef> small;
  for (const ListedKey& key : inspection.listed) {
    const int e = key.entries[0];
    if (key.is_group || entries[e].kind != EntryKind::kValue) continue;
    const LeafRef stored = LeafRef::Of(checkpoint, e, 0);
    const absl::StatusOr<Extent> extent = stored.Locate();
    listing.local_error.Update(extent.status());
    if (extent.ok() && extent->size <= kLargestShownValue) small.push_back(stored);
  }
  absl::StatusOr<std::vector<State>> values = ReadValues(small);
  listing.local_error.Update(values.status());
  for (size_t i = 0; values.ok() && i < small.size(); ++i) {
    listing.values[small[i].entry] = std::move((*values)[i]);
  }
  return listing;
}

std::string Headline(const CheckpointReader& checkpoint) {
  const CheckpointReader::Summary& summary = checkpoint.summary();
  const std::vector<Entry>& entries = summary.catalog.entries;
  int64_t tensor_bytes = 0;
  for (const Entry& entry : entries) tensor_bytes += entry.tied_to < 0 ? entry.bytes() : 0;
  int64_t file_bytes = 0;
  for (const CheckpointReader::File& file : summary.stored_files()) file_bytes += file.size;
  const int64_t tensors = std::ranges::count(entries, EntryKind::kTensor, &Entry::kind);
  return absl::StrCat(
      summary.format == "native"  ? "checkpoint of " + Counted(summary.catalog.world_size, "rank")
      : summary.format == "hf"    ? "Hugging Face folder"
      : summary.format == "dcp"   ? "DCP checkpoint"
      : summary.format == "torch" ? "torch.save checkpoint"
                                  : "safetensors file",
      ", ", Counted(tensors, "tensor"), " (", HumanBytes(tensor_bytes), ") and ",
      Counted(std::ssize(entries) - tensors, "value"), " in ",
      Counted(std::ssize(summary.stored_files()), "file"), " (", HumanBytes(file_bytes), ")");
}

bool IsPlacedByFile(const CheckpointReader& checkpoint, const Entry& entry) {
  const std::string& format = checkpoint.summary().format;
  // The files of a trainer's parts all stand for rank 0.
  const bool has_parts = format == "torch" && checkpoint.summary().stored_files().size() > 1;
  return format != "native" && format != "dcp" && !has_parts &&
         checkpoint.catalog().world_size == 1 && entry.copies->layouts[0].is_whole();
}

std::string Placing(const CheckpointReader& checkpoint, int e) {
  const CheckpointReader::Summary& summary = checkpoint.summary();
  const Entry& entry = summary.catalog.entries[e];
  const std::vector<Layout>& layouts = entry.copies->layouts;
  if (entry.tied_to >= 0)
    return "tied to " + Printable(Dotted(summary.catalog.entries[entry.tied_to].path));
  if (IsPlacedByFile(checkpoint, entry))
    return Printable(summary.files[layouts[0].lowest_rank()].name);
  if (entry.kind != EntryKind::kPerRank && !entry.differs()) return ToString(layouts[0]);
  std::vector<int> ranks;
  ranks.reserve(layouts.size());
  for (const Layout& layout : layouts) ranks.push_back(layout.lowest_rank());
  if (entry.kind == EntryKind::kPerRank) return RankList(ranks);
  return absl::StrCat(layouts.size(), " copies that differ, from ", RankList(ranks));
}

std::string Describe(const Stats& stats) {
  std::vector<std::string> parts;
  if (stats.finite > 0) {
    parts.push_back(absl::StrFormat("min %-10.4g  max %-10.4g  mean %-10.4g  norm %.4g", stats.min,
                                    stats.max, stats.mean(), stats.norm()));
  }
  if (stats.nans > 0) parts.push_back(absl::StrCat(stats.nans, " NaN"));
  if (stats.infs > 0) parts.push_back(absl::StrCat(stats.infs, " inf"));
  return parts.empty() ? "no elements" : absl::StrJoin(parts, "  ");
}

std::string ListingAsTree(const Listing& listing, const std::string& path,
                          const InspectScope& scope) {
  return absl::StrCat(Printable(path), ": ", Headline(listing.checkpoint), "\n",
                      TreePrinter(listing, scope).Text());
}

}  // namespace shardkeep::cli
