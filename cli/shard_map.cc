#include "shardkeep/cli/shard_map.h"

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "shardkeep/base/text.h"
#include "shardkeep/cli/listing.h"

namespace shardkeep::cli {
namespace {

constexpr size_t kMostRows = 16;
constexpr size_t kMostColumns = 8;
constexpr size_t kMostListedRanks = 32;

// The rows or the columns of the grid.
struct Axis {
  // The tensor's dimension that runs along this axis, or -1 if the tensor has too few.
  int dim = -1;
  // The index ranges between the pieces' edges. An empty range stands for those that are left out
  // of a long axis, and is drawn as "...".
  std::vector<Range> spans;

  std::string Label(const Range& span) const {
    if (dim < 0) return "";
    return span.size() == 0 ? "..." : absl::StrCat(span.start, ":", span.stop);
  }
};

Axis AxisAlong(int dim, const std::vector<Piece>& pieces, size_t most) {
  if (dim < 0) return {dim, {{0, 1}}};
  std::set<int64_t> cuts;
  for (const Piece& piece : pieces) cuts.insert({piece.box.offset[dim], piece.box.Along(dim).stop});
  Axis axis{dim};
  for (auto cut = cuts.begin(); std::next(cut) != cuts.end(); ++cut) {
    axis.spans.push_back({*cut, *std::next(cut)});
  }
  if (axis.spans.size() > most) {
    axis.spans.erase(axis.spans.begin() + static_cast<int>(most) - 1, axis.spans.end() - 1);
    axis.spans[most - 2] = {};
  }
  return axis;
}

// Returns the dimensions for the rows and the columns. Dimensions that are cut are preferred, and
// the first uncut ones make up the two. -1 stands for a dimension that the tensor lacks.
std::pair<int, int> ChooseDims(const Dims& shape, const std::vector<Piece>& pieces) {
  std::vector<int> dims(shape.size());
  for (int d = 0; d < std::ssize(dims); ++d) dims[d] = d;
  std::ranges::stable_partition(dims, [&](int d) {
    return std::ranges::any_of(pieces,
                               [&](const Piece& piece) { return piece.box.shape[d] != shape[d]; });
  });
  if (dims.size() < 2) return {dims.empty() ? -1 : 0, -1};
  return {std::min(dims[0], dims[1]), std::max(dims[0], dims[1])};
}

std::string CellText(const Entry& entry, std::array<std::pair<int, Range>, 2> where) {
  Box cell = Box::Whole(entry.shape);
  for (const auto& [dim, span] : where) {
    if (span.size() == 0) return "...";
    if (dim < 0) continue;
    cell.offset[dim] = span.start;
    cell.shape[dim] = span.size();
  }
  std::set<int> ranks;
  for (const Piece& piece : PiecesToRead(entry, 0, cell)) ranks.insert(piece.rank);
  return Shortened(RankList({ranks.begin(), ranks.end()}), 20);
}

// Draws the grid of the entry's first copy, which consists of `pieces`.
std::string DrawGrid(const Entry& entry, const std::vector<Piece>& pieces) {
  const auto [row_dim, column_dim] = ChooseDims(entry.shape, pieces);
  const Axis rows = AxisAlong(row_dim, pieces, kMostRows);
  const Axis columns = AxisAlong(column_dim, pieces, kMostColumns);
  std::vector<std::string> cells;
  int margin = 0;
  int width = 0;
  for (const Range& row : rows.spans) {
    margin = std::max(margin, static_cast<int>(rows.Label(row).size()));
    for (const Range& column : columns.spans) {
      cells.push_back(CellText(entry, {{{row_dim, row}, {column_dim, column}}}));
      width = std::max({width, static_cast<int>(cells.back().size()),
                        static_cast<int>(columns.Label(column).size())});
    }
  }
  const auto rule = [&](const char* left, const char* middle, const char* right) {
    std::string line = std::string(margin + 3, ' ') + left;
    for (size_t c = 0; c < columns.spans.size(); ++c) {
      for (int i = 0; i < width + 2; ++i) line += "─";
      line += c + 1 < columns.spans.size() ? middle : right;
    }
    return line + "\n";
  };

  std::string text;
  if (entry.shape.size() > 2) {
    absl::StrAppend(&text, "  dimension ", row_dim, " down, dimension ", column_dim, " across\n");
  }
  if (column_dim >= 0) {
    text += std::string(margin + 2, ' ');
    for (const Range& column : columns.spans)
      absl::StrAppendFormat(&text, "   %-*s", width, columns.Label(column));
    text.erase(text.find_last_not_of(' ') + 1);
    text += "\n";
  }
  text += rule("┌", "┬", "┐");
  auto cell = cells.begin();
  for (const Range& row : rows.spans) {
    absl::StrAppendFormat(&text, "  %*s │", margin, rows.Label(row));
    for (size_t c = 0; c < columns.spans.size(); ++c)
      absl::StrAppendFormat(&text, " %-*s │", width, *cell++);
    text += "\n" + (cell == cells.end() ? rule("└", "┴", "┘") : rule("├", "┼", "┤"));
  }
  return text;
}

std::string ListRanks(const Entry& entry, const std::vector<Piece>& pieces) {
  std::map<int, std::pair<std::vector<std::string>, int64_t>> by_rank;
  for (const auto& [rank, box] : pieces) {
    by_rank[rank].first.push_back(ToString(box));
    by_rank[rank].second += box.Volume() * SizeOf(entry.dtype);
  }
  std::string text;
  size_t listed = 0;
  for (const auto& [rank, held] : by_rank) {
    if (listed++ == kMostListedRanks) {
      return absl::StrCat(text, "  and ", by_rank.size() - kMostListedRanks,
                          " more; --json lists all\n");
    }
    absl::StrAppend(&text, "  rank ", rank, ": ", ListSome(held.first), ", ",
                    HumanBytes(held.second), "\n");
  }
  return text;
}

}  // namespace

std::string DrawShardMap(const CheckpointReader& checkpoint, int e) {
  const Entry& entry = checkpoint.catalog().entries[e];
  std::string text = absl::StrCat(Printable(Dotted(entry.path)), ": ", Describe(entry), ", ",
                                  HumanBytes(entry.bytes()), ", ", Placing(checkpoint, e), "\n");
  if (IsPlacedByFile(checkpoint, entry) || entry.bytes() == 0) return text;
  for (int copy = 0; copy < std::ssize(entry.copies->layouts); ++copy) {
    const std::vector<Piece> pieces = PiecesToRead(entry, copy, Box::Whole(entry.shape));
    if (copy == 0) text += DrawGrid(entry, pieces);
    if (entry.differs()) absl::StrAppend(&text, "copy ", copy, "\n");
    text += ListRanks(entry, pieces);
  }
  return text;
}

}  // namespace shardkeep::cli
