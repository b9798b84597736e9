// Defines Diff, which dcp/tools.h declares for users, the Python binding and the command line.
// Every rank compares the structure and the plain values of the two checkpoints, and the ranks
// share out the tensors.
#include <algorithm>
#include <array>
#include <deque>
#include <map>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/dcp/load/match/saved_keys.h"
#include "shardkeep/dcp/load/source/open_checkpoints.h"
#include "shardkeep/dcp/load/source/tensor_comparison.h"
#include "shardkeep/dcp/tools.h"

namespace shardkeep {
namespace {

// One side of a comparison: the catalog of a checkpoint or, if `holder` is set, the catalog of that
// copy of a per-rank entry.
struct Side {
  CheckpointReader* checkpoint = nullptr;
  const Catalog* catalog = nullptr;
  std::optional<LeafRef> holder;

  LeafRef At(int entry, int copy) const {
    return holder ? holder->Inside(*catalog, entry) : LeafRef::Of(*checkpoint, entry, copy);
  }
};

std::string Brief(const State& value) { return Shortened(ToString(value), 60); }

Dims PositionOf(int64_t element, const Dims& shape) {
  Dims position = RowMajorStrides(shape);
  for (size_t d = 0; d < shape.size(); ++d) position[d] = element / position[d] % shape[d];
  return position;
}

using Atoms = std::map<std::string, const State*>;

// Splits a plain value into its innermost items, and adds them to `atoms` by dotted name. Tools
// differ in how far they take a plain value apart, and this function goes further than any.
void TakeApart(const std::string& name, const State& value, Atoms& atoms) {
  const auto* typed = value.As<Typed>();
  const bool has_pairs = typed != nullptr && typed->parts.size() == 1 &&
                         typed->parts[0].items() != nullptr &&
                         (typed->type == "Counter" || typed->type == "OrderedDict");
  if (const Map* map = value.As<Map>(); map != nullptr && !map->empty()) {
    for (const auto& [key, item] : *map) TakeApart(name + "." + key.Text(), item, atoms);
  } else if (const List* list = value.As<List>(); list != nullptr && !list->items.empty()) {
    for (size_t i = 0; i < list->items.size(); ++i)
      TakeApart(absl::StrCat(name, ".", i), list->items[i], atoms);
  } else if (has_pairs && !typed->parts[0].items()->empty()) {
    for (const State& pair : *typed->parts[0].items()) {
      if (pair.items() == nullptr || pair.items()->size() != 2) continue;
      const State& key = pair.items()->front();
      TakeApart(
          name + "." + (key.As<std::string>() != nullptr ? *key.As<std::string>() : ToString(key)),
          pair.items()->back(), atoms);
    }
  } else {
    atoms[name] = &value;
  }
}

class Differ {
 public:
  // Compares the structure of two sides, and lists the values and tensors that CompareValues and
  // CompareTensors are to compare. `base` is the name that the sides' keys lie under.
  absl::Status Pair(const Side& first, const Side& second, const std::string& base) {
    const auto name = [&](const Entry& entry) {
      return absl::StrCat(base, base.empty() || entry.path.empty() ? "" : ".", Dotted(entry.path));
    };
    SK_ASSIGN_OR_RETURN(SavedKeys keys, SavedKeys::Make(*second.catalog));
    std::vector<const Path*> paths;
    paths.reserve(first.catalog->entries.size());
    for (const Entry& entry : first.catalog->entries) paths.push_back(&entry.path);
    const std::vector<int> matches = keys.Match(paths);
    std::vector<bool> matched(second.catalog->entries.size(), false);
    for (int e = 0; e < std::ssize(matches); ++e) {
      const std::string key = name(first.catalog->entries[e]);
      if (matches[e] < 0) {
        NoteAlone(0, first, e, key);
        continue;
      }
      matched[matches[e]] = true;
      if (!first.holder) ++report_.compared;
      SK_RETURN_IF_ERROR(PairEntries(first, e, second, matches[e], key));
    }
    for (size_t e = 0; e < matched.size(); ++e) {
      if (matched[e]) continue;
      NoteAlone(1, second, static_cast<int>(e), name(second.catalog->entries[e]));
    }
    return absl::OkStatus();
  }

  absl::Status CompareValues() {
    SK_ASSIGN_OR_RETURN(const std::vector<State> firsts, ReadValues(first_values_));
    SK_ASSIGN_OR_RETURN(const std::vector<State> seconds, ReadValues(second_values_));
    for (size_t i = 0; i < firsts.size(); ++i) {
      if (firsts[i] != seconds[i]) Note(value_keys_[i], Brief(firsts[i]), Brief(seconds[i]));
    }
    return DropSplitValueDifferences();
  }

  // Collective. Compares the listed tensors, and returns the finished report.
  absl::StatusOr<DiffReport> CompareTensors(Operation& operation) {
    const auto compare = [&] {
      return FirstDifferences(tensors_, operation.workers(), operation.rank(), operation.size());
    };
    SK_ASSIGN_OR_RETURN(std::vector<int64_t> mine, operation.WorkWithResult(compare));
    const auto earliest = [&](const Grouped<std::vector<int64_t>>& ranks) {
      for (const std::vector<int64_t>& theirs : ranks.distinct) {
        for (size_t i = 0; i < mine.size(); ++i) mine[i] = std::min(mine[i], theirs[i]);
      }
      return mine;
    };
    SK_ASSIGN_OR_RETURN(const auto elements,
                        operation.DistinctRound<std::vector<int64_t>>(mine, earliest));
    for (size_t i = 0; i < elements.size(); ++i) {
      if (elements[i] == kNoDifference) continue;
      report_.differences.push_back(
          {tensor_keys_[i],
           "first differs at " + ToString(PositionOf(elements[i], tensors_[i].box.shape))});
    }
    return std::move(report_);
  }

