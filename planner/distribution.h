// Works out which complete copies of a tensor a job's ranks hold between them. Survey::Merge makes
// a Distribution for each leaf, FindDiffering compares its copies, and ChooseWriters picks
// the one to store.
#pragma once

#include <compare>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/planner/layout.h"

namespace shardkeep {

// Ranks that hold a tensor in the same way.
struct Holders {
  // The layout in which the ranks hold the tensor, or null if each holds it whole.
  const MeshLayout* on_mesh = nullptr;
  // The ranks that hold the tensor in that way, in any order.
  std::vector<int> ranks;
};

// One term in the fingerprint (the hash) of a copy: one box of a rank's local tensor, by its
// position among that rank's boxes, or all of the rank's boxes. A copy that is cut between ranks 0
// and 1 has the two terms {0, kAllBoxes} and {1, kAllBoxes}.
struct Witness {
  static constexpr int kAllBoxes = -1;

  int rank = 0;
  int box = kAllBoxes;

  auto operator<=>(const Witness&) const = default;
  template <typename H>
  friend H AbslHashValue(H state, const Witness& witness) {
    return H::combine(std::move(state), witness.rank, witness.box);
  }
};

// A complete copy of a tensor, which a save could store. A tensor that each of 4 ranks holds whole
// has 4 such copies, and one that is sharded over those ranks has one.
struct Candidate {
  Layout layout;
  // The boxes whose fingerprints add up to the fingerprint of the copy.
  std::vector<Witness> witnesses;
};

// All complete copies of one tensor.
struct Distribution {
  // The copies, ordered by lowest rank. If there are several, they are assumed to be replicas.
  // Declared replicas (a Replicate axis of a mesh) count as one copy here.
  std::vector<Candidate> candidates;
  // The same copies, with each declared replica split off as a copy of its own. Empty if there are
  // no declared replicas.
  std::vector<Candidate> apart;
  // Whether no rank has a part in two of the copies, so that all can be stored if they differ.
  bool separable = true;

  // Returns the copies that a save compares, and stores all of if they differ.
  const std::vector<Candidate>& copies() const { return apart.empty() ? candidates : apart; }
};

// Returns the distribution of a tensor that is held whole or on meshes. The result does not depend
// on the tensor's shape. Returns nullopt if the holders make up no copy, or if a holder is in a
// slice of a mesh whose other ranks are not all holders. Only the boxes can then tell whether the
// tensor is complete, so the caller goes on to IrregularDistribution.
std::optional<Distribution> RegularDistribution(const std::vector<Holders>& holders);

// Returns the distribution of a tensor held as `pieces`, which are ordered by rank and then as in
// the rank's local tensor. Equal boxes are replicas; a gap or any other overlap is an error.
absl::StatusOr<Distribution> IrregularDistribution(const Dims& shape,
                                                   const std::vector<Piece>& pieces);

// Returns the non-empty boxes that `rank` holds of a tensor on the layout `on_mesh`. A null layout
// means that the rank holds the whole tensor.
std::vector<Box> RegularBoxes(const MeshLayout* on_mesh, const Dims& shape, int rank);

}  // namespace shardkeep
