#include "shardkeep/dcp/state/fingerprints.h"

#include "shardkeep/base/bytes.h"
#include "shardkeep/base/checksum.h"
#include "shardkeep/base/status.h"
#include "shardkeep/dcp/pipeline/region_hasher.h"

namespace shardkeep {
namespace {

constexpr int64_t kSamples = 256;
constexpr int64_t kSampleSize = 1 << 10;

// Returns a hash of the elements of a region in host memory, or of samples of them. XXH3 is three
// times as fast on a CPU as the hash that GPUs can compute too.
absl::StatusOr<uint64_t> QuickHash(const Region& region, ReplicaCheck check) {
  std::string digests;
  if (check == ReplicaCheck::kWhole || region.bytes() <= kSamples * kSampleSize) {
    SK_RETURN_IF_ERROR(ForEachWindow(region, [&](std::span<const std::byte> window) {
      AppendFixed64(Checksum(window), digests);
    }));
    return Checksum(digests);
  }
  const int64_t length = kSampleSize / SizeOf(region.dtype);
  const int64_t last = region.box.Volume() - length;
  std::string samples(kSamples * kSampleSize, '\0');
  for (int64_t i = 0; i < kSamples; ++i) {
    const int64_t start = i + 1 == kSamples ? last : last / (kSamples - 1) * i;
    Pack(region, region.box, {start, start + length}, &AsWritableBytes(samples)[i * kSampleSize]);
  }
  return Checksum(samples);
}

// Adds a region's position to the hash of its elements, so that shards in another order differ.
uint64_t WithPosition(const Region& region, uint64_t hash) {
  Dims words = region.box.offset;
  words.push_back(static_cast<int64_t>(hash));
  return Checksum(std::as_bytes(std::span(words)));
}

}  // namespace

absl::StatusOr<std::vector<Fingerprints::mapped_type>> FingerprintsOf(const CapturedState& captured,
                                                                      std::span<const int> leaves,
                                                                      ReplicaCheck check,
                                                                      bool with_gpus,
                                                                      Workers& workers) {
  // The GPUs hash their regions while the workers hash the others.
  RegionHasher hasher;
  for (const int leaf : leaves) {
    for (const Region& region : captured.leaves()[leaf].regions) {
      if (region.device != nullptr) SK_RETURN_IF_ERROR(hasher.Add(region));
    }
  }
  SK_RETURN_IF_ERROR(hasher.Flush());

  std::vector<Fingerprints::mapped_type> prints(leaves.size());
  SK_RETURN_IF_ERROR(workers.ForEach(std::ssize(leaves), 0, [&](int64_t i) -> absl::Status {
    const Leaf& leaf = captured.leaves()[leaves[i]];
    if (leaf.kind == EntryKind::kValue)
      prints[i].push_back(captured.value(leaves[i]).Fingerprint());
    for (const Region& region : leaf.regions) {
      uint64_t& print = prints[i].emplace_back(0);
      if (region.device != nullptr) continue;
      SK_ASSIGN_OR_RETURN(print, with_gpus ? HashOnCpu(region) : QuickHash(region, check));
    }
    return absl::OkStatus();
  }));

  SK_ASSIGN_OR_RETURN(const std::vector<uint64_t> of_gpus, hasher.Finish());
  auto next = of_gpus.begin();
  for (size_t i = 0; i < leaves.size(); ++i) {
    for (size_t r = 0; const Region& region : captured.leaves()[leaves[i]].regions) {
      uint64_t& print = prints[i][r++];
      print = WithPosition(region, region.device != nullptr ? *next++ : print);
    }
  }
  return prints;
}

}  // namespace shardkeep
