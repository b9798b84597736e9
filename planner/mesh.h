// Ranks arranged in a grid.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "shardkeep/planner/box.h"

namespace shardkeep {

inline constexpr int kMaxRanks = 1 << 24;

// Immutable, and cheap to copy. Make one and share it between tensors.
class Mesh {
 public:
  // `ranks` fill the grid in row-major order; none means 0, 1, 2, ... `axis_names` are for display.
  // A mistake in the arguments is reported by status(), and by any call that is given the mesh.
  explicit Mesh(Dims shape, std::vector<int> ranks = {}, std::vector<std::string> axis_names = {});

  // Ranks 0 to size - 1 along one axis.
  static Mesh Line(int size) { return Mesh(Dims{size}); }

  const absl::Status& status() const;
  const Dims& shape() const;
  // Empty when the ranks are 0, 1, 2, ...
  const std::vector<int>& listed_ranks() const;
  const std::vector<std::string>& axis_names() const;

  // The rest needs an OK status().
  int size() const;
  int lowest_rank() const;
  int highest_rank() const;
  int RankAt(const Dims& coordinate) const;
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

// Internal. Steps `coordinate` to the next one in row-major order. Returns false, back at zero,
// after the last.
bool NextCoordinate(const Dims& shape, Dims& coordinate);

}  // namespace shardkeep
