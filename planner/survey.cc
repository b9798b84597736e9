#include "shardkeep/planner/survey.h"

#include <algorithm>
#include <deque>

#include "absl/container/flat_hash_set.h"
#include "absl/container/node_hash_set.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/planner/path_tree.h"
#include "shardkeep/planner/proto_convert.h"
#include "shardkeep/proto/calls.pb.h"

namespace shardkeep {
namespace {

// How one group of ranks holds a leaf. A group is the ranks that sent the same Description::common.
struct Claim {
  int group = 0;
  const MeshLayout* on_mesh = nullptr;
  bool irregular = false;
  // The number of the Draft that the leaf is tied to on these ranks, or -1.
  int tied_to = -1;
};

// Everything that the ranks said about one path.
struct Draft {
  Entry entry;
  int node = 0;
  bool only_empty_containers = true;
  // Whether the path is no leaf after all, because other ranks have entries under it.
  bool dropped = false;
  absl::InlinedVector<Claim, 1> claims;
  // The irregular boxes and the per-rank keys from each rank's Description::particulars, ordered by
  // rank.
  std::vector<Piece> pieces;
  std::vector<std::pair<int, int64_t>> keys;
  // The draft's position in Survey::entries, or -1 while it has none.
  int position = -1;
};

class Merger {
 public:
  explicit Merger(const Grouped<std::string>& common)
      : common_(common), members_(common.distinct.size()), drafts_of_(common.distinct.size()) {
    for (int rank = 0; rank < world_size(); ++rank) members_[common.group_of[rank]].push_back(rank);
  }

  absl::StatusOr<Survey> Run(const Grouped<std::string>& particulars) {
    for (int group = 0; group < std::ssize(members_); ++group) SK_RETURN_IF_ERROR(AddGroup(group));
    for (int rank = 0; rank < world_size(); ++rank) {
      const std::string& own = particulars.distinct[particulars.group_of[rank]];
      if (!own.empty()) SK_RETURN_IF_ERROR(AddParticulars(rank, own));
    }
    for (const Draft& draft : drafts_) {
      PathTree::Node& node = tree_[draft.node];
      if (draft.only_empty_containers && !node.children.empty()) node.leaf = PathTree::kNone;
    }
    SK_RETURN_IF_ERROR(
        Within("the ranks disagree on the structure of the state", tree_.Validate()));

    if (members_.size() > 1) FindHolders();

    Survey survey{
        .world_size = world_size(), .notes = std::move(notes_), .has_pickles = has_pickles_};
    for (Draft& draft : drafts_) draft.dropped = tree_[draft.node].leaf == PathTree::kNone;
    tree_ = PathTree();
    survey.entries.reserve(drafts_.size());
    for (Draft& draft : drafts_) {
      if (draft.dropped) continue;
      auto distribution = DistributionOf(draft);
      if (!distribution.ok()) return Within(Quoted(draft.entry.path), distribution.status());
      draft.entry.tied_to = TieOf(draft, distribution->get(), survey);
      if (draft.entry.kind == EntryKind::kPerRank) SetPerRankCopies(**distribution, draft);
      draft.position = static_cast<int>(survey.entries.size());
      survey.entries.push_back(std::move(draft.entry));
      survey.distributions.push_back(*std::move(distribution));
    }
    return survey;
  }

 private:
  using DistributionPtr = std::shared_ptr<const Distribution>;

  int world_size() const { return static_cast<int>(common_.group_of.size()); }

