#include "shardkeep/dcp/engine/snapshot.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "shardkeep/dcp/engine/value_codec.h"
#include "shardkeep/storage/bytes.h"
#include "shardkeep/storage/checksum.h"

namespace shardkeep {
namespace {

constexpr int64_t kSamples = 256;
constexpr int64_t kSampleSize = 1 << 10;

// Covers the region's position too, so that shards in a different order differ.
uint64_t FingerprintOf(const Region& region, ReplicaCheck check) {
  const int64_t size = SizeOf(region.dtype);
  const int64_t total = region.box.Volume();
  const bool whole = check == ReplicaCheck::kWhole || total * size <= kSamples * kSampleSize;
  const int64_t length = (whole ? kWindowSize : kSampleSize) / size;
  const int64_t count = whole ? CeilDiv(total, length) : kSamples;
  const bool packed = IsPacked(region.box.shape, region.strides);
  std::vector<std::byte> scratch(packed ? 0 : std::min(total, length) * size);
  std::string digests;
  for (const int64_t offset : region.box.offset) AppendFixed64(offset, digests);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t spread = i + 1 == count ? total - length : (total - length) / (kSamples - 1) * i;
    const int64_t start = whole ? i * length : spread;
    const Range elements{start, std::min(total, start + length)};
    if (!packed) Gather(region, region.box, elements, scratch.data());
    const std::byte* data = packed ? region.data + start * size : scratch.data();
    AppendFixed64(Checksum(std::span(data, elements.size() * size)), digests);
  }
  return Checksum(digests);
}

bool IsEmptyContainer(const State& node) {
  return node.As<Map>() != nullptr || (node.items() != nullptr && node.items()->empty());
}

}  // namespace

absl::StatusOr<Snapshot> Snapshot::Take(const State& state, int rank, int world_size,
                                        const Path* inside) {
  const auto capture = [](const Path& /*path*/, Stateful& object) { return object.Capture(); };
  Snapshot snapshot;
  SK_ASSIGN_OR_RETURN(snapshot.flat_,
                      FlatState::Make(state, {rank, world_size, Access::kRead, capture, inside}));
  std::vector<Leaf>& leaves = snapshot.flat_.leaves;
  // An empty state has no leaves, rather than one that is the root.
  if (inside == nullptr && leaves[0].path.empty()) leaves.clear();
  snapshot.bytes_.resize(leaves.size());
  for (int i = 0; i < std::ssize(leaves); ++i) {
    const Leaf& leaf = leaves[i];
    if (leaf.kind == EntryKind::kValue) {
      auto encoded = EncodeValue(*leaf.node);
      if (!encoded.ok()) return Within(Quoted(Under(inside, leaf.path)), encoded.status());
      snapshot.bytes_[i] = *std::move(encoded);
    } else if (leaf.kind == EntryKind::kPerRank) {
      SK_ASSIGN_OR_RETURN(Snapshot subtree,
                          Take(leaf.node->As<PerRank>()->value(), rank, world_size, &leaf.path));
      snapshot.bytes_[i] = subtree.EncodeAsSubtree();
      snapshot.subtrees_[i] = std::make_unique<Snapshot>(std::move(subtree));
    }
  }
  return snapshot;
}

std::string Snapshot::EncodeAsSubtree() const {
  const auto copies = std::make_shared<const Copies>(Copies{{Layout(0)}, {}});
  Catalog catalog;
  for (const Leaf& leaf : flat_.leaves) {
    catalog.entries.push_back(
        {leaf.path, leaf.kind, leaf.view.dtype, leaf.shape(), leaf.tied_to, copies, {}});
  }
  return EncodeCatalog(catalog);
}