 private:
  void Note(const std::string& key, const std::string& first, const std::string& second) {
    report_.differences.push_back(
        {key, absl::StrCat(first, " in the first, ", second, " in the second")});
  }

  void NoteAlone(int which, const Side& side, int entry, const std::string& key) {
    if (side.catalog->entries[entry].kind == EntryKind::kValue &&
        !side.catalog->entries[entry].differs()) {
      alone_[which].values.push_back(side.At(entry, 0));
      alone_[which].differences.push_back(report_.differences.size());
    }
    report_.differences.push_back({key, which == 0 ? "only in the first" : "only in the second"});
  }

  // Removes the differences that arise only because one side stores a plain value whole and the
  // other in parts.
  absl::Status DropSplitValueDifferences() {
    if (alone_[0].values.empty() || alone_[1].values.empty()) return absl::OkStatus();
    std::vector<Difference>& differences = report_.differences;
    std::array<std::vector<State>, 2> values;
    std::array<Atoms, 2> all;
    for (const int side : {0, 1}) {
      SK_ASSIGN_OR_RETURN(values[side], ReadValues(alone_[side].values));
      for (size_t i = 0; i < values[side].size(); ++i) {
        TakeApart(differences[alone_[side].differences[i]].key, values[side][i], all[side]);
      }
    }
    for (const int side : {0, 1}) {
      const auto is_shared = [&](const Atoms::value_type& atom) {
        const auto other = all[1 - side].find(atom.first);
        return other != all[1 - side].end() && *other->second == *atom.second;
      };
      for (size_t i = 0; i < values[side].size(); ++i) {
        Difference& difference = differences[alone_[side].differences[i]];
        Atoms own;
        TakeApart(difference.key, values[side][i], own);
        if (std::ranges::all_of(own, is_shared)) difference.detail.clear();
      }
    }
    std::erase_if(differences,
                  [](const Difference& difference) { return difference.detail.empty(); });
    return absl::OkStatus();
  }

  absl::Status PairEntries(const Side& first, int a, const Side& second, int b,
                           const std::string& key) {
    const Entry& left = first.catalog->entries[a];
    const Entry& right = second.catalog->entries[b];
    if (Describe(left) != Describe(right)) {
      Note(key, Describe(left), Describe(right));
      return absl::OkStatus();
    }
    const auto copies = std::ssize(left.copies->layouts);
    if (copies != std::ssize(right.copies->layouts)) {
      Note(key, "copies from " + Counted(copies, "rank"),
           absl::StrCat(right.copies->layouts.size()));
      return absl::OkStatus();
    }
    if (left.copies->keys != right.copies->keys) {
      report_.differences.push_back({key, "saved under different per-rank keys"});
      return absl::OkStatus();
    }
    for (int copy = 0; copy < copies; ++copy) {
      const int rank = left.copies->layouts[copy].lowest_rank();
      const bool several = copies > 1 || left.kind == EntryKind::kPerRank;
      SK_RETURN_IF_ERROR(PairCopies(first.At(a, copy), second.At(b, copy),
                                    several ? absl::StrCat(key, "[rank ", rank, "]") : key));
    }
    return absl::OkStatus();
  }

  absl::Status PairCopies(const LeafRef& first, const LeafRef& second, const std::string& key) {
    if (first.leaf->kind == EntryKind::kTensor) {
      tensors_.push_back({first, second, Box::Whole(first.leaf->shape)});
      tensor_keys_.push_back(key);
    } else if (first.leaf->kind == EntryKind::kValue) {
      first_values_.push_back(first);
      second_values_.push_back(second);
      value_keys_.push_back(key);
    } else {
      SK_ASSIGN_OR_RETURN(const Side left, Enter(first));
      SK_ASSIGN_OR_RETURN(const Side right, Enter(second));
      return Pair(left, right, key);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Side> Enter(const LeafRef& holder) {
    SK_ASSIGN_OR_RETURN(subtrees_.emplace_back(), holder.ReadSubtree());
    return Side{holder.checkpoint, &subtrees_.back(), holder};
  }

  DiffReport report_;
  std::deque<Catalog> subtrees_;
  std::vector<Comparison> tensors_;
  std::vector<std::string> tensor_keys_;
  std::vector<LeafRef> first_values_;
  std::vector<LeafRef> second_values_;
  std::vector<std::string> value_keys_;
  // The plain values that only one side has, and the position of each in `report_.differences`.
  struct Alone {
    std::vector<LeafRef> values;
    std::vector<size_t> differences;
  };
  std::array<Alone, 2> alone_;
};

}  // namespace

absl::StatusOr<DiffReport> Diff(const Location& first, const Location& second,
                                const ToolOptions& options) {
  DiffReport report;
  const auto diff = [&](Operation& operation, Checkpoints& both) -> absl::Status {
    Differ differ;
    SK_RETURN_IF_ERROR(operation.Work([&] {
      SK_RETURN_IF_ERROR(differ.Pair({both[0].get(), &both[0]->catalog()},
                                     {both[1].get(), &both[1]->catalog()}, ""));
      return differ.CompareValues();
    }));
    SK_ASSIGN_OR_RETURN(report, differ.CompareTensors(operation));
    for (const auto& checkpoint : both)
      SK_RETURN_IF_ERROR(ConfirmReads(operation, *checkpoint, true));
    return operation.Barrier();
  };
  SK_RETURN_IF_ERROR((ReadingCall{"Diff", {first, second}}.Run(options.comm, options.run, diff)));
  return report;
}

}  // namespace shardkeep
