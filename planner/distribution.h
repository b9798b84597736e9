// The complete copies of a tensor that a job's ranks hold between them.
#pragma once

#include <compare>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/planner/layout.h"

namespace shardkeep {

// Ranks that hold a tensor in the same way: on a mesh, or else whole.
struct Holders {
  const MeshLayout* on_mesh = nullptr;
  // In increasing order.
  std::vector<int> ranks;
};

// One box in a rank's local tensor, by its position among that rank's boxes, or all of them.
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

// A complete copy.
struct Candidate {
  Layout layout;
  // The boxes whose fingerprints add up to the copy's.
  std::vector<Witness> witnesses;
};

struct Distribution {
  // Ordered by lowest rank. If there are several, they are assumed to be replicas.
  std::vector<Candidate> candidates;
  // If a candidate has declared replicas: the candidates, with each of those as a copy of its own.
  std::vector<Candidate> apart;
  // Whether no rank has a part in two candidates, so that all can be stored if they differ.
  bool separable = true;

  const std::vector<Candidate>& copies() const { return apart.empty() ? candidates : apart; }
};

// The distribution of a tensor of any shape. Nothing if some holder is in a slice of a mesh whose
// other ranks are not all holders: then it takes the boxes to tell whether the tensor is complete.
std::optional<Distribution> RegularDistribution(const std::vector<Holders>& holders);

// The distribution of a tensor held as `pieces`, which are ordered by rank and then as in the
// rank's local tensor. Equal boxes are replicas; a gap or any other overlap is an error.
absl::StatusOr<Distribution> IrregularDistribution(const Dims& shape,
                                                   const std::vector<Piece>& pieces);

// The non-empty boxes of a rank that holds a tensor on this layout, or whole if it is null.
std::vector<Box> RegularBoxes(const MeshLayout* on_mesh, const Dims& shape, int rank);

}  // namespace shardkeep
