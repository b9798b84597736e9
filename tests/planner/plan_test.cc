// Tests whole save plans, with no I/O: which rank writes each element, and how the catalog records
// that.
#include <algorithm>
#include <functional>

#include "shardkeep/base/interner.h"
#include "shardkeep/planner/survey.h"
#include "support/checks.h"
#include "support/oracle.h"

namespace shardkeep::testing {
namespace {

Catalog PlanFor(int ranks, const std::function<std::vector<LeafSpec>(int rank)>& leaves) {
  Grouped<std::string> common;
  Grouped<std::string> particulars;
  Interner<std::string> groups;
  for (int rank = 0; rank < ranks; ++rank) {
    const Description description = DescribeLeaves(leaves(rank));
    const auto [group, added] = groups.Add(description.common);
    if (added) common.distinct.push_back(description.common);
    common.group_of.push_back(group);
    particulars.distinct.push_back(description.particulars);
    particulars.group_of.push_back(rank);
  }
  return Ok(
      DecodeCatalog(EncodeCatalog(ChooseWriters(Ok(Survey::Merge(common, particulars)), {}))));
}

Catalog PlanAlike(int ranks, int tensors, const Dims& shape, const MeshLayout* layout) {
  std::vector<LeafSpec> leaves;
  leaves.reserve(tensors);
  for (int t = 0; t < tensors; ++t)
    leaves.push_back({.path = {t}, .shape = shape, .on_mesh = layout});
  return PlanFor(ranks, [&](int /*rank*/) { return leaves; });
}

std::vector<LeafSpec> SpecOf(const std::optional<Holding>& holding, const Dims& shape, int rank) {
  if (!holding) return {};
  LeafSpec leaf{.path = {"w"}, .shape = shape};
  if (const std::optional<Sharding>& sharding = holding->sharding) {
    leaf.on_mesh = sharding->mesh_layout();
    const Dims& local = holding->local_shape;
    std::vector<Box> boxes;
    for (const auto& part : Ok(sharding->Parts(rank, local, RowMajorStrides(local))))
      boxes.push_back(part.box);
    if (leaf.on_mesh == nullptr) leaf.boxes = boxes;
  }
  return {leaf};
}

TEST_CASE("each element is written once, by a rank that holds it, and is found again") {
  for (int seed = 0; seed < 3000; ++seed) {
    CAPTURE(seed);
    Random random(seed);
    Dims shape(random.Between(0, 3));
    for (int64_t& extent : shape) extent = random.Between(1, 12);
    const int ranks = random.Between(1, 12);
    const auto holdings = RandomLayout(random, shape, ranks);
    const Catalog catalog =
        PlanFor(ranks, [&](int rank) { return SpecOf(holdings[rank], shape, rank); });

    std::vector<int> writes(Volume(shape), 0);
    std::vector<Piece> written;
    for (int rank = 0; rank < ranks; ++rank) {
      const std::vector<int64_t> held = holdings[rank].value_or(Holding()).elements;
      for (const Write& write : WritesOf(catalog, rank)) {
        written.push_back({rank, write.box});
        for (const int64_t element : ElementsOf(write.box, shape)) {
          writes[element] += std::ranges::count(held, element) == 1 ? 1 : 100;
        }
      }
    }
    REQUIRE(std::ranges::count(writes, 1) == Volume(shape));

    Box wanted;
    for (const int64_t extent : shape) {
      wanted.offset.push_back(random.Between(0, extent - 1));
      wanted.shape.push_back(random.Between(1, extent - wanted.offset.back()));
    }
    std::erase_if(written, [&](const Piece& piece) { return !Intersect(piece.box, wanted); });
    REQUIRE(std::ranges::is_permutation(PiecesToRead(catalog.entries[0], 0, wanted), written));
  }
}

TEST_CASE("replicas share the writing evenly") {
  const MeshLayout replicated{Mesh::Line(8), {Replicate()}};
  const MeshLayout hybrid{Mesh({4, 2}), {Replicate(), Shard(0)}};
  const Catalog catalogs[] = {
      PlanAlike(8, 1, {4096, 4096}, &replicated), PlanAlike(8, 3, {4096, 4096}, &hybrid),
      PlanAlike(8, 4000, {100, 100}, &hybrid), PlanAlike(8, 64, {1000, 1000}, nullptr)};
  for (const Catalog& catalog : catalogs) {
    const int64_t fair = catalog.entries[0].bytes() * std::ssize(catalog.entries) / 8;
    for (int rank = 0; rank < 8; ++rank) {
      int64_t bytes = 0;
      for (const Write& write : WritesOf(catalog, rank)) bytes += write.box.Volume();
      CHECK(std::abs(bytes - fair) <= fair / 10);
    }
  }
}

TEST_CASE("an assumed replica is never cut between writers") {
  const Catalog catalog = PlanAlike(8, 1, {4096, 4096}, nullptr);
  CHECK(PiecesToRead(catalog.entries[0], 0, Box::Whole({4096, 4096})).size() == 1);
}

TEST_CASE("the catalog of a mesh layout does not grow with the ranks") {
  const auto size = [](int ranks) {
    const MeshLayout layout{Mesh::Line(ranks), {Shard(0)}};
    return EncodeCatalog(PlanAlike(ranks, 64, {1 << 16, 8}, &layout)).size();
  };
  CHECK(size(1024) <= size(2) + 8);
}

TEST_CASE("a changed catalog is refused, or still tiles its tensors") {
  const MeshLayout layout{Mesh({2, 2}, {3, 1, 0, 2}), {Replicate(), StridedShard(0, 2)}};
  const std::string bytes = EncodeCatalog(PlanFor(4, [&](int rank) {
    return std::vector<LeafSpec>{
        {.path = {"a"}, .shape = {9, 2}, .on_mesh = &layout},
        {.path = {"b", Key(Key::Kind::kListIndex, 0)}, .shape = {4}, .boxes = {{Box{{rank}, {1}}}}},
        {.path = {"c"}, .shape = {9, 2}, .on_mesh = &layout, .tied_to = 0},
        {.path = {7}, .kind = EntryKind::kPerRank}};
  }));
  for (size_t at = 0; at < bytes.size(); ++at) {
    for (int change = 1; change < 256; ++change) {
      std::string changed = bytes;
      changed[at] = static_cast<char>(changed[at] ^ change);
      const absl::StatusOr<Catalog> catalog = DecodeCatalog(changed);
      if (absl::IsDataLoss(catalog.status())) continue;
      CAPTURE(at, change);
      for (const Entry& entry : Ok(catalog).entries) {
        int64_t covered = 0;
        for (const Piece& piece : PiecesToRead(entry, 0, Box::Whole(entry.shape)))
          covered += piece.box.Volume();
        REQUIRE(covered == Volume(entry.shape));
      }
    }
  }
}

TEST_CASE("FSDP2 over tensor parallel owns what it cuts from each tensor-parallel shard") {
  // Returns chunk `i` of `k`, as torch.chunk cuts.
  const auto chunk = [](Range all, int64_t k, int64_t i) {
    const int64_t size = (all.size() + k - 1) / k;
    return Range{std::min(all.stop, all.start + i * size),
                 std::min(all.stop, all.start + (i + 1) * size)};
  };
  const MeshLayout declared{Mesh({8, 2}), {StridedShard(0, 2), Shard(0)}};
  for (const int64_t rows : {50'257, 50'256, 33, 17, 3}) {
    CAPTURE(rows);
    const Dims shape = {rows, 4};
    std::vector<MeshLayout> layouts;
    std::vector<int64_t> sizes;
    for (int rank = 0; rank < 16; ++rank) {
      const Range own = chunk(chunk({0, rows}, 2, rank % 2), 8, rank / 2);
      const MeshLayout& held = layouts.emplace_back(declared.AsHeld(shape, rank, {own.size(), 4}));
      const std::vector<LocalBox> boxes =
          held.BoxesAt(shape, held.mesh.CoordinateOf(rank).value_or(Dims()));
      REQUIRE(boxes.size() == (own.size() == 0 ? 0 : 1));
      if (!boxes.empty()) CHECK(boxes[0].box == Box{{own.start, 0}, {own.size(), 4}});
      CHECK(held == layouts[0]);
      sizes.push_back(own.size());
    }
    if (rows == 50'257) CHECK((sizes[14] == 3135 && sizes[15] == 3141));
    const Catalog catalog = PlanAlike(16, 1, shape, layouts.data());
    for (int rank = 0; rank < 16; ++rank) {
      int64_t written = 0;
      for (const Write& write : WritesOf(catalog, rank)) written += write.box.shape[0];
      CHECK(written == sizes[rank]);
    }
  }
}

}  // namespace
}  // namespace shardkeep::testing
