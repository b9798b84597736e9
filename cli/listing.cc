#include "shardkeep/cli/listing.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"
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
  explicit TreePrinter(const Listing& listing)
      : listing_(listing), catalog_(listing.checkpoint.catalog()) {
    for (int e = 0; e < std::ssize(catalog_.entries); ++e) {
      tree_[tree_.Insert(catalog_.entries[e].path)].leaf = e;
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
      absl::StrAppend(&text, row.back(), "\n");
    }
    return text;
  }

 private:
  // The cells of one line. A tensor has its name, type, size and layout. Any other leaf has its
  // name and one description.
  using Row = std::vector<std::string>;

  void AddChildren(int node, const std::string& indent) {
    const PathTree::Children& children = tree_[node].children;
    for (const int child : children) {
      const bool last = child == children.back();
      Row& row = rows_.emplace_back(
          Row{absl::StrCat(indent, last ? "└─ " : "├─ ", Printable(tree_[child].key.Text()))});
      if (tree_[child].leaf != PathTree::kNone) {
        AddLeaf(tree_[child].leaf, row);
      } else if (const std::optional<State> values = Folded(child)) {
        row.push_back(ToString(*values));
      } else {
        AddChildren(child, indent + (last ? "   " : "│  "));
      }
    }
  }

  // Returns the node's children as one map if they are just a few short plain values, which read
  // better on one line.
  std::optional<State> Folded(int node) const {
    Map map;
    for (const int child : tree_[node].children) {
      const int entry = tree_[child].leaf;
      if (entry == PathTree::kNone || !listing_.values[entry] ||
          catalog_.entries[entry].differs()) {
        return std::nullopt;
      }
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
    } else if (entry.kind == EntryKind::kPerRank) {
      row.push_back("per rank: " + placing);
    } else {
      const std::optional<State>& value = listing_.values[e];
      row.push_back(value ? Shortened(ToString(*value), kValueWidth) : Describe(entry));
      if (entry.differs()) absl::StrAppend(&row.back(), "  (", placing, ")");
    }
  }

  const Listing& listing_;
  const Catalog& catalog_;
  PathTree tree_;
  std::vector<Row> rows_;
};

}  // namespace

Listing Listing::Of(CheckpointReader& checkpoint) {
  const std::vector<Entry>& entries = checkpoint.catalog().entries;
  Listing listing{checkpoint, std::vector<std::optional<State>>(entries.size())};
  std::vector<LeafRef> small;
  for (int e = 0; e < std::ssize(entries); ++e) {
    if (entries[e].kind != EntryKind::kValue) continue;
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

std::string ListingAsTree(const Listing& listing, const std::string& path) {
  return absl::StrCat(Printable(path), ": ", Headline(listing.checkpoint), "\n",
                      TreePrinter(listing).Text());
}

}  // namespace shardkeep::cli
