#include "shardkeep/planner/layout.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"

namespace shardkeep {
namespace {

// Returns part `part` of `box`, as `rule` cuts it.
Box CutOf(Box box, const WriterRule& rule, int64_t part) {
  if (rule.cuts == 1) return box;
  const Range range = Chunk(box.shape[rule.cut_dim], rule.cuts, part);
  box.offset[rule.cut_dim] += range.start;
  box.shape[rule.cut_dim] = range.size();
  return box;
}

// Returns the numbers of the parts of `box` that have any element of `overlap`, a box inside it.
Range CutsTouching(const Box& box, const WriterRule& rule, const Box& overlap) {
  if (rule.cuts == 1) return {0, 1};
  const int64_t step = CeilDiv(box.shape[rule.cut_dim], rule.cuts);
  const int64_t start = overlap.offset[rule.cut_dim] - box.offset[rule.cut_dim];
  return {start / step, CeilDiv(start + overlap.shape[rule.cut_dim], step)};
}

}  // namespace

const MeshLayout* Layout::on_mesh() const {
  const auto* layout = std::get_if<std::shared_ptr<const MeshLayout>>(&kind_);
  return layout != nullptr ? layout->get() : nullptr;
}

const BoxTable* Layout::table() const {
  const auto* boxes = std::get_if<std::shared_ptr<const BoxTable>>(&kind_);
  return boxes != nullptr ? boxes->get() : nullptr;
}

absl::Status Layout::Validate(const Dims& shape, const WriterRule& rule) const {
  int replicas = 1;
  if (const MeshLayout* layout = on_mesh()) {
    SK_RETURN_IF_ERROR(layout->Validate(shape.size()));
    if (Volume(layout->AxesOf(Placement::Kind::kAssumedReplica)) != 1) {
      return absl::InvalidArgumentError("its layout has an axis of assumed replicas");
    }
    replicas = layout->ReplicaCount();
  } else if (table() != nullptr && table()->shape() != shape) {
    return absl::InvalidArgumentError("its boxes are those of another shape");
  }
  if (rule.first_replica < 0 || rule.first_replica >= replicas || rule.cuts < 1 ||
      rule.cuts > replicas ||
      (rule.cuts > 1 && (rule.cut_dim < 0 || rule.cut_dim >= std::ssize(shape)))) {
    return absl::InvalidArgumentError("its rule for choosing writers does not fit its layout");
  }
  return absl::OkStatus();
}

bool Layout::is_sharded() const {
  if (on_mesh() == nullptr) return table() != nullptr;
  return std::ranges::count(on_mesh()->placements, Placement::Kind::kShard, &Placement::kind) > 0;
}

int Layout::lowest_rank() const {
  if (on_mesh() != nullptr) return on_mesh()->mesh.lowest_rank();
  if (table() != nullptr) return table()->ranks().empty() ? 0 : table()->ranks().front();
  return std::get<int>(kind_);
}

bool Layout::Includes(int rank) const {
  if (on_mesh() != nullptr) return on_mesh()->mesh.CoordinateOf(rank).has_value();
  if (table() != nullptr) return std::ranges::binary_search(table()->ranks(), rank);
  return rank == lowest_rank();
}

std::vector<Piece> Layout::PiecesTouching(const Dims& shape, const WriterRule& rule,
                                          const Box& wanted) const {
  if (wanted.Volume() == 0) return {};
  if (table() != nullptr) return table()->Touching(wanted);
  if (is_whole()) return {{lowest_rank(), Box::Whole(shape)}};

  const MeshLayout& layout = *on_mesh();
  const int replicas = layout.ReplicaCount();
  std::vector<Piece> pieces;
  for (const Dims& coordinate : layout.ShardsTouching(shape, wanted)) {
    for (const LocalBox& local : layout.BoxesAt(shape, coordinate)) {
      const std::optional<Box> overlap = Intersect(local.box, wanted);
      if (!overlap) continue;
      const Range parts = CutsTouching(local.box, rule, *overlap);
      for (int64_t part = parts.start; part < parts.stop; ++part) {
        const int replica = static_cast<int>((rule.first_replica + part) % replicas);
        pieces.push_back({layout.RankOfReplica(coordinate, replica), CutOf(local.box, rule, part)});
      }
    }
  }
  return pieces;
}

std::vector<Box> Layout::WrittenBy(const Dims& shape, const WriterRule& rule, int rank) const {
  if (table() != nullptr) return table()->BoxesOf(rank);
  if (Volume(shape) == 0) return {};
  if (is_whole()) return Includes(rank) ? std::vector{Box::Whole(shape)} : std::vector<Box>{};

  const MeshLayout& layout = *on_mesh();
  const std::optional<Dims> coordinate = layout.mesh.CoordinateOf(rank);
  if (!coordinate) return {};
  const int replicas = layout.ReplicaCount();
  const int part = (layout.ReplicaAt(*coordinate) + replicas - rule.first_replica) % replicas;
  if (part >= rule.cuts) return {};
  std::vector<Box> boxes;
  for (LocalBox& local : layout.BoxesAt(shape, *coordinate)) {
    Box box = CutOf(std::move(local.box), rule, part);
    if (box.Volume() > 0) boxes.push_back(std::move(box));
  }
  return boxes;
}

std::string ToString(const Layout& layout) {
  if (layout.on_mesh() != nullptr) return ToString(*layout.on_mesh());
  if (layout.table() == nullptr) return absl::StrCat("whole, from rank ", layout.lowest_rank());
  return absl::StrCat(Counted(std::ssize(layout.table()->pieces()), "piece"), " on ",
                      Counted(std::ssize(layout.table()->ranks()), "rank"));
}

}  // namespace shardkeep
