#include "shardkeep/planner/mesh.h"

#include <algorithm>
#include <tuple>

#include "absl/container/flat_hash_map.h"
#include "absl/hash/hash.h"
#include "absl/strings/str_cat.h"

namespace shardkeep {

struct Mesh::Grid {
  Dims shape;
  std::vector<int> ranks;
  std::vector<std::string> axis_names;
  absl::Status status;
  absl::flat_hash_map<int, int> positions;
  int size = 0;
  int lowest = 0;
  int highest = 0;
  size_t hash = 0;

  auto identity() const { return std::tie(shape, ranks, axis_names); }

  // Checks the constructor's arguments, and fills in size, lowest, highest and positions.
  absl::Status Index() {
    const auto refuse = [&](const auto&... problem) {
      return absl::InvalidArgumentError(
          absl::StrCat("the mesh of shape ", ToString(shape), " ", problem...));
    };
    if (!CheckShape(shape).ok() || Volume(shape) < 1 || Volume(shape) > kMaxRanks) {
      return refuse("must have between 1 and ", kMaxRanks, " ranks");
    }
    if (!axis_names.empty() && axis_names.size() != shape.size()) {
      return refuse("has ", axis_names.size(), " axis names");
    }
    size = static_cast<int>(Volume(shape));
    highest = size - 1;
    if (ranks.empty()) return absl::OkStatus();
    if (std::ssize(ranks) != size) return refuse("lists ", ranks.size(), " ranks");
    for (int i = 0; i < size; ++i) {
      if (ranks[i] < 0 || ranks[i] >= kMaxRanks) return refuse("lists rank ", ranks[i]);
      if (!positions.emplace(ranks[i], i).second) return refuse("lists rank ", ranks[i], " twice");
    }
    lowest = std::ranges::min(ranks);
    highest = std::ranges::max(ranks);
    if (highest == size - 1 && std::ranges::is_sorted(ranks)) {
      ranks = {};
      positions = {};
    }
    return absl::OkStatus();
  }
};

Mesh::Mesh(Dims shape, std::vector<int> ranks, std::vector<std::string> axis_names) {
  auto grid = std::make_shared<Grid>();
  grid->shape = std::move(shape);
  grid->ranks = std::move(ranks);
  grid->axis_names = std::move(axis_names);
  grid->status = grid->Index();
  grid->hash = absl::HashOf(grid->shape, grid->ranks);
  grid_ = std::move(grid);
}

const absl::Status& Mesh::status() const { return grid_->status; }
const Dims& Mesh::shape() const { return grid_->shape; }
const std::vector<int>& Mesh::listed_ranks() const { return grid_->ranks; }
const std::vector<std::string>& Mesh::axis_names() const { return grid_->axis_names; }
int Mesh::size() const { return grid_->size; }
int Mesh::lowest_rank() const { return grid_->lowest; }
int Mesh::highest_rank() const { return grid_->highest; }
size_t Mesh::hash() const { return grid_->hash; }

int Mesh::RankAt(const Dims& coordinate) const {
  int64_t position = 0;
  for (size_t axis = 0; axis < coordinate.size(); ++axis) {
    position = position * grid_->shape[axis] + coordinate[axis];
  }
  return grid_->ranks.empty() ? static_cast<int>(position) : grid_->ranks[position];
}

std::optional<Dims> Mesh::CoordinateOf(int rank) const {
  if (rank < grid_->lowest || rank > grid_->highest) return std::nullopt;
  int64_t position = rank;
  if (!grid_->ranks.empty()) {
    const auto found = grid_->positions.find(rank);
    if (found == grid_->positions.end()) return std::nullopt;
    position = found->second;
  }
  Dims coordinate(grid_->shape.size());
  for (size_t axis = coordinate.size(); axis-- > 0;) {
    coordinate[axis] = position % grid_->shape[axis];
    position /= grid_->shape[axis];
  }
  return coordinate;
}

bool Mesh::operator==(const Mesh& other) const {
  return grid_ == other.grid_ || grid_->identity() == other.grid_->identity();
}

bool NextCoordinate(const Dims& shape, Dims& coordinate) {
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (++coordinate[axis] < shape[axis]) return true;
    coordinate[axis] = 0;
  }
  return false;
}

}  // namespace shardkeep
