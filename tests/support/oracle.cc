#include "support/oracle.h"

#include <algorithm>
#include <numeric>

namespace shardkeep::testing {
namespace {

using Indices = std::vector<int64_t>;
using Holdings = std::vector<std::optional<Holding>>;

Indices Span(int64_t start, int64_t count) {
  Indices indices(count);
  std::iota(indices.begin(), indices.end(), start);
  return indices;
}

Indices ChunkOf(const Indices& all, int64_t chunks, int64_t which) {
  const int64_t size = (std::ssize(all) + chunks - 1) / chunks;
  Indices chunk;
  for (int64_t i = 0; i < std::ssize(all); ++i) {
    if (i / size == which) chunk.push_back(all[i]);
  }
  return chunk;
}

std::vector<Indices> AllIndices(const Dims& shape) {
  std::vector<Indices> along;
  for (const int64_t extent : shape) along.push_back(Span(0, extent));
  return along;
}

Holding Product(const std::vector<Indices>& along, const Dims& shape,
                std::optional<Sharding> sharding) {
  Holding holding{std::move(sharding), {}, {0}};
  for (size_t d = 0; d < shape.size(); ++d) {
    holding.local_shape.push_back(std::ssize(along[d]));
    Indices longer;
    for (const int64_t outer : holding.elements) {
      for (const int64_t index : along[d]) longer.push_back(outer * shape[d] + index);
    }
    holding.elements = std::move(longer);
  }
  return holding;
}

// Returns `count` + 1 sorted positions, the first 0 and the last `extent`. Some may be equal.
Indices RandomCuts(Random& random, int64_t extent, int count) {
  Indices cuts = {0, extent};
  while (std::ssize(cuts) <= count) cuts.push_back(random.Between(0, extent));
  std::ranges::sort(cuts);
  return cuts;
}

void OnMesh(Random& random, const Dims& shape, const std::vector<int>& ranks, Holdings& out) {
  Dims axes;
  for (int left = static_cast<int>(ranks.size()); left > 1 || axes.empty();
       left /= static_cast<int>(axes.back())) {
    int size = random.Between(std::min(left, 2), left);
    while (left % size != 0) ++size;
    axes.push_back(size);
  }
  std::vector<Placement> placements(axes.size());
  for (Placement& placement : placements) {
    if (shape.empty() || random.OneIn(3)) {
      placement = random.OneIn(2) ? Replicate() : AssumedReplica();
    } else {
      const int dim = random.Between(0, std::ssize(shape) - 1);
      placement = StridedShard(dim, random.OneIn(3) ? random.Between(2, 3) : 1);
    }
  }
  const Sharding sharding = Sharding::OnMesh(shape, Mesh(axes, ranks), placements);
  for (int64_t position = 0; position < std::ssize(ranks); ++position) {
    std::vector<Indices> along = AllIndices(shape);
    int64_t inner = std::ssize(ranks);
    for (size_t a = 0; a < axes.size(); ++a) {
      inner /= axes[a];
      const auto [kind, dim, split_factor] = placements[a];
      if (kind != Placement::Kind::kShard) continue;
      Indices kept;
      for (int64_t piece = 0; piece < split_factor; ++piece) {
        std::ranges::copy(
            ChunkOf(ChunkOf(along[dim], split_factor, piece), axes[a], position / inner % axes[a]),
            std::back_inserter(kept));
      }
      along[dim] = kept;
    }
    out[ranks[position]] = Product(along, shape, sharding);
  }
}

// Returns `count` boxes that tile `shape`, made by repeatedly cutting the largest box in two.
std::vector<Box> RandomTiling(Random& random, const Dims& shape, size_t count) {
  std::vector<Box> boxes = {Box::Whole(shape)};
  while (boxes.size() < count) {
    Box& largest = *std::ranges::max_element(boxes, {}, &Box::Volume);
    const int dim = random.Between(0, std::ssize(shape) - 1);
    Box rest = largest;
    largest.shape[dim] = random.Between(0, rest.shape[dim]);
    rest.offset[dim] += largest.shape[dim];
    rest.shape[dim] -= largest.shape[dim];
    boxes.push_back(rest);
  }
  return boxes;
}

void AtOffsets(Random& random, const Dims& shape, const std::vector<int>& ranks, Holdings& out) {
  // With fewer boxes than ranks, some boxes have replicas.
  const std::vector<Box> boxes = RandomTiling(random, shape, random.Between(1, std::ssize(ranks)));
  for (size_t i = 0; i < ranks.size(); ++i) {
    const Box& box = boxes[i % boxes.size()];
    out[ranks[i]] =
        Holding{Sharding::AtOffset(shape, box.offset), box.shape, ElementsOf(box, shape)};
  }
}

void Flat(Random& random, const Dims& shape, const std::vector<int>& ranks, Holdings& out) {
  const size_t groups = !shape.empty() && ranks.size() % 2 == 0 && random.OneIn(2) ? 2 : 1;
  const int each = static_cast<int>(ranks.size() / groups);
  auto rank = ranks.begin();
  for (const Box& within : RandomTiling(random, shape, groups)) {
    Indices elements = ElementsOf(within, shape);
    elements.resize(elements.size() + random.Between(0, 3), -1);
    const Indices cuts = RandomCuts(random, std::ssize(elements), each);
    for (int i = 0; i < each; ++i) {
      out[*rank++] = Holding{Sharding::Flat(shape, cuts[i], within),
                             {cuts[i + 1] - cuts[i]},
                             Indices(elements.begin() + cuts[i], elements.begin() + cuts[i + 1])};
    }
  }
}

void Ranges(Random& random, const Dims& shape, const std::vector<int>& ranks, Holdings& out) {
  const int dim = random.Between(0, std::ssize(shape) - 1);
  const int count = 2 * static_cast<int>(ranks.size());
  const Indices cuts = RandomCuts(random, shape[dim], count);
  const std::vector<int> order = random.Permutation(count);
  for (size_t i = 0; i < ranks.size(); ++i) {
    std::vector<Indices> along = AllIndices(shape);
    along[dim].clear();
    std::vector<Range> ranges;
    for (const int k : {order[2 * i], order[2 * i + 1]}) {
      ranges.push_back({cuts[k], cuts[k + 1]});
      std::ranges::copy(Span(cuts[k], cuts[k + 1] - cuts[k]), std::back_inserter(along[dim]));
    }
    out[ranks[i]] = Product(along, shape, Sharding::Ranges(shape, dim, ranges));
  }
}

}  // namespace

std::vector<int> Random::Permutation(int size) {
  std::vector<int> order(size);
  std::iota(order.begin(), order.end(), 0);
  for (int i = size - 1; i > 0; --i) std::swap(order[i], order[Between(0, i)]);
  return order;
}

std::vector<int64_t> ElementsOf(const Box& box, const Dims& shape) {
  std::vector<Indices> along;
  along.reserve(shape.size());
  for (size_t d = 0; d < shape.size(); ++d) along.push_back(Span(box.offset[d], box.shape[d]));
  return Product(along, shape, std::nullopt).elements;
}

Holdings RandomLayout(Random& random, const Dims& shape, int ranks) {
  std::vector<int> holders = random.Permutation(ranks);
  if (random.OneIn(4)) holders.resize(random.Between(1, ranks));
  if (random.OneIn(2)) std::ranges::sort(holders);
  Holdings holdings(ranks);
  const int kind = random.Between(0, shape.empty() ? 4 : 6);
  if (kind == 0) {
    for (const int rank : holders) holdings[rank] = Product(AllIndices(shape), shape, std::nullopt);
  } else {
    (kind <= 3   ? OnMesh
     : kind == 4 ? Flat
     : kind == 5 ? AtOffsets
                 : Ranges)(random, shape, holders, holdings);
  }
  return holdings;
}

}  // namespace shardkeep::testing