std::vector<LeafSpec> Snapshot::Specs() const {
  std::vector<LeafSpec> specs;
  specs.reserve(flat_.leaves.size());
  for (const Leaf& leaf : flat_.leaves) {
    LeafSpec& spec = specs.emplace_back(LeafSpec{.path = leaf.path,
                                                 .kind = leaf.kind,
                                                 .dtype = leaf.view.dtype,
                                                 .shape = leaf.shape(),
                                                 .tied_to = leaf.tied_to,
                                                 .empty_container = IsEmptyContainer(*leaf.node)});
    if (const auto* own = leaf.node->As<PerRank>()) spec.key = own->key();
    if (leaf.sharding == nullptr) continue;
    spec.on_mesh = leaf.sharding->mesh_layout();
    if (spec.on_mesh != nullptr) continue;
    spec.boxes.emplace();
    for (const Region& region : leaf.regions) spec.boxes->push_back(region.box);
  }
  return specs;
}

Fingerprints::mapped_type Snapshot::Fingerprint(int leaf, ReplicaCheck check) const {
  if (flat_.leaves[leaf].kind == EntryKind::kValue) return {Checksum(bytes_[leaf])};
  Fingerprints::mapped_type prints;
  for (const Region& region : flat_.leaves[leaf].regions) {
    prints.push_back(FingerprintOf(region, check));
  }
  return prints;
}

void Snapshot::AddParts(int entry, std::vector<Record>& records,
                        std::vector<Origin>& origins) const {
  for (int k = 0; k < std::ssize(flat_.leaves); ++k) {
    const Leaf& leaf = flat_.leaves[k];
    if (leaf.tied_to >= 0) continue;
    const Region* region = leaf.regions.empty() ? nullptr : leaf.regions.data();
    const int64_t size =
        region != nullptr ? region->box.Volume() * SizeOf(region->dtype) : std::ssize(bytes_[k]);
    records.push_back({entry, k + 1, Box(), size});
    origins.push_back({region, &bytes_[k]});
  }
}

std::unique_ptr<Snapshot::Output> Snapshot::Prepare(const std::vector<Write>& writes,
                                                    const std::vector<int>& leaf_of_entry) const {
  auto output = std::make_unique<Output>();
  std::vector<Record>& records = output->records;
  std::vector<Origin> origins;
  records.reserve(writes.size());
  origins.reserve(writes.size());
  // Writes mostly follow the order of the regions, so each search starts where the last ended.
  size_t cursor = 0;
  for (const auto& [entry, box] : writes) {
    const int number = leaf_of_entry[entry];
    const Leaf& leaf = flat_.leaves.at(number);
    if (leaf.kind != EntryKind::kTensor) {
      records.push_back({entry, 0, Box(), std::ssize(bytes_[number])});
      origins.push_back({nullptr, &bytes_[number]});
      if (leaf.kind == EntryKind::kPerRank) subtrees_.at(number)->AddParts(entry, records, origins);
      continue;
    }
    const Region* region = nullptr;
    for (size_t tried = 0; region == nullptr && tried < leaf.regions.size(); ++tried) {
      const Region& next = leaf.regions[cursor % leaf.regions.size()];
      if (Intersect(next.box, box) == box) {
        region = &next;
      } else {
        ++cursor;
      }
    }
    if (region == nullptr)
      throw std::logic_error("the plan has a box that this rank does not hold");
    records.push_back({entry, 0, box, box.Volume() * SizeOf(region->dtype)});
    origins.push_back({region, nullptr});
  }

  output->source.fill = [first = records.data(),
                         origins = std::move(origins)](std::span<const Fragment> fragments) {
    for (const auto& [record, bytes, out] : fragments) {
      const auto& [region, encoded] = origins[record - first];
      if (region == nullptr) {
        std::memcpy(out, encoded->data() + bytes.start, bytes.size());
        continue;
      }
      const int64_t size = SizeOf(region->dtype);
      Gather(*region, record->part == 0 ? record->box : region->box,
             {bytes.start / size, bytes.stop / size}, out);
    }
    return absl::OkStatus();
  };
  return output;
}

}  // namespace shardkeep
