// How one stored copy of a tensor is divided between the ranks that wrote it.
#pragma once

#include <memory>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "shardkeep/planner/box_table.h"
#include "shardkeep/planner/mesh_layout.h"

namespace shardkeep {

// Which declared replicas write a shard: each of its boxes is cut into `cuts` parts along
// `cut_dim`, and part p goes to replica (first_replica + p) modulo their number. The index stores
// the rule, so the heuristic that chose it is no part of the format.
struct WriterRule {
  int first_replica = 0;
  int cuts = 1;
  int cut_dim = 0;
};

// Cheap to copy.
class Layout {
 public:
  // All of the tensor on one rank.
  explicit Layout(int rank) : kind_(rank) {}
  explicit Layout(MeshLayout layout)
      : kind_(std::make_shared<const MeshLayout>(std::move(layout))) {}
  explicit Layout(std::shared_ptr<const BoxTable> table) : kind_(std::move(table)) {}

  // At most one of these is not null.
  const MeshLayout* on_mesh() const;
  const BoxTable* table() const;
  bool is_whole() const { return std::holds_alternative<int>(kind_); }

  // The other functions need a shape and a rule that passed this.
  absl::Status Validate(const Dims& shape, const WriterRule& rule) const;

  // Whether the tensor was declared to be in parts, even if there was only one part.
  bool is_sharded() const;
  int lowest_rank() const;
  bool Includes(int rank) const;

  // The stored pieces, whole, that have any element of `wanted`.
  std::vector<Piece> PiecesTouching(const Dims& shape, const WriterRule& rule,
                                    const Box& wanted) const;
  // The non-empty boxes that `rank` writes.
  std::vector<Box> WrittenBy(const Dims& shape, const WriterRule& rule, int rank) const;

 private:
  std::variant<int, std::shared_ptr<const MeshLayout>, std::shared_ptr<const BoxTable>> kind_;
};

std::string ToString(const Layout& layout);

}  // namespace shardkeep
