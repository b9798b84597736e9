// A mesh: ranks arranged in a grid, like torch's DeviceMesh. Users give one to Sharding::OnMesh,
// and a MeshLayout holds one.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "shardkeep/planner/box.h"

namespace shardkeep {

inline constexpr int kMaxRanks = 1 << 24;

// A grid of ranks. Immutable, and cheap to copy: make one and share it between tensors.
class Mesh {
 public:
  // Makes a grid of `shape`. `ranks` fill it in row-major order; an empty list means 0, 1, 2, ...
  // `axis_names` are for display. A mistake in the arguments is reported by status(), and by any
  // call that is given the mesh.
  explicit Mesh(Dims shape, std::vector<int> ranks = {}, std::vector<std::string> axis_names = {});

  // Returns a mesh of the ranks 0 to size - 1 along one axis.
  static Mesh Line(int size) { return Mesh(Dims{size}); }

  const absl::Status& status() const;
  const Dims& shape() const;
  // Returns the ranks in row-major order, or an empty list if they are 0, 1, 2, ...
  const std::vector<int>& listed_ranks() const;
  const std::vector<std::string>& axis_names() const;

  // The functions from size to CoordinateOf need an OK status().
  int size() const;
  int lowest_rank() const;
  int highest_rank() const;
  int RankAt(const Dims& coordinate) const;
  // Returns the place of `rank` in the grid, or nullopt if the mesh lacks that rank.
  std::optional<Dims> CoordinateOf(int rank) const;

  bool operator==(const Mesh& other) const;
  template <typename H>
  friend H AbslHashValue(H state, const Mesh& mesh) {
    return H::combine(std::move(state), mesh.hash());
  }

 private:
  struct Grid;
  size_t hash() const;

  std::shared_ptr<const Grid> grid_;
};

// Internal. Advances `coordinate` to the next one of `shape` in row-major order. After the last
// one, sets it back to zeros and returns false.
bool NextCoordinate(const Dims& shape, Dims& coordinate);

}  // namespace shardkeep
