// How one stored copy of a tensor is divided between the ranks that wrote it. Each catalog entry
// has a Layout for each of its copies, which WritesOf and PiecesToRead turn into boxes.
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

// Says which declared replicas (the ranks along a mesh's Replicate axes) write a shard. Each box of
// the shard is cut into `cuts` parts along `cut_dim`, and part p goes to replica (first_replica +
// p) modulo the number of replicas. The index stores the rule, so the heuristic that chose it is no
// part of the format.
struct WriterRule {
  int first_replica = 0;
  int cuts = 1;
  int cut_dim = 0;
};

// The layout of one copy: whole on one rank, on a mesh, or a table of boxes. Cheap to copy.
class Layout {
 public:
  // Makes the layout of a copy that is whole on `rank`.
  explicit Layout(int rank) : kind_(rank) {}
  explicit Layout(MeshLayout layout)
      : kind_(std::make_shared<const MeshLayout>(std::move(layout))) {}
  explicit Layout(std::shared_ptr<const BoxTable> table) : kind_(std::move(table)) {}

  // Return the mesh layout and the table of boxes, each null if the layout is of another kind.
  const MeshLayout* on_mesh() const;
  const BoxTable* table() const;
  bool is_whole() const { return std::holds_alternative<int>(kind_); }

  // Checks that the layout and `rule` fit a tensor of `shape`. PiecesTouching and WrittenBy need a
  // shape and a rule that have passed this check.
  absl::Status Validate(const Dims& shape, const WriterRule& rule) const;

  // Returns whether the tensor was declared to be in parts, even if there was only one part.
  bool is_sharded() const;
  int lowest_rank() const;
  // Returns whether `rank` is one of the layout's ranks, whether or not it writes anything.
  bool Includes(int rank) const;

  // Returns the stored pieces, uncut, that have any element of `wanted`.
  std::vector<Piece> PiecesTouching(const Dims& shape, const WriterRule& rule,
                                    const Box& wanted) const;
  // Returns the non-empty boxes that `rank` writes.
  std::vector<Box> WrittenBy(const Dims& shape, const WriterRule& rule, int rank) const;

 private:
  std::variant<int, std::shared_ptr<const MeshLayout>, std::shared_ptr<const BoxTable>> kind_;
};

std::string ToString(const Layout& layout);

}  // namespace shardkeep
