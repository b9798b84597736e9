#include "shardkeep/planner/distribution.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "shardkeep/base/interner.h"
#include "shardkeep/base/status.h"

namespace shardkeep {
namespace {

using Kind = Placement::Kind;

// Returns the copy that is held by one slice of the mesh: the ranks that have the coordinate
// `origin` on the assumed-replica axes.
Candidate SliceAt(const MeshLayout& layout, const Dims& origin) {
  Dims extents = layout.mesh.shape();
  Dims shape;
  std::vector<Placement> placements;
  std::vector<std::string> names;
  for (size_t axis = 0; axis < extents.size(); ++axis) {
    if (layout.placements[axis].kind == Kind::kAssumedReplica) {
      extents[axis] = 1;
      continue;
    }
    shape.push_back(extents[axis]);
    placements.push_back(layout.placements[axis]);
    if (!layout.mesh.axis_names().empty()) names.push_back(layout.mesh.axis_names()[axis]);
  }
  if (shape.empty()) {
    const int rank = layout.mesh.RankAt(origin);
    return {Layout(rank), {{rank}}};
  }

  std::vector<int> ranks;
  std::vector<Witness> witnesses;
  Dims step(extents.size(), 0);
  do {
    Dims coordinate = origin;
    for (size_t axis = 0; axis < step.size(); ++axis) coordinate[axis] += step[axis];
    ranks.push_back(layout.mesh.RankAt(coordinate));
    if (layout.ReplicaAt(coordinate) == 0) witnesses.push_back({ranks.back()});
  } while (NextCoordinate(extents, step));
  const Mesh mesh = shape.size() == extents.size()
                        ? layout.mesh
                        : Mesh(std::move(shape), std::move(ranks), std::move(names));
  return {Layout(MeshLayout{mesh, std::move(placements)}), std::move(witnesses)};
}

// Adds a copy for each slice of the mesh (see SliceAt) whose ranks are all among `ranks`. Returns
// false if only some ranks of a slice are.
bool AddSlices(const MeshLayout& layout, const std::vector<int>& ranks,
               std::vector<Candidate>& candidates) {
  const Dims assumed = layout.AxesOf(Kind::kAssumedReplica);
  absl::flat_hash_map<Dims, int64_t> holders_in;
  for (const int rank : ranks) {
    std::optional<Dims> origin = layout.mesh.CoordinateOf(rank);
    if (!origin) continue;
    for (size_t axis = 0; axis < assumed.size(); ++axis) (*origin)[axis] %= assumed[axis];
    ++holders_in[*origin];
  }
  for (const auto& [origin, count] : holders_in) {
    if (count != layout.mesh.size() / Volume(assumed)) return false;
    candidates.push_back(SliceAt(layout, origin));
  }
  return true;
}

bool HasDeclaredReplicas(const Candidate& candidate) {
  return candidate.layout.on_mesh() != nullptr && candidate.layout.on_mesh()->ReplicaCount() > 1;
}

// Adds each declared replica in `candidate` as a copy of its own, or else `candidate` itself.
void AddReplicas(const Candidate& candidate, std::vector<Candidate>& copies) {
  if (!HasDeclaredReplicas(candidate)) return copies.push_back(candidate);
  MeshLayout layout = *candidate.layout.on_mesh();
  std::ranges::replace(layout.placements, Replicate(), AssumedReplica());
  const Dims replicas = layout.AxesOf(Kind::kAssumedReplica);
  Dims origin(replicas.size(), 0);
  do {
    copies.push_back(SliceAt(layout, origin));
  } while (NextCoordinate(replicas, origin));
}

void SortByLowestRank(std::vector<Candidate>& candidates) {
  std::ranges::stable_sort(
      candidates, {}, [](const Candidate& candidate) { return candidate.layout.lowest_rank(); });
}

}  // namespace

std::optional<Distribution> RegularDistribution(const std::vector<Holders>& holders) {
  Distribution distribution;
  for (const auto& [on_mesh, ranks] : holders) {
    if (on_mesh == nullptr) {
      for (const int rank : ranks) distribution.candidates.push_back({Layout(rank), {{rank}}});
    } else if (!AddSlices(*on_mesh, ranks, distribution.candidates)) {
      return std::nullopt;
    }
  }
  if (distribution.candidates.empty()) return std::nullopt;
  SortByLowestRank(distribution.candidates);
  if (std::ranges::any_of(distribution.candidates, HasDeclaredReplicas)) {
    for (const Candidate& candidate : distribution.candidates) {
      AddReplicas(candidate, distribution.apart);
    }
    SortByLowestRank(distribution.apart);
  }
  return distribution;
}

absl::StatusOr<Distribution> IrregularDistribution(const Dims& shape,
                                                   const std::vector<Piece>& pieces) {
  struct Replicas {
    const Box* box;
    std::vector<Witness> holders;
  };
  std::vector<Replicas> boxes;
  Interner<Box> numbers;
  size_t most_holders = 1;
  Witness witness{-1};
  for (const Piece& piece : pieces) {
    witness = {piece.rank, piece.rank == witness.rank ? witness.box + 1 : 0};
    const auto [number, added] = numbers.Add(piece.box);
    if (added) boxes.push_back({&piece.box, {}});
    boxes[number].holders.push_back(witness);
    most_holders = std::max(most_holders, boxes[number].holders.size());
  }

  // Copy c takes each box from its c-th holder, going round when a box has fewer.
  Distribution distribution;
  absl::flat_hash_map<int, size_t> candidate_of;
  for (size_t c = 0; c < most_holders; ++c) {
    std::vector<Piece> chosen;
    std::vector<Witness> witnesses;
    for (const auto& [box, holders] : boxes) {
      witnesses.push_back(holders[c % holders.size()]);
      chosen.push_back({witnesses.back().rank, *box});
      if (candidate_of.emplace(chosen.back().rank, c).first->second != c) {
        distribution.separable = false;
      }
    }
    SK_ASSIGN_OR_RETURN(auto table, BoxTable::Create(shape, std::move(chosen)));
    distribution.candidates.push_back({Layout(std::move(table)), std::move(witnesses)});
  }
  SortByLowestRank(distribution.candidates);
  return distribution;
}

std::vector<Box> RegularBoxes(const MeshLayout* on_mesh, const Dims& shape, int rank) {
  if (Volume(shape) == 0) return {};
  if (on_mesh == nullptr) return {Box::Whole(shape)};
  std::vector<Box> boxes;
  if (const std::optional<Dims> coordinate = on_mesh->mesh.CoordinateOf(rank)) {
    for (LocalBox& local : on_mesh->BoxesAt(shape, *coordinate)) {
      boxes.push_back(std::move(local.box));
    }
  }
  return boxes;
}

}  // namespace shardkeep
