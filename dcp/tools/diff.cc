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
#include "shardkeep/dcp/tools.h"
#include "shardkeep/dcp/tools/numbers.h"
#include "shardkeep/dcp/tools/tensor_pairs.h"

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

const char* OnlyIn(int side) { return side == 0 ? "only in the first" : "only in the second"; }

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
  explicit Differ(const DiffScope& scope) : scope_(scope), tensors_(scope) {}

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
    // For each side, a name under which both sides have each of its stored entries.
    std::array<std::map<int, std::string>, 2> common;
    for (int e = 0; scope_.stats && e < std::ssize(matches); ++e) {
      if (matches[e] < 0) continue;
      const std::string key = name(first.catalog->entries[e]);
      common[0].try_emplace(first.catalog->StoredAs(e), key);
      common[1].try_emplace(second.catalog->StoredAs(matches[e]), key);
    }
    const auto note_alone = [&](int which, const Side& side, int e) {
      const std::string key = name(side.catalog->entries[e]);
      const auto tie = common[which].find(side.catalog->StoredAs(e));
      if (tie == common[which].end()) return NoteAlone(which, side, e, key);
      report_.ties.push_back(
          {key, absl::StrCat(OnlyIn(which), ", where it is tied to ", Printable(tie->second))});
    };
    for (int e = 0; e < std::ssize(matches); ++e) {
      if (matches[e] < 0) {
        note_alone(0, first, e);
        continue;
      }
      matched[matches[e]] = true;
      if (!first.holder) ++report_.compared;
      SK_RETURN_IF_ERROR(
          PairEntries(first, e, second, matches[e], name(first.catalog->entries[e])));
    }
    for (int e = 0; e < std::ssize(matched); ++e) {
      if (!matched[e]) note_alone(1, second, e);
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
    SK_ASSIGN_OR_RETURN(std::vector<Difference> found, tensors_.Compare(operation));
    std::ranges::move(found, std::back_inserter(report_.differences));
    std::ranges::stable_sort(report_.differences, std::greater<>(), [](const Difference& one) {
      const Distance distance = one.distance.value_or(Distance());
      return std::tuple(!one.distance, distance.relative, distance.largest);
    });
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
    report_.differences.push_back({key, OnlyIn(which)});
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
    const bool can_measure = scope_.stats && left.kind == EntryKind::kTensor &&
                             right.kind == EntryKind::kTensor && left.shape == right.shape &&
                             CanMeasure(left.dtype, right.dtype);
    if (!can_measure && Describe(left) != Describe(right)) {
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
      tensors_.Add(first, second, key);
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

  DiffScope scope_;
  DiffReport report_;
  std::deque<Catalog> subtrees_;
  TensorPairs tensors_;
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
                                const ToolOptions& options, const DiffScope& scope) {
  DiffReport report;
  const auto diff = [&](Operation& operation, Checkpoints& both) -> absl::Status {
    Differ differ(scope);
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
  const ReadingCall call{"Diff", {first, second}, {{"`stats`", absl::StrCat(scope.stats)}}};
  SK_RETURN_IF_ERROR(call.Run(options.comm, options.run, diff));
  return report;
}

}  // namespace shardkeep