  absl::Status AddGroup(int group) {
    google::protobuf::Arena arena;
    auto& in = NewMessage<proto::Description>(arena);
    SK_RETURN_IF_ERROR(Parse(common_.distinct[group], "a description", in));
    SK_ASSIGN_OR_RETURN(const std::vector<Mesh> meshes, MeshesFromProto(in.meshes()));
    std::vector<const MeshLayout*> layouts;
    for (const proto::MeshLayout& stored : in.layouts()) {
      SK_ASSIGN_OR_RETURN(MeshLayout layout, MeshLayoutFromProto(stored, meshes));
      layouts.push_back(&*layouts_.insert(std::move(layout)).first);
    }
    has_pickles_ |= in.has_pickles();
    SK_ASSIGN_OR_RETURN(std::vector<Note> notes, NotesFromProto(in.notes()));
    for (Note& note : notes) {
      if (noted_.emplace(note.path, note.topic, note.value).second) {
        notes_.push_back(std::move(note));
      }
    }
    for (int i = 0; i < in.entries_size(); ++i) {
      SK_ASSIGN_OR_RETURN(Entry entry, LeafFromProto(in.entries(i)));
      SK_ASSIGN_OR_RETURN(const int number, DraftOf(std::move(entry), group));
      const auto holding = in.holdings(i);
      Draft& draft = drafts_[number];
      draft.only_empty_containers &= holding == proto::Description::EMPTY_CONTAINER;
      draft.claims.push_back({
          .group = group,
          .on_mesh = holding == proto::Description::ON_MESH ? layouts[in.layout_of(i)] : nullptr,
          .irregular = holding == proto::Description::BOXES,
          .tied_to = in.tied_to(i) < 0 ? -1 : drafts_of_[group][in.tied_to(i)],
      });
      drafts_of_[group].push_back(number);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<int> DraftOf(Entry entry, int group) {
    const int node = tree_.Insert(entry.path);
    int& number = tree_[node].leaf;
    if (number == PathTree::kNone) {
      number = static_cast<int>(drafts_.size());
      drafts_.push_back({.entry = std::move(entry), .node = node});
      return number;
    }
    const Draft& draft = drafts_[number];
    if (entry.kind != draft.entry.kind || entry.dtype != draft.entry.dtype ||
        entry.shape != draft.entry.shape) {
      return absl::InvalidArgumentError(absl::StrCat(
          "the ranks disagree on ", Quoted(entry.path), ": it is ", Describe(draft.entry),
          " on rank ", members_[draft.claims[0].group][0], " and ", Describe(entry), " on rank ",
          members_[group][0], ". Describe shards with a DTensor, and wrap state that is each ",
          "rank's own in PerRank"));
    }
    return number;
  }

  absl::Status AddParticulars(int rank, const std::string& bytes) {
    proto::Particulars in;
    SK_RETURN_IF_ERROR(Parse(bytes, "a description", in));
    const std::vector<int>& draft_of = drafts_of_[common_.group_of[rank]];
    int position = 0;
    for (const int leaf : in.box_leaves()) {
      Draft& draft = drafts_[draft_of[leaf]];
      SK_ASSIGN_OR_RETURN(Box box, TakeBox(in.box_offsets(), in.box_extents(),
                                           static_cast<int>(draft.entry.shape.size()), position));
      draft.pieces.push_back({rank, std::move(box)});
    }
    for (int i = 0; i < in.keys_size(); ++i) {
      drafts_[draft_of[in.keyed_leaves(i)]].keys.emplace_back(rank, in.keys(i));
    }
    return absl::OkStatus();
  }

  // Sets Entry::holders of each leaf that only some ranks have, if all have its top-level key.
  void FindHolders() {
    absl::flat_hash_map<Key, absl::flat_hash_set<int>> groups_with;
    for (const Draft& draft : drafts_) {
      if (draft.entry.path.empty()) continue;
      for (const Claim& claim : draft.claims) groups_with[draft.entry.path[0]].insert(claim.group);
    }
    absl::flat_hash_map<std::vector<int>, std::shared_ptr<const std::vector<int>>> known;
    for (Draft& draft : drafts_) {
      if (draft.claims.size() == members_.size() || draft.entry.path.empty() ||
          groups_with[draft.entry.path[0]].size() < members_.size()) {
        continue;
      }
      std::vector<int> groups;
      for (const Claim& claim : draft.claims) groups.push_back(claim.group);
      auto& holders = known[groups];
      if (holders == nullptr) {
        std::vector<int> ranks;
        for (const int group : groups)
          std::ranges::copy(members_[group], std::back_inserter(ranks));
        std::ranges::sort(ranks);
        holders = std::make_shared<const std::vector<int>>(std::move(ranks));
      }
      draft.entry.holders = holders;
    }
  }

  // Returns the distribution of a leaf. Tensors that are held alike share one distribution, which
  // is worked out once.
  absl::StatusOr<DistributionPtr> DistributionOf(Draft& draft) {
    if (std::ranges::none_of(draft.claims, &Claim::irregular)) {
      if (DistributionPtr regular = RegularDistributionOf(draft)) return regular;
    }
    for (const Claim& claim : draft.claims) {
      if (claim.irregular) continue;
      for (const int rank : members_[claim.group]) {
        for (Box& box : RegularBoxes(claim.on_mesh, draft.entry.shape, rank)) {
          draft.pieces.push_back({rank, std::move(box)});
        }
      }
    }
    if (draft.claims.size() > 1) std::ranges::stable_sort(draft.pieces, {}, &Piece::rank);
    DistributionPtr& known = irregular_[std::pair(draft.entry.shape, draft.pieces)];
    if (known == nullptr) {
      SK_ASSIGN_OR_RETURN(Distribution found,
                          IrregularDistribution(draft.entry.shape, draft.pieces));
      known = std::make_shared<const Distribution>(std::move(found));
    }
    return known;
  }

  DistributionPtr RegularDistributionOf(const Draft& draft) {
    ClaimSet claims;
    for (const Claim& claim : draft.claims) claims.emplace_back(claim.group, claim.on_mesh);
    const auto [known, added] = regular_.try_emplace(claims);
    if (!added) return known->second;

    std::vector<Holders> holders;
    Interner<const MeshLayout*> numbers;
    for (const auto& [group, on_mesh] : claims) {
      const auto [number, first] = numbers.Add(on_mesh);
      if (first) holders.push_back({on_mesh, {}});
      std::ranges::copy(members_[group], std::back_inserter(holders[number].ranks));
    }
    if (std::optional<Distribution> found = RegularDistribution(holders)) {
      known->second = std::make_shared<const Distribution>(*std::move(found));
    }
    return known->second;
  }

  // Returns the entry that `draft` is tied to on every rank that holds any of its elements, or -1.
  // A rank with an empty shard cannot tell whether two tensors are one, so it is not asked.
  int TieOf(const Draft& draft, const Distribution* distribution, const Survey& survey) const {
    const int target = std::ranges::max(draft.claims, {}, &Claim::tied_to).tied_to;
    const int position = target < 0 ? -1 : drafts_[target].position;
    if (position < 0 || survey.entries[position].tied_to >= 0 ||
        survey.distributions[position].get() != distribution) {
      return -1;
    }
    for (const Claim& claim : draft.claims) {
      if (claim.tied_to == target) continue;
      for (const int rank : members_[claim.group]) {
        const bool holds = claim.irregular
                               ? std::ranges::binary_search(draft.pieces, rank, {}, &Piece::rank)
                               : !RegularBoxes(claim.on_mesh, draft.entry.shape, rank).empty();
        if (holds) return -1;
      }
    }
    return position;
  }

  static void SetPerRankCopies(const Distribution& distribution, Draft& draft) {
    auto copies = std::make_shared<Copies>();
    auto given = draft.keys.begin();
    for (const Candidate& candidate : distribution.candidates) {
      const int rank = candidate.layout.lowest_rank();
      copies->layouts.push_back(candidate.layout);
      copies->keys.push_back(given != draft.keys.end() && given->first == rank ? (given++)->second
                                                                               : rank);
    }
    draft.entry.copies = std::move(copies);
  }

  using ClaimSet = absl::InlinedVector<std::pair<int, const MeshLayout*>, 2>;

  const Grouped<std::string>& common_;
  std::vector<std::vector<int>> members_;
  std::vector<std::vector<int>> drafts_of_;
  std::deque<Draft> drafts_;
  PathTree tree_;
  std::vector<Note> notes_;
  absl::flat_hash_set<std::tuple<Path, std::string, std::string>> noted_;
  bool has_pickles_ = false;
  absl::node_hash_set<MeshLayout> layouts_;
  absl::flat_hash_map<ClaimSet, DistributionPtr> regular_;
  absl::flat_hash_map<std::pair<Dims, std::vector<Piece>>, DistributionPtr> irregular_;
};

}  // namespace

absl::StatusOr<Survey> Survey::Merge(const Grouped<std::string>& common,
                                     const Grouped<std::string>& particulars) {
  return Merger(common).Run(particulars);
}

std::vector<Contested> Survey::FindContested() const {
  std::vector<Contested> contested;
  for (int e = 0; e < std::ssize(entries); ++e) {
    const Entry& entry = entries[e];
    if (entry.kind != EntryKind::kPerRank && entry.tied_to < 0 &&
        distributions[e]->copies().size() > 1) {
      contested.push_back({e, entry.path, entry.interchangeable, distributions[e]});
    }
  }
  return contested;
}

}  // namespace shardkeep
